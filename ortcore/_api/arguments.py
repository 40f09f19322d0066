"""Checks of the plain arguments that values, bindings and allocators take."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

from ortcore.errors import InvalidArgument, InvalidType

Wanted = TypeVar("Wanted")


def instance_of(kind: type[Wanted], given: object, what: str) -> Wanted:
    if not isinstance(given, kind):
        raise InvalidType(
            f"{what} is of type {type(given).__name__}, where {kind.__name__} is expected."
        )
    return given


def integer(given: Any, what: str, least: int = 0) -> int:
    """Return an integer from `least` up that fits in 64 bits."""
    try:
        number = operator.index(given)
    except TypeError:
        raise InvalidType(f"{what} is {given!r:.60}, where an integer is expected.") from None
    if not least <= number < 1 << 64:
        raise InvalidArgument(f"{what} is {number}, but must be from {least} to 2**64 - 1.")
    return number


def dimensions(given: Any) -> tuple[int, ...]:
    """Return a shape as a tuple. `byte_count` then refuses one that is negative or overflows."""
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise InvalidType(f"The shape {given!r:.80} is not a sequence of integers.") from None
