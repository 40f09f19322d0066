"""Cases, and the batches in which workers run them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ortcore.testing._harness import Harness


@dataclass(frozen=True, slots=True)
class Case:
    """One test of the conformance suite."""

    name: str
    """A path that starts with its batch's name."""
    run: Callable[[Harness], None]
    pooled: bool = False
    """Pool memory as in production. Guards then surround whole blocks, and not each buffer."""
    operator: str = ""


@dataclass(frozen=True, slots=True)
class Batch:
    """Cases that one worker runs. They are generated on demand, since that may be slow."""

    name: str
    cases: Callable[[], Iterable[Case]]


def single(name: str, run: Callable[[Harness], None], pooled: bool = False) -> Batch:
    """Return a batch of one case."""
    return Batch(name, lambda: [Case(name, run, pooled)])
