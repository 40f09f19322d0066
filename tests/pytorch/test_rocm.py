"""The ROCm provider's options, on the stand-in. They show only what we ask PyTorch to do."""

import ctypes
import threading

import numpy as np
import pytest

import ortcore
from ortcore.errors import Fail, InvalidArgument, OutOfMemory
from ortcore.testing import assert_no_copies
from tests.pytorch.support import torch_session
from tests.support.contrib import normal
from tests.support.cpu import cpu_session
from tests.support.models import model, node, ramp, tensor, unary, weighted

torch = pytest.importorskip("torch")
standin = pytest.importorskip("tests.pytorch.standin")
pytestmark = pytest.mark.pytorch

ROCM = "ROCMExecutionProvider"


@pytest.fixture
def manager():
    manager = ortcore.SessionManager()
    manager.unregister(ROCM)
    manager.register(standin.Rocm())
    standin.CALLS.clear()
    with standin.mocks():
        yield manager


@pytest.fixture
def session(manager):
    return lambda proto, **options: torch_session(proto, ROCM, manager, **options)


@pytest.fixture
def during_matmul(monkeypatch):
    """Return a function that makes each MatMul add what `observe()` returns to a list."""

    def watch(observe):
        seen, matmul = [], torch.matmul
        monkeypatch.setattr(torch, "matmul", lambda *x: (seen.append(observe()), matmul(*x))[1])
        return seen

    return watch


def test_onnxruntimes_defaults_are_accepted(session):
    defaults = {
        "device_id": "0",
        "gpu_mem_limit": str((1 << 64) - 1),
        "arena_extend_strategy": "kNextPowerOfTwo",
        **dict.fromkeys(["do_copy_in_default_stream", "miopen_conv_use_max_workspace"], "1"),
        **dict.fromkeys(
            ["gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache"], "0"
        ),
        **dict.fromkeys(
            ["has_user_compute_stream", "user_compute_stream", "enable_hip_graph"], "0"
        ),
        **dict.fromkeys(["tunable_op_enable", "tunable_op_tuning_enable"], "0"),
        **dict.fromkeys(
            ["tunable_op_max_tuning_duration_ms", "miopen_conv_exhaustive_search"], "0"
        ),
    }
    made = session(unary("Neg"), **defaults)
    assert made.run(None, {"x": [2]})[0] == -2
    assert defaults.items() <= made.get_provider_options()[ROCM].items()


@pytest.mark.parametrize(("given", "used"), [(None, 4096), (0, 0), (1 << 20, 1 << 20)])
def test_kernels_run_on_the_callers_stream(session, during_matmul, given, used):
    seen = during_matmul(lambda: standin.Stream.current.native_handle)
    session(weighted("MatMul", ramp(2, 2)), user_compute_stream=given).run(None, {"x": [1, 1]})
    assert (seen, standin.Stream.current) == ([used], None)


def test_tunable_operators_are_on_only_during_a_run(session, during_matmul):
    settings = torch.cuda.tunable.settings
    before, seen = settings.copy(), during_matmul(settings.copy)
    proto = weighted("MatMul", ramp(2, 2))
    tuned = session(proto, tunable_op_enable=1, tunable_op_max_tuning_duration_ms=5)

    tuned.run(None, {"x": [1, 1]})
    with pytest.raises(InvalidArgument):
        tuned.run(None, {"x": [1, 1, 1]})
    session(proto).run(None, {"x": [1, 1]})

    assert seen == [{"enabled": True, "tuning": False, "ms": 5}, before]
    assert settings == before


@pytest.mark.parametrize(
    ("where", "error"),
    [(where, RuntimeError) for where in ("matmul", "setting")]
    + [(where, KeyboardInterrupt) for where in ("matmul", "setting", "restoring")],
)
def test_tunable_operators_are_restored_after_an_error(session, monkeypatch, where, error):
    tunable, errors = torch.cuda.tunable, [error()]
    before, enable, matmul = tunable.settings.copy(), tunable.enable, torch.matmul

    def fail_once(place):
        if place == where and errors:
            raise errors.pop()

    monkeypatch.setattr(torch, "matmul", lambda *x: fail_once("matmul") or matmul(*x))
    tunable.enable = lambda on: fail_once("setting" if on else "restoring") or enable(on)
    tuned = session(weighted("MatMul", ramp(2, 2)), tunable_op_enable=1)
    with pytest.raises(Fail if error is RuntimeError else error):
        tuned.run(None, {"x": [1, 1]})
    assert tunable.settings == before
    assert tuned.run(None, {"x": [1, 1]})[0].tolist() == [4, 6]


def convolution(op_type="Conv", rank=2):
    window = {"pads": [1, 2][:rank] * 2, "strides": [2, 1][:rank], "group": 2}
    nodes, feed = (
        [node(op_type, ["x", "w", "b"], ["y"], **window)],
        {"x": normal(1, 4, *[7] * rank)},
    )
    weights = {"w": normal(4, 2, *[3] * rank), "b": normal(4)}
    proto = model(nodes, [tensor("x", feed["x"].shape)], [tensor("y")], **weights)
    return proto, feed, cpu_session(proto).run(None, feed)[0]


