"""Operators that make a tensor from a description of it: fills, ranges and random numbers."""

from __future__ import annotations

import math

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import Progression
from ortcore_providers._operators.rule import Evaluation, Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import Disputed, Shape, Symbol, may_reach

FAMILY = Family()


def _fill_type(node: Node) -> list[ElementType]:
    value = node.attributes.get("value")
    return [ElementType.FLOAT if value is None else value.element_type]


@FAMILY.rule("ConstantOfShape", types=_fill_type, resolved=[0])
def constant_of_shape(node: Node, shape: Array) -> Resolved:
    value = node.attributes.get("value")
    require(value is None or value.size == 1, "value must have one element")
    fill = np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    return [check.sizes(shape, "the shape")], fill


@FAMILY.rule("Range", resolved=[0, 1, 2])
def range_(node: Node, start: Array, limit: Array, delta: Array) -> Resolved:
    first, last, step = map(check.scalar, (start, limit, delta), ("start", "limit", "delta"))
    require_at_run(step != 0, "delta is 0")
    if any(isinstance(bound, Symbol) for bound in (first, last, step)):
        return [(last if (first, step) == (0, 1) else Symbol(),)], None
    if isinstance(step, int):
        return [(max(-((first - last) // step), 0),)], Progression(first, step)
    length = (last - first) / step
    require_at_run(math.isfinite(length), f"the range from {first} to {last} has no length")
    # Runtimes divide in single or in double precision.
    return [(Disputed(max(math.ceil(length), 0)),)], Progression(first, step)


@FAMILY.rule("EyeLike", types=[("dtype", 0)])
def eye_like(node: Node, x: Shape) -> Resolved:
    return [check.rank(x, 2, "the input")], None


@FAMILY.rule("OneHot", types=[2], host=[1])
def one_hot(node: Node, indices: Shape, depth: Array, values: Shape) -> Resolved:
    axis, count = (
        check.axis(node.attributes["axis"], len(indices) + 1),
        check.scalar(depth, "depth"),
    )
    count = count if isinstance(count, Symbol) else int(count)
    require_at_run(may_reach(count, 0), f"depth is {count}, which is negative")
    check.shape(values, (2,), "values", at_run=True)
    return [(*indices[:axis], count, *indices[axis:])], axis


@FAMILY.rule("Bernoulli RandomNormalLike RandomUniformLike", types=[("dtype", 0)])
def random_like(node: Node, x: Shape) -> Resolved:
    return [x], None


@FAMILY.rule("RandomNormal RandomUniform", types=["dtype"])
def random(node: Node) -> Resolved:
    return [check.sizes(np.array(node.attributes["shape"]), "the shape")], None


@FAMILY.rule("Multinomial", types=["dtype"])
def multinomial(node: Node, x: Shape) -> Resolved:
    count = node.attributes["sample_size"]
    require(count >= 0, f"sample_size is {count}, which is negative")
    return [(check.rank(x, 2, "the input")[0], count)], None


@FAMILY.evaluates("ConstantOfShape", only_moves=True)
def _fill(op: Evaluation, shape: Array) -> Array:
    return np.broadcast_to(op.geometry, op.shapes[0])


@FAMILY.evaluates("Range")
def _range(op: Evaluation, start: Array, *_: Array) -> Array:
    (length,), (first, step) = op.shapes[0], op.geometry
    if length > np.iinfo(np.int64).max // 8:
        raise MemoryError(f"the range has {length} elements")
    steps = np.arange(length, dtype=np.float64 if start.dtype.kind == "f" else np.int64)
    return np.asarray(first + steps * step).astype(start.dtype, copy=False)
