"""Memories to test values in, and devices that behave as a GPU's or a WebGPU's do."""

import ctypes
import gc
from pathlib import Path

import numpy as np

from ortcore import OrtDeviceMemoryType, OrtValue, SessionManager
from ortcore_providers import Allocator, DeviceIdentity, DeviceType, HostAllocator, MemoryKind
from tests.support.providers import SIMULATED, Toy, device_of

DEFAULT, HOST_ACCESSIBLE = OrtDeviceMemoryType.DEFAULT, OrtDeviceMemoryType.HOST_ACCESSIBLE


def same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def simulated_info(memory_type=DEFAULT, manager=None, device_id=0):
    device = device_of(manager or SessionManager.default(), SIMULATED, device_id)
    return device.memory_info(memory_type)


def value_in(info, array):
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=info)
    value.update_inplace(array)
    return value


def scribble(*shape):
    """Fill just-freed NumPy blocks, so that a dangling pointer shows. Keep the result."""
    gc.collect()
    return [np.full(shape, -777, np.float32) for _ in range(32)]


class _Typed(HostAllocator):
    def __init__(self, dlpack_device_type):
        self.dlpack_device_type = dlpack_device_type


class CudaLike(Toy):
    """Host pages that DLPack calls CUDA's. `log` shows each wait for the whole device."""

    name = "CudaLikeExecutionProvider"
    label = "cudalike"
    identity = DeviceIdentity(DeviceType.GPU, 0x123456, 7)
    allocators = {MemoryKind.DEFAULT: _Typed(2), MemoryKind.HOST_ACCESSIBLE: _Typed(3)}

    def synchronize(self):
        self.log.append("synchronized")


class _Opaque(Allocator):
    splittable = False

    def allocate(self, nbytes):
        return (ctypes.c_uint8 * nbytes)()

    def free(self, handle):
        pass


class Unmapped(Toy):
    """Its blocks have no addresses, not even the host-accessible ones."""

    name = "UnmappedExecutionProvider"
    label = "unmapped"
    identity = DeviceIdentity(DeviceType.GPU, 0x654321)
    allocators = {MemoryKind.DEFAULT: _Opaque(), MemoryKind.HOST_ACCESSIBLE: _Opaque()}

    def upload(self, source, target, stream):
        _bytes(target)[:] = source.numpy()

    def download(self, source, target, stream):
        target.numpy()[:] = _bytes(source)

    def copy(self, source, target, stream):
        _bytes(target)[:] = _bytes(source)


def _bytes(buffer):
    return np.frombuffer(buffer.handle, np.uint8, buffer.nbytes, buffer.offset)


def is_write_protected(array):
    """Return whether a copy of the array's bytes lies in anonymous, read-only pages."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if permissions.startswith("r--") and not name:
            pages = ctypes.string_at(start, end - start)
            if array.tobytes() in pages:
                return True
    return False
