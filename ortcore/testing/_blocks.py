"""Raw blocks of device memory. They are read and written whole, which every device supports."""

from __future__ import annotations

import numpy as np

from ortcore._memory.device import Memory
from ortcore_providers import Allocator, Array, Buffer, Tensor


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def host_buffer(array: Array) -> Buffer:
    """Return a writable buffer over a contiguous array."""
    address = array.ctypes.data
    return Buffer.borrow(array.nbytes, address=address, host_address=address, owner=array)


def random_bytes(nbytes: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(1, 255, nbytes, np.uint8)


class RawBlock:
    """One block straight from an allocator."""

    def __init__(self, memory: Memory, nbytes: int, allocator: Allocator | None = None) -> None:
        self.memory = memory
        self.allocator = allocator or memory.allocator
        self.nbytes = round_up(nbytes, self.allocator.alignment)
        self.handle = self.allocator.allocate(self.nbytes)
        try:
            self.address = self.allocator.address(self.handle) or 0
            self.host_address = self.allocator.host_address(self.handle) or 0
            self.buffer = Buffer.borrow(
                self.nbytes,
                address=self.address,
                host_address=self.host_address,
                handle=self.handle,
                memory=memory,
            )
        except BaseException:
            self.free()
            raise

    def write(self, content: Array) -> None:
        if self.host_address:
            self.buffer.numpy()[:] = content
        else:
            # Call the class's method, to bypass any fault that a case injected on the object.
            device = self.memory.device.device
            with self.memory.device.lock:
                type(device).upload(device, Tensor.from_numpy(content).buffer, self.buffer, None)

    def read(self) -> Array:
        if self.host_address:
            return self.buffer.numpy()
        content = np.zeros(self.nbytes, np.uint8)
        device = self.memory.device.device
        with self.memory.device.lock:
            type(device).download(device, self.buffer, host_buffer(content), None)
        return content

    def free(self) -> None:
        self.allocator.free(self.handle)

    def misalignment(self) -> str | None:
        """Describe how the block breaks its allocator's alignment, or return None."""
        alignment = self.allocator.alignment
        for method, address in (("address", self.address), ("host_address", self.host_address)):
            if address % alignment:
                return (
                    f"Misaligned block: {type(self.allocator).__name__}.{method}() gave "
                    f"{address:#x} for {self.memory}, which is not a multiple of the alignment "
                    f"that it declares, {alignment}."
                )
        return None

    def overlap(self, other: RawBlock) -> str | None:
        """Describe how the block overlaps `other`, or return None."""
        pairs = [(self.host_address, other.host_address)]
        if self.memory.device is other.memory.device:
            pairs.append((self.address, other.address))
        for mine, theirs in pairs:
            if mine and theirs and mine < theirs + other.nbytes and theirs < mine + self.nbytes:
                return (
                    f"Overlapping blocks: {type(self.allocator).__name__}.allocate() gave "
                    f"{self.nbytes} bytes at {mine:#x} while {other.nbytes} bytes at {theirs:#x} "
                    "were still in use."
                )
        return None
