"""The base of the enumerations that mirror onnxruntime's, and the check of a member."""

from __future__ import annotations

import enum
from typing import TypeVar

from ortcore.errors import InvalidArgument

Member = TypeVar("Member", bound=enum.IntEnum)


class Enumeration(enum.IntEnum):
    """Prints as `Class.MEMBER`, as onnxruntime's enumerations do, and not as a number."""

    __str__ = enum.Enum.__str__

    def __format__(self, format_spec: str) -> str:
        return format(int(self), format_spec) if format_spec else str(self)


def member_of(enumeration: type[Member], given: object, what: str) -> Member:
    """Return a member, given it or its number. A member of another enumeration is refused."""
    if isinstance(given, enumeration):
        return given
    if type(given) is int and given in list(enumeration):
        return enumeration(given)
    members = ", ".join(f"{member.name} ({member.value})" for member in enumeration)
    raise InvalidArgument(
        f"{what} is {given!r}, not a member of {enumeration.__name__}: {members}."
    )
