"""Ctrl-C, wherever it lands, reaches the caller and leaves everything usable."""

import faulthandler
import gc
import importlib
import json
import os
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

import ortcore
from ortcore import InferenceSession, OrtValue, RunOptions, SessionManager, SessionOptions, errors
from ortcore._memory import counting
from ortcore_providers import _imports, uninterruptible
from ortcore_providers._simulated import SimulatedProvider
from tests.support.interrupts import interrupt_everywhere
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.processes import printed, python
from tests.support.providers import CPU, SIMULATED, TOY, Toy, manager_with, simulated
from tests.support.workloads import dense, dense_case

pytestmark = pytest.mark.slow

FEED, WANT = dense_case(3)
OTHER_FEED, OTHER_WANT = dense_case(3, seed=1)

everywhere = pytest.mark.parametrize(
    "provider", [CPU, SIMULATED, simulated("MatMul")], ids=["cpu", "device", "both"]
)


def settings():
    return gc.isenabled(), gc.get_threshold(), np.geterr(), signal.getsignal(signal.SIGINT)


@pytest.fixture(autouse=True)
def nothing_global_changes():
    before = settings()
    gc.collect()  # Other tests' garbage would be interrupted too.
    gc.freeze()
    faulthandler.dump_traceback_later(240, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()
    gc.unfreeze()
    assert settings() == before


@pytest.fixture
def elsewhere():
    """Call a function on another thread, which any lock left held by this one would stop."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(60)


@pytest.fixture
def manager():
    """At the end, no session may be open and no arena may hold memory."""
    manager = manager_with()
    yield manager
    gc.collect()
    assert held(manager) == {}


def held(manager):
    devices = manager.get_ep_devices(include_emulated=True)
    stats = {
        (device.ep_name, index, kind): each.bytes_reserved
        for index, device in enumerate(devices)
        for kind, each in device.allocator_stats().items()
    }
    return {key: nbytes for key, nbytes in stats.items() if nbytes}


def deferring():
    options = RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def check_run(session):
    assert_array_equal(session.run(None, FEED)[0], WANT)


# Loading is most of the work, and the passes over the graph hold no state that outlives it.
STATEFUL = (
    *(f"ortcore._{name}" for name in ("api.session", "cache", "execution")),
    *(f"ortcore._{name}" for name in ("forking", "lifetimes", "memory")),
    "ortcore._loading.files",
    *(f"ortcore._planning.{name}" for name in ("backends", "compiling", "compiled_session")),
    *(f"ortcore_providers._{name}" for name in ("simulated.stream", "simulated.memory", "threads")),
    *("threading", "weakref", "numpy._core._ufunc"),
)


def interrupt_loads(load, manager, elsewhere, **keywords):
    def check():
        if held(manager):
            gc.collect()
        assert held(manager) == {}

    assert interrupt_everywhere(load, check, by_caller=False, **keywords) > 50
    return elsewhere(load)


def test_loading_on_the_cpu(manager, elsewhere):
    data = dense().SerializeToString()
    check_run(interrupt_loads(lambda: InferenceSession(data, manager=manager), manager, elsewhere))


@pytest.mark.parametrize("cache", ["none", "cold", "warm"])
def test_loading_a_file_onto_two_devices(cache, manager, elsewhere, tmp_path):
    path, folders = save(dense(), tmp_path / "m.onnx"), iter(range(10**6))

    def load():
        options = SessionOptions()
        if cache != "none":
            folder = tmp_path / str(next(folders) if cache == "cold" else "cache")
            options.add_session_config_entry("session.cache_dir", str(folder))
        return InferenceSession(path, options, [simulated("MatMul")], manager=manager)

    watched = STATEFUL if cache == "none" else ("ortcore._cache", "ortcore._memory.weights")
    check_run(interrupt_loads(load, manager, elsewhere, watched=watched))


def test_loading_with_a_second_thread(manager, elsewhere, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    weight = ramp(1024, 512)
    path, options = save(weighted("Add", weight), tmp_path / "m.onnx"), SessionOptions()
    options.intra_op_num_threads = 2

    def load():
        return InferenceSession(path, options, manager=manager)

    def check():
        assert "ortcore-read" not in [thread.name for thread in threading.enumerate()]

    watched = (
        "ortcore._loading.files.prefetch",
        "ortcore._loading.files.sources",
        "threading",
        "weakref",
    )
    assert interrupt_everywhere(load, check, watched=watched) > 30
    assert_array_equal(elsewhere(load).run(None, {"x": weight})[0], 2 * weight)


def test_discovery(elsewhere, monkeypatch):
    names = ortcore.get_available_providers(include_emulated=True)

    def forget():
        monkeypatch.setattr(SessionManager, "_default", None)
        return ()

    def check():
        assert elsewhere(lambda: ortcore.get_available_providers(include_emulated=True)) == names
        assert SessionManager.default().set_aside == ()

    watched = (
        "ortcore._discovery.entry",
        "ortcore._discovery.registry",
        "ortcore._api.devices.manager",
    )
    assert interrupt_everywhere(ortcore.get_available_providers, check, forget, watched) > 20


@everywhere
@pytest.mark.parametrize("way", ["plain", "lists", "options", "values", "async"])
def test_runs(way, provider, manager, elsewhere):
    session = InferenceSession(dense(), providers=[provider], manager=manager)
    values = {"x": OrtValue.ortvalue_from_numpy(FEED["x"])}

    def run_async():
        results = queue.SimpleQueue()
        session.run_async(None, FEED, lambda outputs, *_: results.put(outputs), None)
        return results.get(timeout=60)[0]

    run = {
        "plain": lambda: session.run(None, FEED)[0],
        "lists": lambda: session.run(None, {"x": FEED["x"].tolist()})[0],
        "options": lambda: session.run(None, FEED, RunOptions())[0],
        "values": lambda: session.run_with_ort_values(None, values)[0].numpy(),
        "async": run_async,
    }[way]
    assert interrupt_everywhere(run, lambda: assert_array_equal(elsewhere(run), WANT)) > 4
    elsewhere(session.close)


@everywhere
@pytest.mark.parametrize("wait", [True, False])
def test_bound_runs(wait, provider, manager, elsewhere):
    session = InferenceSession(dense(), providers=[provider], manager=manager)
    binding, options = session.io_binding(), None if wait else deferring()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y", memory_info=session.get_output_memory_infos()[0])

    def run():
        session.run_with_iobinding(binding, options)
        binding.get_outputs()
        return binding.copy_outputs_to_cpu()[0]

    assert interrupt_everywhere(run, lambda: assert_array_equal(elsewhere(run), WANT)) > 20
    elsewhere(session.close)


def test_an_interrupted_run_has_stopped_writing_to_the_callers_array(manager):
    provider = SimulatedProvider()
    devices = provider.devices()
    provider.devices = lambda: devices
    manager.unregister(SIMULATED)
    manager.register(provider)
    session = InferenceSession(dense(), providers=[SIMULATED], manager=manager)
    binding, y = session.io_binding(), np.zeros_like(WANT)
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))

    def check():
        y[:] = 0
        binding.synchronize_inputs()
        devices[0].synchronize()
        assert not y.any()

    assert interrupt_everywhere(lambda: session.run_with_iobinding(binding), check) > 50


def test_a_bind_happens_wholly_or_not_at_all(manager):
    session = InferenceSession(dense(), manager=manager)
    binding, first, second = session.io_binding(), np.zeros_like(WANT), np.zeros((64, 3), "f4").T

    def bind(x, y):
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))

    def prepare():
        bind(FEED["x"], first)
        session.run_with_iobinding(binding)
        return np.asfortranarray(OTHER_FEED["x"]), second

    def check():
        first[:] = second[:] = 0
        session.run_with_iobinding(binding)
        result = binding.get_outputs()[0].numpy()
        assert np.array_equal(result, WANT) or np.array_equal(result, OTHER_WANT)
        assert first.any() != second.any()

    assert interrupt_everywhere(bind, check, prepare) > 20


def test_the_failure_of_a_run_that_did_not_wait_is_never_lost(manager):
    inputs = [tensor("x"), tensor("i", None, TensorProto.INT64)]
    proto = model([node("Gather", ["x", "i"], ["y"])], inputs, [tensor("y")])
    session, outputs = InferenceSession(proto, providers=[SIMULATED], manager=manager), []

    def prepare():
        binding = session.io_binding()
        binding.bind_cpu_input("x", ramp(3))
        binding.bind_cpu_input("i", np.array([9]))
        binding.bind_output("y", "simulated")
        session.run_with_iobinding(binding, deferring())
        outputs[:] = binding.get_outputs()
        return (binding,)

    def wait(binding):
        try:  # noqa: SIM105 (`contextlib` would be interrupted too.)
            binding.synchronize_outputs()
        except errors.InvalidArgument:
            pass

    def check():
        for _ in range(2):
            with pytest.raises(errors.InvalidArgument, match="index 9"):
                outputs[0].numpy()

    assert interrupt_everywhere(wait, check, prepare) > 20
    outputs.clear()


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_values_and_copies(device, elsewhere):
    before = held(SessionManager.default())
    devices = ortcore.get_ep_devices(include_emulated=True)
    stream = next(each for each in devices if each.ep_name == SIMULATED).create_sync_stream()

    def copy():
        with ortcore.count_transfers():
            first = OrtValue.ortvalue_from_numpy(ramp(5), device)
            second = OrtValue.ortvalue_from_shape_and_type([5], np.float32, device)
            first.update_inplace(-ramp(5))
            ortcore.copy_tensors([first], [second], stream)
            first.update_inplace(second)
            return np.array(first)

    def check():
        assert not counting._counts
        assert_array_equal(elsewhere(copy), -ramp(5))

    assert interrupt_everywhere(copy, check) > 50
    gc.collect()
    assert held(SessionManager.default()) == before


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_releases_everything_once_and_in_order(how, manager, elsewhere):
    manager.register(toy := Toy(operators=("Add",)))
    data, sessions = dense().SerializeToString(), []

    def prepare():
        providers = [TOY, SIMULATED]
        sessions.append(InferenceSession(data, providers=providers, manager=manager))
        check_run(sessions[0])
        toy.log.clear()
        return ()

    def end():
        if how == "close":
            sessions[0].close()
        sessions.clear()

    def check():
        if sessions:
            elsewhere(sessions.pop().close)
        assert toy.log == ["program closed", "backend closed"]
        assert held(manager) == {}

    assert interrupt_everywhere(end, check, prepare) > 30


def test_profiling_writes_one_whole_file(manager, elsewhere, tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    data, sessions = unary("Neg").SerializeToString(), []

    def prepare():
        for file in tmp_path.iterdir():
            file.unlink()
        sessions[:] = [InferenceSession(data, options, manager=manager)]
        return sessions[:1]

    def profile(session):
        session.run(None, {"x": ramp(2)})
        session.end_profiling()

    def check():
        elsewhere(sessions.pop().close)
        (file,) = tmp_path.iterdir()
        assert "session_initialization" in [each["name"] for each in json.loads(file.read_text())]

    watched = ("ortcore._execution.trace", "ortcore._execution.executor")
    with pytest.warns(ResourceWarning):  # Python's own, for a file that was only just opened.
        assert interrupt_everywhere(profile, check, prepare, watched) > 30


def test_a_backend_with_fixed_shapes_that_takes_one_run_at_a_time(manager, elsewhere):
    manager.register(toy := Toy(fixed_shapes=True, concurrent=False))
    session = InferenceSession(weighted("Add", ramp(1)), providers=[TOY], manager=manager)
    sizes = iter(range(1, 10**6))

    def run():
        x = ramp(next(sizes))
        return session.run(None, {"x": x})[0], x + ramp(1)

    def check():
        assert_array_equal(*elsewhere(run))

    watched = (*STATEFUL, "ortcore._planning.per_shape")
    assert interrupt_everywhere(run, check, watched=watched) > 100
    session.close()
    assert toy.log[-1] == "backend closed"
    assert 16 < toy.log.count("program closed") <= len(toy.compiled)
    toy.compiled.clear()


def test_a_cleanup_that_never_finishes_is_given_up():
    @uninterruptible
    def hang():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hang()


def test_an_import_that_needs_the_callers_own_import_does_not_hang(tmp_path, monkeypatch):
    (tmp_path / "outer.py").write_text(
        "import ortcore_providers\ninner = ortcore_providers.import_atomically('inner')"
    )
    (tmp_path / "inner.py").write_text("import outer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_imports, "_STALLED_S", 0.05)
    assert importlib.import_module("outer").inner is sys.modules.pop("inner")
    del sys.modules["outer"]


REAL_SIGNALS = """
import faulthandler, gc, os, random, signal, sys, threading
import numpy as np
import ortcore

x, want = np.load("x.npy"), np.load("want.npy")
providers = [("SimulatedExecutionProvider", {"operators": "MatMul"})]

def use():
    session = ortcore.InferenceSession("m.onnx", providers=providers)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    for _ in range(5):
        session.run_with_iobinding(binding)
        if not np.array_equal(binding.copy_outputs_to_cpu()[0], want):
            os._exit(3)

# Python can only print an interrupt that strikes as this script drops an object, so it is repeated.
sys.unraisablehook = lambda error: error.exc_type is KeyboardInterrupt or print(error)
signal.signal(signal.SIGALRM, signal.default_int_handler)
faulthandler.dump_traceback_later(90, exit=True)
random.seed(0)
for _ in range(200):  # The first ones land in the imports of the first load.
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-2), 0.5)
        while True:
            use()
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
thread = threading.Thread(target=lambda: (use(), print("usable")))
thread.start()
thread.join()
gc.collect()
devices = ortcore.get_ep_devices(include_emulated=True)
print(sum(stats.bytes_reserved for each in devices for stats in each.allocator_stats().values()))
"""


def test_real_signals_from_the_first_load_on(tmp_path):
    save(dense(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", FEED["x"])
    np.save(tmp_path / "want.npy", WANT)
    assert printed(python(REAL_SIGNALS, folder=tmp_path)).split() == ["usable", "0"]
