"""Raw blocks of a GPU's three kinds of memory."""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import Any, NamedTuple

from ortcore_cuda._driver import Gpu, cu, failure, invoke
from ortcore_cuda._options import CudaOptions
from ortcore_providers import Allocator, ExternalAllocator, OutOfMemory

# What cuMemAlloc guarantees, and cuBLASLt wants for its workspace.
ALIGNMENT = 256
_DLPACK_CUDA, _DLPACK_CUDA_HOST = 2, 3


def _out_of_memory(gpu: Gpu) -> OutOfMemory:
    _, free, total = cu.cuMemGetInfo()
    return OutOfMemory(f"{gpu.name} has {free} of its {total} bytes free")


class DeviceAllocator(Allocator):
    alignment = ALIGNMENT
    dlpack_device_type = _DLPACK_CUDA

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def allocate(self, nbytes: int) -> int:
        with self._gpu:
            try:
                return int(invoke(cu.cuMemAlloc, nbytes))
            except OutOfMemory:
                raise _out_of_memory(self._gpu) from None

    def free(self, handle: int) -> None:
        self._gpu.release(invoke, cu.cuMemFree, handle)

    def address(self, handle: int) -> int:
        return handle


class CallersAllocator(ExternalAllocator):
    """The functions in the `gpu_external_*` options, such as PyTorch's caching allocator."""

    def __init__(self, gpu: Gpu, options: CudaOptions) -> None:
        super().__init__(
            options.gpu_external_alloc,
            options.gpu_external_free,
            options.gpu_external_empty_cache,
            alignment=ALIGNMENT,
        )
        self._gpu = gpu

    def allocate(self, nbytes: int) -> int:
        with self._gpu:
            # A caching allocator hands out blocks that its own stream may still be using.
            handle = super().allocate(nbytes)
            self._gpu.synchronize()
            return handle

    def free(self, handle: int) -> None:
        self._gpu.release(super().free, handle)

    def empty_cache(self) -> None:
        self._gpu.release(super().empty_cache)


class Pinned(NamedTuple):
    host_address: int
    address: int


class PinnedAllocator(Allocator):
    """Host memory that is mapped into the GPU. Not write-combined, so the host reads it quickly."""

    alignment = ALIGNMENT
    dlpack_device_type = _DLPACK_CUDA_HOST

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def allocate(self, nbytes: int) -> Pinned:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        with self._gpu, contextlib.ExitStack() as undo:
            host_address = int(invoke(cu.cuMemHostAlloc, nbytes, flags))
            undo.callback(cu.cuMemFreeHost, host_address)
            address = int(invoke(cu.cuMemHostGetDevicePointer, host_address, 0))
            undo.pop_all()
        return Pinned(host_address, address)

    def free(self, handle: Pinned) -> None:
        self._gpu.release(invoke, cu.cuMemFreeHost, handle.host_address)

    def address(self, handle: Pinned) -> int:
        return handle.address

    def host_address(self, handle: Pinned) -> int:
        return handle.host_address


class Slab(NamedTuple):
    address: int
    nbytes: int


class SealableAllocator(Allocator):
    """Virtual memory mappings, whose write access can be taken away.

    On a GPU that has none, it gives ordinary memory, which cannot be sealed.
    """

    alignment = ALIGNMENT
    dlpack_device_type = _DLPACK_CUDA

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._ordinary = DeviceAllocator(gpu)
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._locate(self._properties)

    def allocate(self, nbytes: int) -> Slab:
        if not self._can_map:
            return Slab(self._ordinary.allocate(nbytes), nbytes)
        # Setting access may wait for the whole device.
        with self._gpu.lock, self._gpu, contextlib.ExitStack() as undo:
            nbytes += -nbytes % self._granularity
            try:
                physical = invoke(cu.cuMemCreate, nbytes, self._properties, 0)
            except OutOfMemory:
                raise _out_of_memory(self._gpu) from None
            try:
                slab = Slab(int(invoke(cu.cuMemAddressReserve, nbytes, 0, 0, 0)), nbytes)
                undo.callback(cu.cuMemAddressFree, *slab)
                invoke(cu.cuMemMap, *slab, 0, physical, 0)
                undo.callback(cu.cuMemUnmap, *slab)
            finally:
                invoke(cu.cuMemRelease, physical)  # The mapping keeps the memory.
            invoke(cu.cuMemSetAccess, *slab, [self._access("READWRITE")], 1)
            undo.pop_all()
        return slab

    def free(self, handle: Slab) -> None:
        if not self._can_map:
            self._ordinary.free(handle.address)
            return
        self._gpu.release(invoke, cu.cuMemUnmap, *handle)
        self._gpu.release(invoke, cu.cuMemAddressFree, *handle)

    def address(self, handle: Slab) -> int:
        return handle.address

    def seal(self, handle: Slab) -> bool:
        if not self._can_map:
            return False
        with self._gpu.lock, self._gpu:
            (status,) = cu.cuMemSetAccess(*handle, [self._access("READ")], 1)
        refusals = cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, cu.CUresult.CUDA_ERROR_INVALID_VALUE
        if status and status not in refusals:
            raise failure("cuMemSetAccess", status)
        return not status

    @cached_property
    def _can_map(self) -> bool:
        return bool(self._gpu.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"))

    @cached_property
    def _granularity(self) -> int:
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(invoke(cu.cuMemGetAllocationGranularity, self._properties, least))

    def _access(self, protection: str) -> Any:
        access = cu.CUmemAccessDesc()
        access.flags = getattr(cu.CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_PROT_{protection}")
        self._locate(access)
        return access

    def _locate(self, description: Any) -> None:
        description.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        description.location.id = self._gpu.ordinal
