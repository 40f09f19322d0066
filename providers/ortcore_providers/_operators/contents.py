"""Follows sizes through shape arithmetic, so that what a Reshape is given can be known.

Each function takes a node, the length of its output, and the contents of its inputs. It returns
the contents of the output.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.symbolic import Size, Symbol

Contents: TypeAlias = tuple[Any, ...]
"""The elements of a scalar or a short vector of integers.

Each is a number, a symbol for a size, or None for an integer that may even be negative.
"""
_Element: TypeAlias = Size | None
_Follower: TypeAlias = Callable[..., Contents]


def _cast(node: Node, length: int, x: Contents) -> Contents:
    if node.attributes["to"] == ElementType.BOOL:
        return tuple(element != 0 if isinstance(element, int) else None for element in x)
    return x


def _same(node: Node, length: int, x: Contents, *_: Contents) -> Contents:
    return x


def _slice(
    node: Node, length: int, x: Contents, starts: Contents, ends: Contents, *rest: Any
) -> Contents:
    step = rest[1][0] if len(rest) > 1 else 1
    # The length is known, and so the bounds are numbers.
    return x[max(starts[0], -len(x)) : ends[0] : step]


def _concat(node: Node, length: int, *parts: Contents) -> Contents:
    return tuple([element for x in parts for element in x])


def _elementwise(combine: Callable[..., _Element]) -> _Follower:
    return lambda node, length, *operands: tuple(
        map(combine, *(x * length if len(x) == 1 else x for x in operands))
    )


def _arithmetic(compute: Callable[[Any, Any], _Element], identity: int) -> _Follower:
    def combine(a: _Element, b: _Element) -> _Element:
        if b == identity:
            return a
        if isinstance(a, int) and isinstance(b, int):
            return compute(a, b)
        # A difference of sizes may be negative, and so is not a size.
        return Symbol() if compute is not operator.sub and _is_size(a) and _is_size(b) else None

    return _elementwise(combine)


def _is_size(element: _Element) -> bool:
    return isinstance(element, Symbol) or (element is not None and element >= 0)


def _equal(a: _Element, b: _Element) -> bool | None:
    if a is None or b is None:
        return None
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return None if _is_size(a) and _is_size(b) else False


FOLLOWERS: dict[str, _Follower] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _same),
    "Add": _arithmetic(operator.add, 0),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": lambda node, length, _: (node.attributes["value"].numpy().item(),) * length,
    "Div": _arithmetic(lambda a, b: a // b if a >= 0 and b > 0 else None, 1),
    "Equal": _elementwise(_equal),
    "Gather": lambda node, length, x, indices: tuple(x[index] for index in indices),
    "Mul": _arithmetic(operator.mul, 1),
    "Slice": _slice,
    "Sub": _arithmetic(operator.sub, 0),
    "Where": _elementwise(lambda test, a, b: (a if test else b) if isinstance(test, int) else None),
}
