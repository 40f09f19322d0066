"""Large weights, which are read into pages of their own, on a second thread if one is allowed."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore import InferenceSession, SessionOptions, errors
from ortcore._loading.files import prefetch as ahead
from ortcore._loading.files import sources
from ortcore._loading.files.prefetch import ReadAhead
from ortcore.testing._guards import Monitor
from ortcore_providers import HostAllocator, MemoryKind
from tests.support.memories import is_write_protected
from tests.support.models import ramp, save, weighted
from tests.support.providers import CPU, SIMULATED, TOY, Toy, bytes_in_use, manager_with

W = ramp(1025, 513) % 7 + np.float32(2**-10)
X = np.eye(1025, dtype=np.float32)[:2]

both_ways = pytest.mark.parametrize("threads", [1, 2])


@pytest.fixture(autouse=True)
def two_processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.fixture
def path(tmp_path):
    return save(weighted("Add", W), tmp_path / "m.onnx")


@pytest.fixture
def readers(monkeypatch):
    """The thread that made each block. A load waits for the second thread to start on one."""
    threads, started = [], threading.Event()
    make, take = sources.Pages, ReadAhead.take

    def pages(*given, **named):
        threads.append(threading.current_thread())
        started.set()
        return make(*given, **named)

    monkeypatch.setattr(sources, "Pages", pages)
    monkeypatch.setattr(ReadAhead, "take", lambda *given: started.wait(60) and take(*given))
    return threads


def start(source, threads=2, provider=CPU, manager=None):
    options = SessionOptions(intra_op_num_threads=threads)
    return InferenceSession(source, options, [provider], manager=manager)


def check(session):
    assert_array_equal(session.run(None, {"x": W[0]})[0], W[0] + W)


@both_ways
def test_a_second_thread_reads_only_if_allowed_and_ends_with_the_load(path, readers, threads):
    check(start(path, threads))
    (reader,) = readers
    assert (reader is threading.current_thread()) == reader.is_alive() == (threads == 1)


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
@pytest.mark.parametrize("op_type", ["Add", "MatMul"])
def test_a_weight_is_shared_however_it_was_read(tmp_path, readers, op_type, provider):
    proto, manager = weighted(op_type, W), manager_with()
    path = save(proto, tmp_path / "m.onnx")
    sessions = [start(path, 2, provider, manager)]
    alone = bytes_in_use(manager, provider)["read_only"]

    sessions += [start(path, 1, provider, manager), start(proto, 2, provider, manager)]

    assert bytes_in_use(manager, provider)["read_only"] == alone >= W.nbytes
    x, want = (X, W[:2]) if op_type == "MatMul" else (W, 2 * W)
    for session in sessions:
        assert_array_equal(session.run(None, {"x": x})[0], want)
        session.close()
    assert bytes_in_use(manager, provider)["read_only"] == 0


@both_ways
def test_rewriting_the_file_leaves_a_live_session_unchanged(path, threads):
    session = start(path, threads)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    check(session)


def test_a_weight_that_stays_where_it_was_read_is_sealed(tmp_path):
    weight = np.random.default_rng(7).random(W.shape, np.float32)
    assert not is_write_protected(weight[0])
    with start(save(weighted("Add", weight), tmp_path / "m.onnx")):
        assert is_write_protected(weight[0])


def test_a_constant_that_a_provider_retains_outlives_the_weight(path):
    toy = Toy(fixed_shapes=True, allocators={MemoryKind.READ_ONLY: HostAllocator()})
    manager = manager_with(toy)
    session = start(path, provider=TOY, manager=manager)
    check(session)
    session.close()
    assert bytes_in_use(manager, TOY)["read_only"] == 0
    assert_array_equal(toy.compiled[0].nodes[0].inputs[1].constant.numpy(), W)


@both_ways
def test_no_memory_for_a_weight_is_an_error_that_leaves_nothing(path, monkeypatch, threads):
    manager, real = manager_with(), sources.Pages
    with monkeypatch.context() as patch:
        patch.setattr(sources, "Pages", lambda nbytes, whole: real(2**62))
        with pytest.raises(errors.OutOfMemory, match=f"m.onnx.* {W.nbytes} bytes"):
            start(path, threads, manager=manager)
    assert bytes_in_use(manager, CPU)["read_only"] == 0
    assert "ortcore-read" not in [thread.name for thread in threading.enumerate()]
    check(start(path, threads, manager=manager))


def test_a_load_goes_on_if_no_thread_can_start(path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check(start(path))


def test_no_thread_starts_where_address_space_is_short(path, readers, monkeypatch):
    monkeypatch.setattr(ahead, "_ROOM_NBYTES", 2**62)
    monkeypatch.setattr(ReadAhead, "take", lambda *_: None)
    check(start(path))
    assert readers == [threading.current_thread()]


def test_the_largest_ranges_that_fit_the_budget_are_read(monkeypatch):
    monkeypatch.setattr(ahead, "BUDGET_NBYTES", 10)
    seen, done = [], threading.Event()

    def read(offset, nbytes):
        seen.append(nbytes)
        if nbytes == 3:
            done.set()
        return offset

    reader = ReadAhead([(1, 3), (2, 11), (3, 5), (4, 6), (5, 2)])
    reader.start(read)
    assert done.wait(60)
    assert [reader.take(4, 6), reader.take(4, 6), reader.take(3, 5)] == [4, None, None]
    reader.close()
    assert seen == [6, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_does_not_wait_for_a_read_that_stayed_in_the_parent():
    entered, released = threading.Event(), threading.Event()
    reader = ReadAhead([(0, 1)])
    reader.start(lambda *_: entered.set() or released.wait(60))
    assert entered.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        taken = reader.take(0, 1)
        reader.close()
        os._exit(taken is not None)
    released.set()
    assert (os.waitpid(child, 0)[1], reader.take(0, 1)) == (0, True)
    reader.close()


@pytest.mark.parametrize("cached", [False, True])
def test_guarded_memory_gets_a_copy_to_put_its_guards_around(path, tmp_path, monkeypatch, cached):
    monkeypatch.setenv("ORTCORE_CACHE_DIR", str(tmp_path / "cache") * cached)
    manager, faults = manager_with(), []
    Monitor(faults, pooled=()).guard(manager._registry.host)
    session = start(path, manager=manager)
    check(session)
    session.close()
    assert faults == []
