"""Operators that give the same bytes another shape, and so need no kernel."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.rules.base import (
    Resolved,
    Shape,
    axes_of,
    axis_of,
    integers,
    require,
    rule,
)

VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


@rule("Identity")
def identity(node: Node, x: Shape) -> Resolved:
    return [x], None


@rule("Reshape", resolved=[1])
def reshape(node: Node, x: Shape, shape: Array) -> Resolved:
    wanted = result = integers(shape, "the shape")
    require(
        min(wanted, default=0) >= -1 and wanted.count(-1) <= 1,
        f"the shape {wanted} may have one -1 and no other negative size",
    )
    if not node.attributes["allowzero"]:
        require(0 not in wanted[len(x) :], f"the shape {wanted} copies an axis that is not there")
        result = [size or x[axis] for axis, size in enumerate(wanted)]
    count = math.prod(x)
    if -1 in result:
        known = -math.prod(result)
        require(known, f"the -1 in the shape {wanted} could be any size")
        result = [count // known if size == -1 else size for size in result]
    require(math.prod(result) == count, f"{count} elements cannot take the shape {wanted}")
    return [tuple(result)], None


@rule("Flatten")
def flatten(node: Node, x: Shape) -> Resolved:
    axis = node.attributes["axis"]
    if axis != len(x):
        axis = axis_of(axis, len(x))
    return [(math.prod(x[:axis]), math.prod(x[axis:]))], None


@rule("Squeeze", resolved=[1])
def squeeze(node: Node, x: Shape, axes: Array | None = None) -> Resolved:
    if axes is None:
        return [tuple(size for size in x if size != 1)], None
    chosen = {axis_of(axis, len(x)) for axis in integers(axes, "axes")}
    require(all(x[axis] == 1 for axis in chosen), f"axes {sorted(chosen)} must each have size 1")
    return [tuple(size for axis, size in enumerate(x) if axis not in chosen)], None


@rule("Unsqueeze", resolved=[1])
def unsqueeze(node: Node, x: Shape, axes: Array) -> Resolved:
    result = list(x)
    for axis in sorted(axes_of(integers(axes, "axes"), len(x) + axes.size)):
        result.insert(axis, 1)
    return [tuple(result)], None
