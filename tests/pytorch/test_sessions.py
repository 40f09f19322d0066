"""What a session shares with the rest of the process's PyTorch, and what it must not."""

import numpy as np
import pytest

import ortcore
from ortcore.errors import InvalidArgument, OutOfMemory, Unavailable
from ortcore.testing import assert_no_copies
from tests.pytorch.support import DEVICE, KIND, TORCH, torch_session
from tests.support.contrib import normal
from tests.support.models import model, node, relative_error, tensor, unary, weighted

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.pytorch


def test_tensors_are_bound_with_no_copy():
    session = torch_session(unary("Neg"))
    x, y = torch.arange(6.0, device=DEVICE), torch.zeros(6, device=DEVICE)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ortcore.OrtValue.from_dlpack(x))
    binding.bind_output("y", KIND, y.device.index or 0, np.float32, [6], y.data_ptr())
    x += 1
    ortcore.OrtValue.from_dlpack(x)  # This waits for the device.
    with assert_no_copies():
        session.run_with_iobinding(binding)
    assert y.tolist() == [-1, -2, -3, -4, -5, -6]


@pytest.fixture
def coarse_pytorch():
    """Settings that a training script may have made."""
    backends = torch.backends
    switches = {backends.mkldnn.matmul: "bf16", backends.mkldnn.conv: "bf16"}
    switches |= {backends.cuda.matmul: "tf32", backends.cudnn.conv: "tf32"}
    before = [each.fp32_precision for each in switches]
    for each, precision in switches.items():
        each.fp32_precision = precision
    torch.set_default_dtype(torch.float64)
    with torch.autocast(KIND, torch.bfloat16), torch.device("meta"):
        yield
        assert torch.is_autocast_enabled(KIND)
        assert not torch.is_inference_mode_enabled()
    assert [each.fp32_precision for each in switches] == list(switches.values())
    torch.set_default_dtype(torch.float32)
    for each, precision in zip(switches, before, strict=True):
        each.fp32_precision = precision


@pytest.mark.parametrize("op_type", ["MatMul", "Gemm", "Conv", "ConvTranspose"])
def test_the_processs_settings_do_not_change_a_result(op_type, request):
    x, w = normal(64, 128), normal(128, 128)
    w = w + w.T
    want, ones = x.astype(float) @ w, (1, 1) * op_type.startswith("Conv")
    nodes, x = [node(op_type, ["x", "w"], ["y"])], x.reshape(x.shape + ones)
    proto = model(nodes, [tensor("x", x.shape)], [tensor("y")], w=w.reshape(w.shape + ones))
    earlier = torch_session(proto)
    earlier.run(None, {"x": x})

    request.getfixturevalue("coarse_pytorch")

    for session in (earlier, torch_session(proto)):
        (y,) = session.run(None, {"x": x})
        assert y.dtype == np.float32
        assert relative_error(y.reshape(want.shape), want) < 1e-6


def test_a_session_leaves_pytorchs_threads_alone():
    options, before = ortcore.SessionOptions(), torch.get_num_threads()
    options.intra_op_num_threads = before + 1
    session = ortcore.InferenceSession(unary("Neg"), options, [(TORCH, {"device": DEVICE})])
    session.run(None, {"x": [1]})
    assert torch.get_num_threads() == before


def test_it_is_not_used_unless_it_is_named():
    assert ortcore.InferenceSession(unary("Neg")).get_providers() == ["CPUExecutionProvider"]


def test_a_device_that_pytorch_lacks_is_named():
    with pytest.raises(Unavailable, match=r"has no device xpu:3\. It has: cpu"):
        torch_session(unary("Neg"), device="xpu:3")


def test_a_result_too_large_for_the_device_leaves_the_session_usable():
    nodes = [
        node("Expand", ["x", "shape"], ["wide"]),
        node("Exp", ["wide"], ["huge"]),
        node("ReduceSum", ["huge"], ["y"]),
    ]
    inputs = [tensor("x", [1]), tensor("shape", [1], 7)]
    session = torch_session(model(nodes, inputs, [tensor("y")]))
    with pytest.raises(OutOfMemory, match="Exp"):
        session.run(None, {"x": [0], "shape": [1 << 56]})
    assert session.run(None, {"x": [0], "shape": [3]})[0] == 3


def test_an_index_out_of_range_leaves_the_session_usable():
    inputs = [tensor("i", [1], 7)]
    proto = model([node("Gather", ["w", "i"], ["y"])], inputs, [tensor("y")], w=np.float32([4, 5]))
    session = torch_session(proto)
    with pytest.raises(InvalidArgument, match="index 2 is out of range"):
        session.run(None, {"i": [2]})
    assert session.run(None, {"i": [-1]})[0] == 5


def test_weights_are_in_read_only_memory_that_sessions_share():
    proto, manager = weighted("Add", normal(1000)), ortcore.SessionManager()
    sessions = [torch_session(proto, manager=manager) for _ in range(2)]
    for session in sessions:
        session.run(None, {"x": [1]})
    (device,) = {d for d in manager._registry.usable(TORCH).devices if d.sessions}
    held = {kind.value: memory.stats().bytes_in_use for kind, memory in device.memories.items()}
    assert held == {"default": 0, "host_accessible": 0, "read_only": 4000}
