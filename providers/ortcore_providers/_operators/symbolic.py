"""Sizes that may not be known before a run, and arithmetic on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

# The most symbols that a broadcast size remembers. It keeps a long chain of broadcasts linear.
_MAX_BROADCAST_SYMBOLS = 8


class ShapeError(ValueError):
    """No provider can run a node on operands of these shapes."""


class Symbol:
    """A size that is not known. Two symbols are equal only if they are equal in every run.

    Arithmetic gives a new symbol, unless it plainly changes nothing. Symbols have no order.
    """

    __slots__ = ("name",)

    def __init__(self, name: str | None = None) -> None:
        # What the model calls the size. It is only shown, since equal names prove nothing.
        self.name = name

    def __add__(self, other: Size) -> Symbol:
        return self if other == 0 else Symbol()

    def __floordiv__(self, other: Size) -> Symbol:
        return self if other == 1 else Symbol()

    def __mul__(self, other: Size) -> Size:
        return 0 if other == 0 else self if other == 1 else Symbol()

    def __rsub__(self, other: Size) -> Symbol:
        return Symbol()

    __radd__ = __sub__ = __add__
    __rmul__ = __mul__
    __rfloordiv__ = __rsub__

    def __repr__(self) -> str:
        return self.name or "?"


class _Broadcast(Symbol):
    """The size that some unknown sizes broadcast to."""

    __slots__ = ("parts",)

    def __init__(self, parts: frozenset[Symbol]) -> None:
        super().__init__()
        self.parts = parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Broadcast) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self.parts)


class Disputed(int):
    """A size on which runtimes disagree. Kernel tables use it, but no analysis relies on it."""


Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]
Shape: TypeAlias = tuple[Any, ...]
"""`Sizes` as rules handle them. A kernel table only ever has numbers in one."""

UNKNOWN: Any = object()
"""Stands for a shape whose rank is unknown, or an array whose length is.

A rule may pass it on, or test for it. Looking into it raises an error, as does ordering a symbol,
and the analysis then concludes nothing about the node's shapes.
"""


def symbols(count: int) -> Shape:
    """Return a shape of which only the rank is known."""
    return tuple([Symbol() for _ in range(count)])


def static(sizes: Sequence[object] | None) -> tuple[int, ...] | None:
    """Return the sizes if all are numbers."""
    for size in sizes or ():
        if not isinstance(size, int):
            return None
    return None if sizes is None else tuple(sizes)  # type: ignore[arg-type]


def may_equal(a: Size, b: Size) -> bool:
    """Whether two sizes can be equal. In contrast, `a == b` says that they must be."""
    return a == b or isinstance(a, Symbol) or isinstance(b, Symbol)


def may_reach(size: Size, least: Size) -> bool:
    """Whether `size >= least` can hold."""
    return isinstance(size, Symbol) or isinstance(least, Symbol) or size >= least


def may_divide(divisor: Size, size: Size) -> bool:
    """Whether `size` can be a multiple of a positive `divisor`."""
    if isinstance(divisor, Symbol):
        return True
    return divisor > 0 and (isinstance(size, Symbol) or size % divisor == 0)


def size_at(shape: Shape | None, axis: int) -> Any:
    """Return one of a shape's sizes, or a new symbol if it is not known to have that axis."""
    if shape is None or shape is UNKNOWN or not -len(shape) <= axis < len(shape):
        return Symbol()
    return shape[axis]


def replaced(shape: Shape, axis: int, *middle: Size) -> Shape:
    """Return a shape with any number of sizes in place of one axis, which is not negative."""
    return (*shape[:axis], *middle, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to, or raise `ShapeError`."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            known = result[axis]
            if known == 1:
                result[axis] = size
            elif size not in (1, known):
                result[axis] = _broadcast_size(known, size)
    return tuple(result)


def _broadcast_size(a: Size, b: Size) -> Size:
    """Broadcast two different sizes, neither of which is the number 1."""
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        parts = frozenset(p for s in (a, b) for p in (s.parts if type(s) is _Broadcast else [s]))
        return _Broadcast(parts) if len(parts) <= _MAX_BROADCAST_SYMBOLS else Symbol()
    if not may_equal(a, b):
        raise ShapeError(f"sizes {a} and {b} do not broadcast")
    return a if isinstance(a, int) else b
