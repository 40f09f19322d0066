"""The allocators that supply a plugin's raw memory. The core adds pooling and statistics."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ortcore_providers import _native


class MemoryKind(enum.Enum):
    """The kinds of memory for which a device may have an allocator."""

    DEFAULT = "default"
    """Activations, workspace, and IO bound to the device."""
    HOST_ACCESSIBLE = "host_accessible"
    """IO that NumPy and the device both see, and the staging of copies."""
    READ_ONLY = "read_only"
    """Initializers and their packed forms, and nothing else."""


class Allocator(ABC):
    """Allocates raw blocks of one kind of memory.

    The core pools the blocks, so calls are rare and may be slow. They may come from any thread. A
    block's handle may be any object but None.
    """

    alignment: int = 64
    """The alignment in bytes of every block, and of the offsets at which the core splits one."""
    max_nbytes: int | None = None
    """The size of the largest block that the device allows, if there is a limit."""
    splittable: bool = True
    """Whether one block may hold several buffers, at different offsets."""
    dlpack_device_type: int | None = None
    """DLPack's number for this memory. By default CPU if the host can address it."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return the handle of `nbytes` uninitialised bytes, or raise `OutOfMemory`.

        `nbytes` is a positive multiple of `alignment`.
        """

    @abstractmethod
    def free(self, handle: Any) -> None:
        """Release a block. The core has already waited for all work that used it."""

    def address(self, handle: Any) -> int | None:
        """Return the block's address on the device, if it has one."""
        return self.host_address(handle)

    def host_address(self, handle: Any) -> int | None:
        """Return where the host can read and write the block until it is freed, if it can."""
        return None

    def handle_for(self, address: int, nbytes: int) -> Any:
        """Return a handle for memory that a caller has bound by pointer, and that is not ours.

        It becomes `Buffer.handle`, and is never given to `free`. The default, None, suits a device
        that uses only `Buffer.address`. Raise `InvalidArgument` to refuse the pointer.
        """
        return None

    def seal(self, handle: Any) -> bool:
        """Forbid writes to a filled read-only block. Return whether the hardware enforces it."""
        return False

    def empty_cache(self) -> None:
        """Return to the system any memory that `free` has kept. Called after a pool shrinks."""


class HostAllocator(Allocator):
    """Allocates whole pages of ordinary host memory, which go back to the system when freed."""

    def allocate(self, nbytes: int) -> _native.Pages:
        return _native.Pages(nbytes)

    def free(self, handle: _native.Pages) -> None:
        handle.release()

    def host_address(self, handle: _native.Pages) -> int:
        return handle.address

    def seal(self, handle: _native.Pages) -> bool:
        handle.protect(read=True, write=False)
        return True


@dataclass(frozen=True, slots=True)
class ArenaConfig:
    """How the core pools a memory's blocks."""

    limit: int | None = None
    """The most bytes to hold from the allocator at once."""
    exact: bool = False
    """Whether to grow by exactly what was requested. Otherwise each new block is twice the last."""
    first_block_nbytes: int = 1 << 20
    """The size of the first block."""
    max_growth_nbytes: int = 1 << 30
    """The block size at which the doubling stops."""
    max_dead_nbytes: int = 128 << 20
    """The most by which a block that cannot be split may exceed the buffer in it."""
    pooled: bool = True
    """Whether to pool. If not, each buffer is a block of its own, freed once it is idle."""
    allocator: Allocator | None = None
    """An allocator to use instead of the device's own."""
