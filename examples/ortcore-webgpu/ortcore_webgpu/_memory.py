"""A GPU's three kinds of memory. A block is one whole WebGPU buffer, which has no address."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import wgpu

from ortcore_providers import (
    Allocator,
    Buffer,
    Fail,
    InvalidArgument,
    MemoryKind,
    OutOfMemory,
    uninterruptible,
)
from ortcore_webgpu._adapters import adapters

_USAGE = wgpu.BufferUsage
_MAPPABLE = "mappable-primary-buffers"


class Gpu:
    """What a device's allocators, streams and kernels share."""

    driver_is_started = False

    def __init__(self, described: dict[str, Any], index: int) -> None:
        self.limits: dict[str, int] = described["limits"]
        self.mappable = _MAPPABLE in described["features"]
        self.unified = described["info"]["adapter_type"] in ("IntegratedGPU", "CPU")
        self.is_lavapipe = described["info"]["device"].startswith("llvmpipe")
        self.lock = threading.RLock()
        """Held to queue, submit or map, since submitting work on a mapped block aborts.

        Take it only in a plain `with` statement. Ctrl-C can skip a generator's cleanup.
        """
        self.pipelines: dict[str, Any] = {}
        self._index = index
        self._device: Any = None

    @property
    def device(self) -> Any:
        """The driver's context, which merely listing the devices does not make."""
        if self._device is None:
            with self.lock:
                features = [_MAPPABLE] if self.mappable else []
                Gpu.driver_is_started = True
                self._device = self._device or adapters()[self._index].request_device_sync(
                    required_features=features
                )
        return self._device


@dataclass(eq=False)
class Block:
    gpu: Gpu
    kind: MemoryKind
    buffer: Any
    filling: bool
    """Whether it is still mapped from its creation."""
    sealed: bool = False
    freed: bool = False

    def unmap(self) -> None:
        with self.gpu.lock:
            if self.filling:
                self.buffer.unmap()
                self.filling = False

    def with_mapping(self, mode: str, use: Callable[[Any], None]) -> None:
        """Map a host-accessible block, and call `use` with it. No view may outlive the call."""
        with self.gpu.lock:
            try:
                self.buffer.map_sync(mode)
                use(self.buffer)
            finally:
                self._end_mapping()

    @uninterruptible
    def _end_mapping(self) -> None:
        if self.buffer.map_state == "mapped":
            self.buffer.unmap()


def block_of(buffer: Buffer, gpu: Gpu, write: bool = False) -> Block:
    """Return the block that holds `buffer`, having checked what wgpu would abort on."""
    block = buffer.handle
    if not isinstance(block, Block) or block.gpu is not gpu:
        raise InvalidArgument("A buffer is not memory of this WebGPU device.")
    if block.freed:
        raise Fail("A WebGPU buffer was used after it had been freed.")
    if write and block.sealed:
        raise Fail("A sealed read-only WebGPU buffer cannot be written to.")
    return block


class BlockAllocator(Allocator):
    alignment = 4
    splittable = False  # A dispatch cannot read one part of a buffer and write another.

    def __init__(self, gpu: Gpu, kind: MemoryKind) -> None:
        self._gpu, self._kind = gpu, kind
        limits = gpu.limits["max-buffer-size"], gpu.limits["max-storage-buffer-binding-size"]
        self.max_nbytes: int = min(*limits, 2**31) // 4 * 4  # Kernels count in 32 bits.
        self._usage = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
        if kind is MemoryKind.HOST_ACCESSIBLE:
            self._usage |= _USAGE.MAP_READ | _USAGE.MAP_WRITE
        elif kind is MemoryKind.READ_ONLY and gpu.mappable and gpu.unified:
            # Otherwise wgpu maps a hidden copy, as it must to reach a discrete GPU's memory.
            self._usage |= _USAGE.MAP_WRITE

    def allocate(self, nbytes: int) -> Block:
        if nbytes > self.max_nbytes:
            raise OutOfMemory(f"The device's largest buffer is {self.max_nbytes} bytes.")
        filling = self._kind is MemoryKind.READ_ONLY
        try:
            buffer = self._gpu.device.create_buffer(
                size=nbytes, usage=self._usage, mapped_at_creation=filling
            )
        except wgpu.GPUError as error:
            raise OutOfMemory(f"wgpu could not make a buffer: {error}") from None
        return Block(self._gpu, self._kind, buffer, filling)

    def free(self, handle: Block) -> None:
        handle.freed = True
        handle.buffer.destroy()

    def seal(self, handle: Block) -> bool:
        handle.unmap()
        handle.sealed = True
        return False  # It is `block_of` that refuses writes, not the hardware.
