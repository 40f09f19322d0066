"""Operators that need no kernel: they give the same bytes another shape, or read a shape."""

from __future__ import annotations

import math

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Evaluation, Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Shape,
    ShapeError,
    Size,
    Symbol,
    may_equal,
    may_reach,
    size_at,
    static,
    symbols,
)

FAMILY = Family()
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


@FAMILY.rule("Identity", types=lambda node: [node.reads[0].element_type or node.reads[0].type])
def identity(node: Node, x: Shape) -> Resolved:
    return [x], None


@FAMILY.rule("Reshape", resolved=[1])
def reshape(node: Node, x: Shape, shape: Array) -> Resolved:
    wanted = check.integers(shape, "the shape")
    if wanted.count(-1) > 1 or not all(may_reach(size, -1) for size in wanted):
        raise ShapeError(f"the shape {wanted} may have one -1 and no other negative size")
    result = list(wanted)
    for axis, size in enumerate(() if node.attributes["allowzero"] else wanted):
        can_copy = x is UNKNOWN or axis < len(x)
        if size == 0:
            require(can_copy, f"the shape copies axis {axis}, which is not there")
            result[axis] = size_at(x, axis)
        elif isinstance(size, Symbol) and can_copy and size != size_at(x, axis):
            result[axis] = Symbol(size.name)  # If it turns out to be 0, it means another size.
    count = Symbol() if x is UNKNOWN else math.prod(x)
    if -1 in result:
        others = [size for size in result if size != -1]
        require_at_run(0 not in others, "the -1 in the shape could be any size")
        result[result.index(-1)] = Symbol() if x is UNKNOWN else _quotient(x, others)
    if not may_equal(math.prod(result), count):
        raise ShapeError(f"{count} elements cannot take the shape {wanted}")
    return [tuple(result)], None


def _quotient(dividend: Shape, divisor: list[Size]) -> Size:
    """Divide one product of sizes by another, cancelling the symbols that both have."""
    left = [size for size in dividend if isinstance(size, Symbol)]
    for size in divisor:
        if isinstance(size, Symbol):
            if size not in left:
                return Symbol()
            left.remove(size)
    top, bottom = (math.prod(s for s in part if isinstance(s, int)) for part in (dividend, divisor))
    if not left:
        return top // bottom
    return left[0] if len(left) == 1 and top == bottom else Symbol()


@FAMILY.rule("Flatten")
def flatten(node: Node, x: Shape) -> Resolved:
    if x is UNKNOWN:
        return [symbols(2)], None
    axis = node.attributes["axis"]
    if axis != len(x):
        axis = check.axis(axis, len(x))
    return [(math.prod(x[:axis]), math.prod(x[axis:]))], None


@FAMILY.rule("Squeeze", resolved=[1])
def squeeze(node: Node, x: Shape, axes: Array | None = None) -> Resolved:
    if axes is None:
        return [UNKNOWN if static(x) is None else tuple(size for size in x if size != 1)], None
    chosen = {check.axis(axis, len(x)) for axis in check.integers(axes, "axes")}
    fits = all(may_equal(x[axis], 1) for axis in chosen)
    require(fits, f"axes {sorted(chosen)} must each have size 1")
    return [tuple(size for axis, size in enumerate(x) if axis not in chosen)], None


@FAMILY.rule("Unsqueeze", resolved=[1])
def unsqueeze(node: Node, x: Shape, axes: Array) -> Resolved:
    result, given = list(x), check.integers(axes, "axes")
    if static(given) is None:
        return [symbols(len(x) + len(given))], None
    for axis in sorted(check.axes(given, len(x) + len(given))):
        result.insert(axis, 1)
    return [tuple(result)], None


FAMILY.evaluates(" ".join(VIEWS), only_moves=True)(lambda op, x, *_: x.reshape(op.shapes[0]))


@FAMILY.rule("Shape", types=[ElementType.INT64])
def shape_of(node: Node, x: Shape) -> Resolved:
    """The geometry is the output's elements, as it is for Size."""
    if x is UNKNOWN:
        return [symbols(1)], None
    part = x[node.attributes.get("start") : node.attributes.get("end")]
    return [(len(part),)], part


@FAMILY.rule("Size", types=[ElementType.INT64])
def size_of(node: Node, x: Shape) -> Resolved:
    return [()], (Symbol() if x is UNKNOWN else math.prod(x),)


@FAMILY.evaluates("Shape Size", only_moves=True)
def _query(op: Evaluation, x: Array) -> Array:
    return np.array(op.geometry, np.int64).reshape(op.shapes[0])
