"""The suite. Only workers import it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from ortcore.testing._cases import GROUPS, Batch


def batches() -> Iterator[Batch]:
    """Each group is the module of its name."""
    for group in GROUPS:
        yield from importlib.import_module(f"{__name__}.{group}").batches()
