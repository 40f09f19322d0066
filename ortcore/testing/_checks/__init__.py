"""The suite. Only workers import it."""

from __future__ import annotations

from collections.abc import Iterator

from ortcore.testing._cases import Batch
from ortcore.testing._checks import node_tests


def batches() -> Iterator[Batch]:
    for module in (node_tests,):
        yield from module.batches()
