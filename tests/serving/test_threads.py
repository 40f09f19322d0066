"""Threads that share a session, close it and stop it."""

# ruff: noqa: PT012 (What is awaited here can come from any of several statements.)

import contextlib
import functools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from ortcore import InferenceSession, OrtValue, RunOptions, errors
from ortcore_providers._for_core import Lock
from tests.support.models import model, node, ramp, tensor, unary
from tests.support.providers import (
    CPU,
    REFERENCE,
    SIMULATED,
    TOY,
    Toy,
    ToyProgram,
    bytes_in_use,
    manager_with,
    simulated,
)
from tests.support.workloads import ENDLESS, counter, dense, dense_case, gated


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "provider", [CPU, SIMULATED, simulated("MatMul")], ids=["cpu", "device", "both"]
)
def test_threads_that_share_a_session_get_their_own_results(provider):
    session = InferenceSession(dense(), providers=[provider])

    def serve(thread):
        binding, kept = session.io_binding(), []
        binding.bind_output("y")
        for request in range(20):
            feed, want = dense_case((thread + request) % 9, seed=[thread, request])
            binding.bind_cpu_input("x", feed["x"])
            session.run_with_iobinding(binding)
            kept += [(session.run(None, feed)[0], want), (binding.get_outputs()[0].numpy(), want)]
        return kept

    with ThreadPoolExecutor(6) as pool:
        for kept in list(pool.map(serve, range(6))):
            for got, want in kept:
                assert_array_equal(got, want, strict=True)


def test_runs_overlap_and_a_binding_in_use_refuses_a_second_thread():
    toy = gated()
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    binding = session.io_binding()
    binding.bind_cpu_input("x", ramp(3))
    binding.bind_output("y")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(session.run_with_iobinding, binding)
        assert toy.entered.wait(60)
        assert_array_equal(session.run(None, {"x": ramp(2)})[0], -ramp(2))
        for use in (lambda: session.run_with_iobinding(binding), binding.clear_binding_inputs):
            with pytest.raises(errors.OrtError, match="thread"):
                use()
        toy.released.set()
        first.result()
    assert_array_equal(binding.copy_outputs_to_cpu()[0], -ramp(3))


def test_close_refuses_new_runs_and_waits_for_the_one_in_progress():
    toy = gated()
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(session.run, None, {"x": ramp(3)})
        assert toy.entered.wait(60)
        closers = [pool.submit(session.close) for _ in range(2)]
        with pytest.raises(errors.Fail, match="closed"):
            while True:
                session.run(None, {"x": ramp(1)})
        assert not any(closer.done() for closer in closers)
        toy.released.set()
        assert_array_equal(running.result()[0], -ramp(3))
    assert [closer.result() for closer in closers] == [None, None]
    assert toy.log[-3:] == ["ran", "program closed", "backend closed"]


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
def test_closing_under_load_gives_each_run_its_result_or_an_error(provider):
    manager, (feed, want) = manager_with(), dense_case(5)

    def serve(session, started):
        with pytest.raises(errors.Fail, match="closed"):
            while True:
                assert np.array_equal(session.run(None, feed)[0], want)
                started.set()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            session = InferenceSession(dense(), providers=[provider], manager=manager)
            started = threading.Event()
            servers = [pool.submit(serve, session, started) for _ in range(4)]
            started.wait(60)
            session.close()
            for server in servers:
                server.result()
    assert bytes_in_use(manager, provider)["read_only"] == 0


def test_set_providers_under_load_fails_no_run():
    session, (feed, want) = InferenceSession(dense()), dense_case(5)
    done = threading.Event()

    def serve():
        while not done.is_set():
            assert np.array_equal(session.run(None, feed)[0], want)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for provider in [SIMULATED, CPU] * 4:
                session.set_providers([provider])
        finally:
            done.set()
    assert [server.result() for server in servers] == [None, None]


def looping_session(runner):
    if runner == "core":
        manager = manager_with(Toy())
        manager.unregister(CPU)
        session = InferenceSession(counter(), providers=[TOY], manager=manager)
    else:
        session = InferenceSession(counter(), providers=[runner])
    if runner in ("core", CPU):
        assert session.get_provider_graph_assignment_info()[0].ep_name == runner
    return session


RUNNERS = pytest.mark.parametrize("runner", [CPU, "core", SIMULATED, REFERENCE])


@RUNNERS
def test_terminate_stops_an_endless_loop_and_the_session_stays_usable(runner):
    session, options = looping_session(runner), RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Cancelled):
        session.run(None, ENDLESS, options)
    options.terminate = False
    assert session.run(None, {"n": np.array(3)}, options)[0] == 3


