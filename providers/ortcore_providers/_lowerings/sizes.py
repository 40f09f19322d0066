"""Sizes that only a run knows, with arithmetic that adds the nodes to compute them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from ortcore_providers._graph.builder import NodeBuilder
from ortcore_providers._graph.graph import Value


class RunTimeSize:
    """An integer that the graph computes, as an int64 vector of one element.

    It mixes with Python's integers, so one formula serves fixed and symbolic shapes. `//` and `%`
    are for operands that are not negative. It has no order, and equals only itself.
    """

    def __init__(self, build: NodeBuilder, vector: Value) -> None:
        self.vector = vector
        self._build = build

    def _apply(self, operator: str, a: Size, b: Size) -> RunTimeSize:
        operands = [x.vector if isinstance(x, RunTimeSize) else [int(x)] for x in (a, b)]
        return RunTimeSize(self._build, self._build.add(operator, *operands))

    def __add__(self, other: Size) -> RunTimeSize:
        return self if other == 0 else self._apply("Add", self, other)

    def __sub__(self, other: Size) -> RunTimeSize:
        return self if other == 0 else self._apply("Sub", self, other)

    def __rsub__(self, other: Size) -> RunTimeSize:
        return self._apply("Sub", other, self)

    def __neg__(self) -> RunTimeSize:
        return 0 - self

    def __mul__(self, other: Size) -> RunTimeSize:
        return self if other == 1 else self._apply("Mul", self, other)

    def __floordiv__(self, other: Size) -> RunTimeSize:
        return self if other == 1 else self._apply("Div", self, other)

    def __rfloordiv__(self, other: Size) -> RunTimeSize:
        return self._apply("Div", other, self)

    def __mod__(self, other: Size) -> RunTimeSize:
        return self._apply("Mod", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | RunTimeSize


def larger(a: Size, b: Size) -> Size:
    """Return `max(a, b)`."""
    if isinstance(a, RunTimeSize):
        return a._apply("Max", a, b)
    return b._apply("Max", a, b) if isinstance(b, RunTimeSize) else max(a, b)


def smaller(a: Size, b: Size) -> Size:
    """Return `min(a, b)`."""
    if isinstance(a, RunTimeSize):
        return a._apply("Min", a, b)
    return b._apply("Min", a, b) if isinstance(b, RunTimeSize) else min(a, b)


def product(sizes: Iterable[Size]) -> Size:
    """Return `math.prod(sizes)`."""
    result: Size = 1
    for size in sizes:
        result = result * size
    return result
