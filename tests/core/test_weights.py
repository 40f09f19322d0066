from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortcore import InferenceSession, OrtValue, RunOptions, SessionOptions, count_transfers
from ortcore.errors import InvalidArgument, OutOfMemory
from tests.support.memories import is_write_protected
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.providers import (
    CPU,
    SIMULATED,
    TOY,
    Toy,
    bytes_in_use,
    device_of,
    manager_with,
    simulated,
)

everywhere = pytest.mark.parametrize("provider", [CPU, SIMULATED])
W = ramp(64, 64)
EMPTY = {"default": 0, "host_accessible": 0, "read_only": 0}


def run(session, x=W, **more):
    return session.run(None, {"x": x, **more})[0]


@everywhere
@pytest.mark.parametrize("op_type", ["Add", "MatMul"])
def test_sessions_share_one_copy_and_the_last_to_close_frees_it(provider, op_type):
    manager = manager_with()
    first = InferenceSession(weighted(op_type, W), providers=[provider], manager=manager)
    assert bytes_in_use(manager, provider) == {**EMPTY, "read_only": W.nbytes}

    second = InferenceSession(weighted(op_type, W), providers=[provider], manager=manager)
    assert bytes_in_use(manager, provider)["read_only"] == W.nbytes
    first.close()
    identity = np.eye(64, dtype=np.float32)
    np.testing.assert_array_equal(run(second, identity), W + identity * (op_type == "Add"))
    assert bytes_in_use(manager, provider)["read_only"] == W.nbytes

    del second
    assert bytes_in_use(manager, provider) == EMPTY
    stats = device_of(manager, provider).allocator_stats()
    assert [each.bytes_reserved for each in stats.values()] == [0, 0, 0]


def test_sessions_that_load_at_once_share_too():
    manager = manager_with()
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(InferenceSession, weighted("Add", W), manager=manager) for _ in "1234"]
        _sessions = [load.result() for load in loads]
    assert bytes_in_use(manager, CPU)["read_only"] == W.nbytes


def test_weights_of_one_name_and_different_values_are_not_shared():
    changed = W.copy()
    changed[-1, -1] = 0
    first, second = (InferenceSession(weighted("Add", w)) for w in (W, changed))
    np.testing.assert_array_equal(run(first), W + W)
    np.testing.assert_array_equal(run(second), W + changed)


@everywhere
def test_runs_allocate_nothing_in_read_only_memory(provider):
    manager = manager_with()
    session = InferenceSession(weighted("Add", W), providers=[provider], manager=manager)
    before = device_of(manager, provider).allocator_stats()
    run(session)
    after = device_of(manager, provider).allocator_stats()
    assert after["read_only"] == before["read_only"]
    assert after["default"].allocations > before["default"].allocations


def test_without_a_read_only_allocator_weights_go_to_the_default_one():
    manager = manager_with(Toy())
    _session = InferenceSession(weighted("Add", W), providers=[TOY], manager=manager)
    assert bytes_in_use(manager, TOY) == {**EMPTY, "default": W.nbytes}


def test_a_weight_that_two_providers_use_is_placed_on_each():
    nodes = [node("Add", ["x", "w"], ["a"]), node("Mul", ["a", "w"], ["y"])]
    manager, proto = manager_with(), model(nodes, [tensor("x")], [tensor("y")], w=W)
    session = InferenceSession(proto, providers=[simulated("Add")], manager=manager)

    with count_transfers() as transfers:
        np.testing.assert_array_equal(run(session), 2 * W * W)

    assert transfers.copies == 2
    assert [bytes_in_use(manager, name)["read_only"] for name in (SIMULATED, CPU)] == [W.nbytes] * 2


@pytest.mark.parametrize("op_type", ["Add", "MatMul"])
def test_a_cpu_weight_lies_in_write_protected_pages(op_type):
    weight = np.random.default_rng(list(op_type.encode())).random((64, 64), np.float32)
    assert not is_write_protected(weight[0, :4])
    with InferenceSession(weighted(op_type, weight)):
        assert is_write_protected(weight[0, :4])


@everywhere
def test_an_overridable_initializer_is_overridden_for_one_run(provider):
    proto = weighted("Add", W)
    proto.graph.input.append(tensor("w", W.shape))
    manager = manager_with()
    session = InferenceSession(proto, providers=[provider], manager=manager)

    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert [arg.name for arg in session.get_overridable_initializers()] == ["w"]
    assert bytes_in_use(manager, provider)["read_only"] == W.nbytes
    np.testing.assert_array_equal(run(session, w=-W), 0 * W)
    np.testing.assert_array_equal(run(session), 2 * W)
    with pytest.raises(InvalidArgument, match=r"'w' has the shape \[2, 2\]"):
        run(session, w=ramp(2, 2))


def test_an_added_initializer_is_copied_at_load():
    replacement, options = -W, SessionOptions()
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(replacement))
    session = InferenceSession(weighted("Add", W), options)
    replacement[...] = 7
    session.set_providers([SIMULATED])
    np.testing.assert_array_equal(run(session), 0 * W)


@pytest.mark.parametrize("as_file", [True, False])
def test_external_initializers_stand_in_for_a_missing_file(as_file, tmp_path):
    path = save(weighted("Add", W), tmp_path / "m.onnx", weights="w.bin")
    (tmp_path / "w.bin").unlink()
    options = SessionOptions()
    if as_file:
        options.add_external_initializers_from_files_in_memory(["w.bin"], [-W], [W.nbytes])
    else:
        options.add_external_initializers(["w"], [OrtValue.ortvalue_from_numpy(-W)])
    np.testing.assert_array_equal(run(InferenceSession(path, options)), 0 * W)


def test_a_session_survives_its_memory_limit():
    session = InferenceSession(unary("Neg"), providers=[simulated(memory_limit=1 << 16)])
    with pytest.raises(OutOfMemory, match=r"wanted 400000 bytes.*limit is 65536"):
        run(session, ramp(100_000))
    np.testing.assert_array_equal(run(session), -W)


def test_a_run_option_shrinks_the_arena():
    manager, options = manager_with(), RunOptions()
    session = InferenceSession(unary("Neg"), providers=[SIMULATED], manager=manager)
    run(session)
    assert device_of(manager, SIMULATED).allocator_stats()["default"].bytes_reserved > 0

    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    session.run(None, {"x": W}, options)

    assert device_of(manager, SIMULATED).allocator_stats()["default"].bytes_reserved == 0
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:5")
    with pytest.raises(InvalidArgument, match="'gpu:5': the arenas are cpu:0, gpu:0"):
        session.run(None, {"x": W}, options)