@pytest.fixture
def interrupt_after():
    """Arrange a KeyboardInterrupt from a real signal, which needs no thread to hold the GIL."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield functools.partial(signal.setitimer, signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@RUNNERS
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_stops_an_endless_loop_and_the_session_stays_usable(runner, interrupt_after):
    session = looping_session(runner)
    for delay in np.linspace(0.001, 0.02, 10):
        with pytest.raises(KeyboardInterrupt):
            # Python drops an interrupt that lands in a finalizer, so it is pressed until it works.
            interrupt_after(delay, 2)
            session.run(None, ENDLESS)
        interrupt_after(0)
        assert session.run(None, {"n": np.array(3)})[0] == 3
    session.close()


@pytest.mark.parametrize("error", [errors.Cancelled, KeyboardInterrupt])
def test_a_long_run_with_no_loop_stops_between_its_steps(error, interrupt_after):
    nodes = [node("MatMul", [f"v{index}", "v0"], [f"v{index + 1}"]) for index in range(500)]
    session = InferenceSession(model(nodes, [tensor("v0")], [tensor("v500")]))
    options, x = RunOptions(), np.eye(2048, dtype=np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("v0", x)
    binding.bind_ortvalue_output("v500", OrtValue.ortvalue_from_numpy(y := np.zeros_like(x)))
    with pytest.raises(error):
        if error is KeyboardInterrupt:
            interrupt_after(0.1, 2)
        else:
            threading.Timer(0.1, setattr, (options, "terminate", True)).start()
        session.run_with_iobinding(binding, options)
    interrupt_after(0)

    assert not y.any()  # The last step was never reached.
    assert session.run(None, {"v0": x[:2, :2]})[0].tolist() == [[1, 0], [0, 1]]


def apart(count):
    boxes = np.arange(count, dtype=np.float32)[None, :, None] * 2 + np.float32([0, 0, 1, 1])
    return [boxes, np.ones((1, 2, count), np.float32), np.array([count])]


LONG_STEPS = {  # Each would take minutes.
    "NonMaxSuppression": (lambda: apart(400_000), {}),
    "RoiAlign": (
        lambda: [ramp(1, 1, 4, 4), np.float32([[0, 0, 3, 3]] * 2), np.array([0, 0])],
        {"output_height": 200_000, "sampling_ratio": 1 << 16},
    ),
    "GridSample": (
        lambda: [ramp(*[1] * 11), np.zeros((1, 300_000, *[1] * 8, 9), np.float32)],
        {"mode": "cubic", "padding_mode": "border"},
    ),
    "TfIdfVectorizer": (
        lambda: [np.ones(10_000_000, np.int64)],
        {"mode": "TF", "min_gram_length": 1, "max_gram_length": 1000, "max_skip_count": 0}
        | {"ngram_counts": [0] * 1000, "ngram_indexes": [0], "pool_int64s": [1] * 1000},
    ),
}


@pytest.mark.parametrize("error", [errors.Cancelled, KeyboardInterrupt])
@pytest.mark.parametrize("op_type", LONG_STEPS)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_step_whose_work_far_exceeds_its_data_stops_midway(op_type, error, in_fork):
    make, attributes = LONG_STEPS[op_type]
    feed = {f"x{index}": array for index, array in enumerate(make())}
    inputs = [
        tensor(name, None, helper.np_dtype_to_tensor_dtype(feed[name].dtype)) for name in feed
    ]
    result = TensorProto.INT64 if op_type == "NonMaxSuppression" else TensorProto.FLOAT
    nodes = [node(op_type, list(feed), ["y"], **attributes)]
    session = InferenceSession(model(nodes, inputs, [tensor("y", element_type=result)]))

    def stop():
        options = RunOptions()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(error):
            if error is KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0.05, 2)
            else:
                threading.Timer(0.05, setattr, (options, "terminate", True)).start()
            session.run(None, feed, options)

    in_fork(stop)


def test_ctrl_c_at_any_moment_leaves_no_run_counted_and_no_lock_held(interrupt_after):
    session, (feed, want), lock = InferenceSession(dense()), dense_case(1), Lock("It is held.")
    for delay in np.linspace(1e-5, 3e-4, 300):
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(delay)
            while True:
                with lock:
                    session.run(None, feed)
    assert_array_equal(session.run(None, feed)[0], want)
    session.close()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.acquire).result()


def test_ctrl_c_stops_a_waiting_close_and_leaves_the_session_open(interrupt_after):
    toy = gated()
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, None, {"x": ramp(3)})
        assert toy.entered.wait(60)
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.05)
            session.close()
        toy.released.set()
    assert_array_equal(session.run(None, {"x": ramp(3)})[0], -ramp(3))


@pytest.mark.parametrize("concurrent", [True, False])
def test_runs_overlap_only_if_the_backend_is_concurrent(concurrent):
    inside, overlapped = threading.Barrier(2), []

    class Meeting(ToyProgram):
        def run(self, inputs, context):
            with contextlib.suppress(threading.BrokenBarrierError):
                inside.wait(60 if concurrent else 0.2)
                overlapped.append(True)
            return super().run(inputs, context)

    toy = Toy(program=Meeting, concurrent=concurrent)
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(session.run, None, {"x": ramp(3)}) for _ in range(2)]

    assert bool(overlapped) == concurrent
    for run in runs:
        assert_array_equal(run.result()[0], -ramp(3))
