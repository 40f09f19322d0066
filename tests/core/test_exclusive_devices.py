"""A device that does one thing at a time is never given two."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortcore import InferenceSession
from ortcore_providers import DeviceIdentity, DeviceType, HostAllocator, MemoryKind, Stream
from tests.support.graphs import parse
from tests.support.interrupts import interrupt_everywhere
from tests.support.providers import Toy, ToyProgram, manager_with

X = np.float32([1, -2, 3])
NEGATE = parse("(float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, w) }", w=np.float32([1]))


class Hardware:
    """Records each time that a thread uses it while another thread's work is unfinished."""

    def __init__(self):
        self.users, self.overlaps = set(), []

    def begin(self, what):
        self.users.add(threading.get_ident())
        time.sleep(0.0002)
        if len(self.users) > 1:
            self.overlaps.append(what)

    def end(self):
        self.users.discard(threading.get_ident())

    def use(self, what):
        self.begin(what)
        self.end()


class Queue(Stream):
    def __init__(self, hardware):
        self.synchronize = hardware.end

    def synchronize(self): ...


class QueuedProgram(ToyProgram):
    def run(self, inputs, context):
        context.upload(X)  # Its wait must not stand for the wait for the rest.
        self.hardware.begin("run")
        return super().run(inputs, context)

    def close(self):
        self.hardware.use("close")


class Npu(Toy):
    exclusive = True
    identity = DeviceIdentity(DeviceType.NPU)

    def __init__(self, hardware, **attributes):
        super().__init__(allocators={MemoryKind.DEFAULT: HostAllocator()}, **attributes)
        self.hardware = hardware

    def create_stream(self):
        return Queue(self.hardware)

    def open(self, options):
        self.hardware.use("open")
        return self

    def compile(self, partition, context):
        self.hardware.use("compile")
        program = QueuedProgram(partition, context, self.log)
        program.hardware = self.hardware
        return program

    def upload(self, source, target, stream):
        self.hardware.begin("copy")
        target.copy_from(source)

    download = upload


def session_on(*npus, model=NEGATE, manager=None):
    names = [npu.name for npu in npus]
    return InferenceSession(model, providers=names, manager=manager or manager_with(*npus))


def in_threads(*tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result(timeout=60)


@pytest.mark.parametrize(
    ("exclusive", "fixed_shapes"), [(True, False), (True, True), (False, False)]
)
def test_loads_runs_and_copies_of_any_manager_take_turns(exclusive, fixed_shapes):
    hardware = Hardware()

    def task():
        npu = Npu(hardware, exclusive=exclusive, fixed_shapes=fixed_shapes)
        manager = manager_with(npu)
        for _ in range(3):
            with session_on(npu, manager=manager) as session:
                for size in (1, 2, 3):
                    (y,) = session.run(None, {"x": X[:size]})
                    np.testing.assert_array_equal(y, 1 - X[:size])
                binding = session.io_binding()
                binding.bind_cpu_input("x", X)
                binding.bind_output("y", "npu")
                session.run_with_iobinding(binding)
                np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), 1 - X)

    in_threads(task, task, task)
    assert (hardware.overlaps == []) == exclusive


def test_a_device_in_host_memory_takes_turns_too():
    hardware = Hardware()

    class Direct(ToyProgram):
        def run(self, inputs, context):
            hardware.use("run")
            return super().run(inputs, context)

    sessions = [session_on(Toy(exclusive=True, program=Direct)) for _ in range(2)]
    in_threads(*(lambda s=s: [s.run(None, {"x": X}) for _ in range(30)] for s in sessions))
    assert hardware.overlaps == []


def test_loops_that_use_two_devices_in_opposite_orders_do_not_deadlock():
    first = Npu(Hardware(), operators=["Neg"], fixed_shapes=True)
    second = Npu(Hardware(), operators=["Abs"], name="OtherExecutionProvider")

    def task(inner, outer, expected):
        text = f"""(float[n] x, int64 count) => (float[n] y) {{
            y = Loop(count, , x)
            <body = step (int64 i, bool go, float[n] v) => (bool go, float[n] w) {{
                u = {inner}(v) w = {outer}(u) }}> }}"""
        for _ in range(3):
            session = session_on(first, second, model=parse(text), manager=manager)
            (y,) = session.run(None, {"x": X, "count": np.array(4)})
            np.testing.assert_array_equal(y, expected)

    manager = manager_with(first, second)
    in_threads(lambda: task("Neg", "Abs", abs(X)), lambda: task("Abs", "Neg", -abs(X)))
    assert first.hardware.overlaps == second.hardware.overlaps == []


def test_ctrl_c_leaves_the_device_idle_and_unlocked():
    hardware = Hardware()
    session = session_on(Npu(hardware))

    def check():
        assert not hardware.users
        in_threads(lambda: session.run(None, {"x": X}))

    assert interrupt_everywhere(lambda: session.run(None, {"x": X}), check, by_caller=False) > 50


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_use_a_device_that_was_busy_at_the_fork():
    running, finish = threading.Event(), threading.Event()

    class Slow(ToyProgram):
        def run(self, inputs, context):
            running.set()
            finish.wait()
            return super().run(inputs, context)

    slow, other = session_on(Toy(exclusive=True, program=Slow)), session_on(Toy(exclusive=True))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow.run, None, {"x": X})
        running.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                os._exit(int(other.run(None, {"x": X})[0][1]))
            finally:
                os._exit(1)
        finish.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
