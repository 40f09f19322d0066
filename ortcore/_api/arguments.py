"""Checks of simple arguments. An error names the argument by the `what` that is passed in."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

from ortcore.errors import InvalidArgument, InvalidType

Wanted = TypeVar("Wanted")


def instance_of(kind: type[Wanted], given: object, what: str) -> Wanted:
    if not isinstance(given, kind):
        raise InvalidType(
            f"{what} is of type {type(given).__name__}, where {kind.__name__} is expected."
        )
    return given


def optional(kind: type[Wanted], given: object, what: str) -> Wanted | None:
    return None if given is None else instance_of(kind, given, what)


def list_of(kind: type[Wanted], given: object, what: str) -> list[Wanted]:
    if isinstance(given, str | bytes | Mapping) or not is_iterable(given):
        raise InvalidType(f"{what} is of type {type(given).__name__}, where a list is expected.")
    return [instance_of(kind, item, f"{what}[{index}]") for index, item in enumerate(given)]


def is_iterable(given: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0


def dict_of(given: object, what: str) -> dict[str, Any]:
    """Return a copy of a mapping whose keys are text. None is an empty one."""
    if not isinstance(given, Mapping | None):
        raise InvalidType(f"{what} is of type {type(given).__name__}, where a dict is expected.")
    return {instance_of(str, key, f"A key of {what}"): item for key, item in (given or {}).items()}


def flag(given: object, what: str) -> bool:
    """Return a bool. Text is refused, since "0" and "false" would count as true."""
    # A comparison of arrays or tensors gives one of rank 0.
    plain = given.item() if getattr(given, "ndim", 1) == 0 and hasattr(given, "item") else given
    if not isinstance(plain, int | None):
        raise InvalidType(f"{what} is {given!r:.60}, where True or False is expected.")
    return bool(plain)


def path_text(given: object, what: str) -> str:
    if not isinstance(given, str | bytes | os.PathLike):
        raise InvalidType(f"{what} is {given!r:.60}, where a path is expected.")
    return os.fsdecode(given)


def library_path(given: object, what: str) -> str:
    """Return an absolute path, so that a pickle or a later session finds the same file."""
    return os.path.join(os.getcwd(), path_text(given, what))


def any_integer(given: Any, what: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise InvalidType(f"{what} is {given!r:.60}, where an integer is expected.") from None


def integer(given: Any, what: str, least: int = 0) -> int:
    """Return an integer that is at least `least` and fits in 64 bits."""
    if not least <= (number := any_integer(given, what)) < 1 << 64:
        raise InvalidArgument(f"{what} is {number}, but must be from {least} to 2**64 - 1.")
    return number


def dimensions(given: Any, what: str = "shape") -> tuple[int, ...]:
    """Return a shape as a tuple. `byte_count` then refuses one that is negative or overflows."""
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise InvalidType(f"The {what} {given!r:.80} is not a sequence of integers.") from None


def as_count(given: Any, subject: str) -> int:
    if not 0 <= any_integer(given, subject) < 1 << 62:
        raise InvalidArgument(f"{subject} is {given!r}, but must be an integer of 0 or more.")
    return int(given)
