"""What the suite is made of, and how cases are named and chosen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortcore.testing._rig import Rig

GROUPS = (
    "contract",
    "allocators",
    "copies",
    "streams",
    "placement",
    "runs",
    "faults",
    "models",
    "generated",
    "node",
)


class Failure(AssertionError):
    """The provider is wrong. The message is all that its author needs."""


class Skipped(Exception):
    """The provider lacks what the case is about."""


class Unclaimed(Skipped):
    """The provider declined the case's model."""


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    """A path that starts with its batch's name."""
    run: Callable[[Rig], None]
    pooled: bool = False
    """Pool memory as in production. Guards then surround whole blocks, and not each buffer."""
    operator: str = ""


@dataclass(frozen=True, slots=True)
class Batch:
    """Cases that are made together, which may be slow, and that one worker runs."""

    name: str
    cases: Callable[[], Iterable[Case]]


def single(name: str, run: Callable[[Rig], None], pooled: bool = False) -> Batch:
    return Batch(name, lambda: [Case(name, run, pooled)])


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


@contextlib.contextmanager
def blaming(circumstance: str) -> Iterator[None]:
    """Put `circumstance` in front of whatever goes wrong inside the block."""
    try:
        yield
    except Failure as failure:
        raise Failure(f"{circumstance}: {failure}") from None
    except Exception as error:
        error.add_note(circumstance)
        raise


def matches(name: str, pattern: str) -> bool:
    """A pattern that starts with a group is a path, with wildcards. Any other is plain text."""
    if not _is_path(pattern):
        return fnmatchcase(name.lower(), f"*{pattern.lower()}*")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(matches(name, pattern) for pattern in patterns)


def may_hold(batch: str, patterns: Sequence[str]) -> bool:
    """Whether a batch has to be made to find the chosen cases."""
    for pattern in patterns:
        start = pattern.replace("?", "*").replace("[", "*").partition("*")[0]
        if not _is_path(pattern) or batch.startswith(start) or start.startswith(f"{batch}/"):
            return True
    return not patterns


def _is_path(pattern: str) -> bool:
    return pattern.partition("/")[0] in GROUPS
