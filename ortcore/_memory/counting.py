"""Counting the copies that the core makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ortcore._forking import Lock


@dataclass(eq=False, slots=True)
class TransferCount:
    copies: int = 0
    bytes: int = 0


_counts: list[TransferCount] = []
_lock = Lock()


@contextlib.contextmanager
def count_transfers() -> Iterator[TransferCount]:
    """Count every copy of tensor data that the core makes, on any thread, inside the block.

    A copy that is staged through other memory counts once.
    """
    count = TransferCount()
    with _lock:
        _counts.append(count)
    try:
        yield count
    finally:
        with _lock:
            _counts.remove(count)


def note_copy(nbytes: int) -> None:
    if _counts:
        with _lock:
            for count in _counts:
                count.copies += 1
                count.bytes += nbytes
