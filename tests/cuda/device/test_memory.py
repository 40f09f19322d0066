import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore import OrtValue
from ortcore.errors import OutOfMemory
from tests.cuda.support import CUDA, assert_close, gpu_only, normal, session, standins_only
from tests.support.models import unary, weighted

W, X = normal(64, 32), normal(8, 64)


def device():
    return next(each for each in ortcore.get_ep_devices() if each.ep_name == CUDA)


def pinned(shape):
    info = device().memory_info(ortcore.OrtDeviceMemoryType.HOST_ACCESSIBLE)
    return OrtValue.ortvalue_from_shape_and_type(shape, np.float32, memory_info=info)


def test_pinned_io_needs_no_copy():
    cuda, x, y = session(weighted("MatMul", W)), pinned(X.shape), pinned([8, 32])
    binding = cuda.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.numpy()[:] = X
    with ortcore.count_transfers() as transfers:
        cuda.run_with_iobinding(binding)
    assert transfers.copies == 0
    assert_close(y.numpy(), X @ W)


def test_a_foreign_pointer_that_is_only_element_aligned_is_bound_in_place():
    owner = OrtValue.ortvalue_from_numpy(np.append(np.float32(0), X), "cuda", 0)
    info = device().memory_info(ortcore.OrtDeviceMemoryType.DEFAULT)
    address = owner.__cuda_array_interface__["data"][0] + 4
    allocation = ortcore.OrtExternalAllocation(info, X.shape, np.float32, address, X.nbytes, owner)
    cuda = session(weighted("MatMul", W))
    binding = cuda.io_binding()
    binding.bind_external_input("x", allocation)
    binding.bind_output("y")
    cuda.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], X @ W)


def test_dlpack_shares_device_memory():
    value = OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    assert value.__dlpack_device__() == (2, 0)
    other = OrtValue.from_dlpack(value)
    assert other.data_ptr() == value.data_ptr()
    assert_array_equal(other.numpy(), X)


def test_a_sparse_tensor_goes_to_the_gpu():
    cpu, gpu = (ortcore.OrtDevice.make(name, 0) for name in ("cpu", "cuda"))
    sparse = ortcore.SparseTensor.sparse_coo_from_numpy([3, 3], normal(2), np.array([1, 7]), cpu)
    moved = sparse.to_cuda(gpu)
    assert moved.device_name() == "cuda"
    assert_array_equal(moved.to_device(cpu).values(), normal(2))


def test_an_exhausted_gpu_says_what_is_free():
    with pytest.raises(OutOfMemory, match="bytes free"):
        OrtValue.ortvalue_from_shape_and_type([1 << 42], np.uint8, "cuda", 0)
    assert_array_equal(OrtValue.ortvalue_from_numpy(X, "cuda", 0).numpy(), X)


@standins_only
def test_the_second_gpu_reads_the_first_ones_memory():
    cuda = session(weighted("MatMul", W), device_id=1)
    (y,) = cuda.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X, "cuda", 0)})
    assert_close(y.numpy(), X @ W)


SEAL = """
import numpy as np, pytest
from ortcore.errors import DeviceLost
from ortcore_cuda._driver import Gpu
from ortcore_cuda._memory import SealableAllocator
from tests.cuda.support import session, normal
from tests.support.models import unary

cuda, allocator = session(unary("Neg")), SealableAllocator(Gpu(0))
slab = allocator.allocate(256)
binding = cuda.io_binding()
binding.bind_cpu_input("x", normal(8))
binding.bind_output("y", "cuda", 0, np.float32, [8], slab.address)
cuda.run_with_iobinding(binding)
assert allocator.seal(slab)
with pytest.raises(DeviceLost):
    cuda.run_with_iobinding(binding)
with pytest.raises(DeviceLost, match="was lost"):
    cuda.run(None, {"x": normal(8)})
cuda.close()
"""


def test_a_write_to_sealed_memory_faults_and_loses_the_device():
    done = subprocess.run([sys.executable, "-c", SEAL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@gpu_only
def test_pytorch_tensors_cross_both_ways_without_a_copy():
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A missing wait would read the tensor too early.
        x = torch.full((1000,), 3.0, device="cuda")
        value = OrtValue.from_dlpack(x)
    assert value.data_ptr() == x.data_ptr()
    cuda = session(unary("Neg"))
    binding = cuda.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cuda")
    cuda.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    for tensor in (torch.from_dlpack(y), torch.as_tensor(y, device="cuda")):
        assert tensor.data_ptr() == y.data_ptr()
        assert (tensor == -3).all()
