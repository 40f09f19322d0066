"""Sessions that a forked child inherits, whatever the parent's threads were doing."""

import gc
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore import InferenceSession, SessionOptions, errors
from ortcore_providers import _imports, import_atomically
from tests.support.models import ramp, save, unary, weighted
from tests.support.processes import printed, python
from tests.support.providers import SIMULATED, TOY, Toy, ToyProgram, manager_with
from tests.support.workloads import dense, dense_case, gated

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_a_child_runs_and_drops_a_session_that_the_parents_threads_were_running(in_fork):
    sessions = [InferenceSession(dense(), SessionOptions(intra_op_num_threads=2))]
    (feed, want), done = dense_case(2048), threading.Event()

    def serve():
        while not done.is_set():
            assert np.array_equal(sessions[0].run(None, feed)[0], want)

    def child():
        assert_array_equal(sessions[0].run(None, feed)[0], want)
        sessions.pop().close()
        assert_array_equal(InferenceSession(dense()).run(None, feed)[0], want)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for _ in range(8):
                in_fork(child)
        finally:
            done.set()
    assert [server.result() for server in servers] == [None, None]


@pytest.mark.parametrize("concurrent", [True, False])
def test_a_child_does_not_wait_for_a_run_that_stayed_in_the_parent(concurrent, in_fork):
    toy = gated(concurrent=concurrent)
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    binding = session.io_binding()
    binding.bind_cpu_input("x", ramp(3))
    binding.bind_output("y")

    def child():
        session.run_with_iobinding(binding)
        assert_array_equal(binding.copy_outputs_to_cpu()[0], -ramp(3))
        session.close()
        assert toy.log[-1] == "backend closed"

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run_with_iobinding, binding)
        assert toy.entered.wait(60)
        try:
            in_fork(child)
        finally:
            toy.released.set()
        running.result()


def test_a_child_loads_a_model_though_the_parents_first_load_was_importing(tmp_path):
    script = f"""
import os, signal, sys, threading, time, ortcore
load = lambda: ortcore.InferenceSession({str(save(unary("Neg"), tmp_path / "m.onnx"))!r})
assert "ortcore._loading.load" not in sys.modules
threading.Thread(target=load).start()
while "ortcore._loading.load" not in sys.modules:
    time.sleep(0.001)
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(load().run(None, dict(x=[-7]))[0][0]))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "7\n", done.stderr


def test_a_child_loads_a_model_though_the_parent_was_loading_one(in_fork):
    entered, released = threading.Event(), threading.Event()

    class Slow(ToyProgram):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            entered.set()
            released.wait(60)

    manager, (feed, want) = manager_with(Toy(program=Slow)), dense_case(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(InferenceSession, weighted("Add", ramp(99)), None, [TOY], manager=manager)
        assert entered.wait(60)
        try:
            in_fork(lambda: assert_array_equal(InferenceSession(dense()).run(None, feed)[0], want))
        finally:
            released.set()


def test_a_device_that_cannot_survive_a_fork_says_so_and_can_be_dropped(in_fork):
    sessions = [InferenceSession(dense(), providers=[SIMULATED], manager=manager_with())]
    feed, want = dense_case(2)
    sessions[0].run(None, feed)

    def child():
        with pytest.raises(errors.Fail, match=r"after fork.*spawn"):
            sessions[0].run(None, feed)
        sessions.pop().close()
        gc.collect()

    in_fork(child)
    assert_array_equal(sessions[0].run(None, feed)[0], want)


def test_run_async_works_in_a_child(in_fork):
    session, (feed, want) = InferenceSession(dense()), dense_case(2)

    def run_and_wait():
        results = queue.Queue()
        session.run_async(None, feed, lambda outputs, *_: results.put(outputs), None)
        assert_array_equal(results.get(timeout=30)[0], want)

    run_and_wait()
    in_fork(run_and_wait)


def test_a_child_profiles_only_its_own_runs(in_fork, tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session, (feed, _) = InferenceSession(dense(), options), dense_case(2)
    session.run(None, feed)
    in_fork(session.close)
    assert list(tmp_path.iterdir()) == []
    in_fork(lambda: (session.run(None, feed), session.close()))
    (profile,) = tmp_path.iterdir()
    assert profile.read_text().count("model_run") == 1


def test_fork_waits_for_every_import_of_a_first_load(tmp_path):
    """A module that is imported on first use needs `import_atomically`."""
    save(dense(), tmp_path / "m.onnx")
    script = """
        import sys, numpy as np, ortcore
        from ortcore_providers import _imports

        class Spy:
            def find_spec(self, name, path, target=None):
                if not _imports._imports:
                    print(name)

        sys.meta_path.insert(0, Spy())
        options = ortcore.SessionOptions()
        options.add_session_config_entry("session.cache_dir", "cache")
        for name in ortcore.get_available_providers(include_emulated=True):
            session = ortcore.InferenceSession("m.onnx", options, [name])
            session.run(None, {"x": np.ones((1, 64), np.float32)})
    """
    assert printed(python(script, folder=tmp_path)) == ""


def test_fork_does_not_wait_for_an_import_that_waits_for_it(in_fork, tmp_path, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    (tmp_path / "stuck.py").write_text("import sys; sys.while_importing()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "while_importing", lambda: entered.set() or released.wait(), False)
    monkeypatch.setattr(_imports, "_STALLED_S", 0.05)
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(import_atomically, "stuck")
        assert entered.wait(60)
        try:
            in_fork(lambda: InferenceSession(dense()).close())
        finally:
            released.set()
    assert importing.result() is sys.modules.pop("stuck")
