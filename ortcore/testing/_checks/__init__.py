"""The cases of the conformance suite, one module for each group. Only workers import them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from ortcore.testing._cases import Batch
from ortcore.testing._selection import GROUPS


def batches() -> Iterator[Batch]:
    """Yield the batches of every group, from the module that has its name."""
    for group in GROUPS:
        yield from importlib.import_module(f"{__name__}.{group}").batches()
