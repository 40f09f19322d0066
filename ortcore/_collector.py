"""Keeping Python's cycle collector out of a load's way."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# A load makes tens of thousands of objects and next to no cycles. At the usual threshold, they set
# off dozens of collections, and some of those walk every object in the process.
_THRESHOLD = 200_003  # Odd enough that nobody else sets it.

_usual = gc.get_threshold()[0]


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect seldom, though not never: other threads may be making garbage meanwhile."""
    global _usual
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _THRESHOLD:  # The caller's own choice, or another load's doing.
        yield
        return
    _usual = threshold
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        _restore()


def _restore() -> None:
    if gc.get_threshold()[0] == _THRESHOLD:
        gc.set_threshold(_usual)


os.register_at_fork(after_in_child=_restore)