@pytest.mark.parametrize(("searches", "calls"), [(0, []), (1, [("miopen", True)])])
def test_an_exhaustive_search_is_asked_of_the_one_call(session, searches, calls):
    proto, feed, want = convolution()
    (y,) = session(proto, miopen_conv_exhaustive_search=searches).run(None, feed)
    np.testing.assert_allclose(y, want, atol=1e-5)
    assert (standin.CALLS, torch.backends.cudnn.benchmark) == (calls, False)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_cudnn_is_told_not_to_use_tf32(session, monkeypatch, op_type, rank):
    monkeypatch.setattr("ortcore_torch._gpu_backend.NVIDIA", standin.VENDOR)
    proto, feed, want = convolution(op_type, rank)
    np.testing.assert_allclose(session(proto).run(None, feed)[0], want, atol=1e-5)
    session(proto, use_tf32=1).run(None, feed)
    assert standin.CALLS == [("cudnn", False), ("cudnn", True)]


def test_a_graph_is_captured_for_each_shape_and_replayed_on_new_values(session):
    nodes = [node("Gather", ["w", "i"], ["rows"]), node("Relu", ["rows"], ["y"])]
    proto = model(nodes, [tensor("i", ["n"], 7)], [tensor("y")], w=ramp(4) - 2)
    made, results = session(proto, enable_hip_graph=1), []
    for indices in ([3], [0], [2], [3, 2], [2, 3], [3]):
        results += made.run(None, {"i": indices})
    assert [y.tolist() for y in results] == [[2], [0], [1], [2, 1], [1, 2], [2]]
    assert standin.CALLS == ["capture", "replay", "replay", "capture", "replay", "replay"]

    with pytest.raises(InvalidArgument, match="index 4 is out of range"):
        made.run(None, {"i": [4]})
    standin.CALLS.clear()
    options = ortcore.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    assert (made.run(None, {"i": [2]}, options)[0], standin.CALLS) == (1, [])


def test_a_capture_that_ran_out_of_memory_is_tried_again(session, during_matmul):
    def second_call_fails():
        if len(seen) == 1 and errors:
            raise errors.pop()

    errors, seen = [torch.OutOfMemoryError()], during_matmul(second_call_fails)
    made, feed = session(weighted("MatMul", ramp(2, 2)), enable_hip_graph=1), {"x": [1, 1]}
    made.run(None, feed)
    with pytest.raises(OutOfMemory):
        made.run(None, feed)
    assert made.run(None, feed)[0].tolist() == [4, 6]


def test_nothing_waits_for_the_device_during_a_capture(session, during_matmul):
    made = session(weighted("MatMul", ramp(2, 2)), enable_hip_graph=1)
    waiter = threading.Thread(target=standin.Rocm().devices()[0].synchronize)

    def is_held_up():
        if standin.CALLS == ["capture"]:
            waiter.start()
            waiter.join(0.2)
        return waiter.is_alive()

    seen = during_matmul(is_held_up)
    for _ in range(2):
        made.run(None, {"x": [1, 1]})
    waiter.join()
    assert seen == [False, True]


def test_the_memory_limit_covers_buffers_and_intermediate_values(session):
    limited = {"gpu_mem_limit": 1 << 16, "arena_extend_strategy": "kSameAsRequested"}
    with pytest.raises(OutOfMemory):
        session(unary("ReduceSum"), **limited).run(None, {"x": ramp(1 << 15)})
    nodes = [node("MatMul", ["a", "b"], ["p"]), node("ReduceSum", ["p"], ["y"])]
    made = session(model(nodes, [tensor("a"), tensor("b")], [tensor("y")]), **limited)
    with pytest.raises(OutOfMemory, match="MatMul"):
        made.run(None, {"a": ramp(200, 1), "b": ramp(1, 200)})
    assert made.run(None, {"a": ramp(2, 1), "b": ramp(1, 2)})[0] == 9


def test_an_external_allocator_holds_the_inputs_and_outputs(session):
    blocks, sizes = {}, []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(nbytes):
        block = torch.empty(nbytes, dtype=torch.uint8)
        blocks[block.data_ptr()] = block
        sizes.append(nbytes)
        return block.data_ptr()

    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: blocks.__delitem__(address))
    alloc_at, free_at = (ctypes.cast(each, ctypes.c_void_p).value for each in (allocate, free))
    with session(unary("Neg"), gpu_external_alloc=alloc_at, gpu_external_free=free_at) as made:
        np.testing.assert_array_equal(made.run(None, {"x": ramp(256)})[0], -ramp(256))
    assert (sizes, blocks) == ([1024, 1024], {})


def test_a_callers_memory_on_the_same_gpu_needs_no_copy_whichever_provider_was_told(manager):
    other = standin.Rocm()
    other.name = "OtherExecutionProvider"
    manager.register(other)
    info = next(each for each in manager.get_ep_devices() if each.ep_name == other.name)
    made, x = torch_session(unary("Neg"), ROCM, manager), torch.ones(3)
    memory = info.memory_info(ortcore.OrtDeviceMemoryType.DEFAULT)
    allocation = ortcore.OrtExternalAllocation(memory, [3], np.float32, x.data_ptr(), 12, x)
    binding = made.io_binding()
    binding.bind_external_input("x", allocation)
    binding.bind_output("y", "gpu")
    with assert_no_copies():
        made.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [-1, -1, -1]
