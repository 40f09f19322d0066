"""Raw memory, as a plugin supplies it. The core adds pooling and statistics."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ortcore_providers import _native


class MemoryKind(enum.Enum):
    DEFAULT = "default"
    """Activations, workspace, and IO bound to the device."""
    HOST_ACCESSIBLE = "host_accessible"
    """IO that NumPy and the device both see, and the staging of copies."""
    READ_ONLY = "read_only"
    """Initializers and their packed forms, and nothing else."""


class Allocator(ABC):
    """Raw blocks of one kind of memory. The core pools them, so calls are rare and may be slow.

    Any thread may call. A handle is whatever the allocator likes, except None.
    """

    alignment: int = 64
    """Of every block's addresses, and of the offsets at which the core splits it."""
    max_nbytes: int | None = None
    """The largest block that the device allows."""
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

    def seal(self, handle: Any) -> bool:
        """Forbid writes to a filled read-only block. Return whether the hardware enforces it."""
        return False

    def empty_cache(self) -> None:
        """Give back to the system whatever `free` has kept. Called after the core shrinks."""


class HostAllocator(Allocator):
    """Whole pages of ordinary host memory, which go back to the system when freed."""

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
    """Grow by what was asked for. Otherwise each new block is twice the last."""
    first_block_nbytes: int = 1 << 20
    max_growth_nbytes: int = 1 << 30
    """Where the doubling stops."""
    max_dead_nbytes: int = 128 << 20
    """The most by which a block that cannot be split may exceed the buffer in it."""
    pooled: bool = True
    """If not, each buffer is a block of its own, freed as soon as it is idle."""
    allocator: Allocator | None = None
    """Stands in for the device's own allocator."""
