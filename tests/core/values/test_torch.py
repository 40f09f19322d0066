import numpy as np
import pytest

from ortcore import InferenceSession, OrtExternalAllocation, OrtValue
from ortcore.errors import InvalidArgument
from tests.support.memories import HOST_ACCESSIBLE, CudaLike, same, simulated_info, value_in
from tests.support.models import ramp, unary
from tests.support.providers import device_of

torch = pytest.importorskip("torch")

TYPES = (
    "bool uint8 int64 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2 float8_e5m2fnuz"
)


@pytest.mark.parametrize("name", TYPES.split())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)], ids=str)
def test_tensors_are_shared_both_ways(name, shape):
    source = torch.from_numpy(ramp(*shape)).to(getattr(torch, name))
    value = OrtValue.from_dlpack(source)
    assert (value.numpy().dtype.name, value.shape()) == (name, list(shape))
    same(value.numpy().astype(np.complex64), source.to(torch.complex64).numpy())
    back = torch.from_dlpack(value)
    assert (back.dtype, back.shape, back.data_ptr()) == (source.dtype, shape, source.data_ptr())


def test_bare_capsules_cross_both_ways():
    source = torch.arange(3)
    capsule = OrtValue.from_dlpack(torch.utils.dlpack.to_dlpack(source)).__dlpack__()
    assert torch.utils.dlpack.from_dlpack(capsule).data_ptr() == source.data_ptr()


def test_torch_writes_into_host_accessible_memory():
    value = value_in(simulated_info(HOST_ACCESSIBLE), ramp(3))
    torch.from_dlpack(value).mul_(2)
    same(value.numpy(), 2 * ramp(3))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_torch_shares_pinned_memory(manager, device):
    manager.register(CudaLike())
    value = value_in(device_of(manager, CudaLike.name).memory_info(HOST_ACCESSIBLE), ramp(3))
    torch.from_dlpack(value, device=device).mul_(2)
    same(value.numpy(), 2 * ramp(3))


def test_a_pair_of_float4_is_two_elements_of_the_last_axis():
    source = torch.tensor([[0x21, 0x43], [0x65, 0xF7]], dtype=torch.uint8)
    source = source.view(torch.float4_e2m1fn_x2)
    value = OrtValue.from_dlpack(source)
    assert value.numpy().astype(float).tolist() == [[0.5, 1, 1.5, 2], [3, 4, 6, -6]]
    back = torch.from_dlpack(value)
    assert (back.dtype, back.shape, back.data_ptr()) == (source.dtype, (2, 2), source.data_ptr())
    assert OrtValue.from_dlpack(source[0, 0]).shape() == [2]
    with pytest.raises(BufferError, match="not contiguous"):
        OrtValue.from_dlpack(source.T)


def test_a_tensor_of_any_layout_is_a_feed():
    session, x = InferenceSession(unary("Neg")), torch.from_numpy(ramp(2, 3))
    for fed in (x, x.T, x[:1].expand(4, 3)):
        same(session.run(None, {"x": fed})[0], -fed.numpy())
    with pytest.raises(InvalidArgument, match="detach"):
        session.run(None, {"x": x.requires_grad_()})


def test_torch_memory_binds_by_pointer():
    session, x, y = InferenceSession(unary("Neg")), torch.ones(2, 3), torch.zeros(2, 3)
    (info,), binding = session.get_output_memory_infos(), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_external_output(
        "y", OrtExternalAllocation(info, y.shape, 1, y.data_ptr(), y.nbytes, y)
    )
    session.run_with_iobinding(binding)
    assert torch.equal(y, -x)


def test_a_lazily_negated_tensor_is_refused():
    session, negated = InferenceSession(unary("Neg")), torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(InvalidArgument, match="resolve_neg"):
        session.run(None, {"x": negated})
    assert session.run(None, {"x": negated.resolve_neg()})[0].tolist() == [2]
