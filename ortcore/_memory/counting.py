"""Statistics that users can read: what allocators hold, and the copies that the core makes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ortcore_providers import uninterruptible
from ortcore_providers._for_core import Lock


@dataclass(frozen=True, slots=True)
class AllocatorStats:
    """The memory use of one allocator, summed over all sessions and values."""

    bytes_in_use: int = 0
    """The bytes in live buffers."""
    bytes_reserved: int = 0
    """The bytes held from the device, whether in use or pooled."""
    peak_bytes: int = 0
    """The most bytes that have been in use at once."""
    allocations: int = 0
    """The number of buffers handed out so far."""
    raw_allocations: int = 0
    """The number of blocks taken from the device so far."""


@dataclass(eq=False, slots=True)
class TransferCount:
    """The running totals of a `count_transfers` block."""

    copies: int = 0
    """The number of copies so far."""
    bytes: int = 0
    """The bytes that they moved."""


_counts: dict[object, TransferCount] = {}
_lock = Lock()


def count_transfers() -> contextlib.AbstractContextManager[TransferCount]:
    """Count every copy of tensor data that the core makes, on any thread, inside the block.

    A copy that is staged through other memory counts once.
    """
    return _Counting()


class _Counting(contextlib.AbstractContextManager[TransferCount]):
    def __enter__(self) -> TransferCount:
        count = _counts[self] = TransferCount()
        return count

    @uninterruptible
    def __exit__(self, *exception: object) -> None:
        with _lock:
            _counts.pop(self, None)


def note_copy(nbytes: int) -> None:
    if _counts:
        with _lock:
            for count in _counts.copy().values():
                count.copies += 1
                count.bytes += nbytes
