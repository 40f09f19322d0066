"""Operators that gather, scatter or select elements by index or by value."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Disputed,
    Shape,
    Symbol,
    may_equal,
    may_reach,
    replaced,
    size_at,
    symbols,
)

FAMILY = Family()
_INT64 = ElementType.INT64


@FAMILY.rule("GatherElements", fixed_inputs=[1])
def gather_elements(node: Node, x: Shape, indices: Shape) -> Resolved:
    if x is UNKNOWN or indices is UNKNOWN:
        return [indices], None
    require_at_run(len(indices) == len(x), "data and indices must have the same rank")
    axis = check.axis(node.attributes["axis"], len(x))
    fits = all(map(may_reach, replaced(x, axis), replaced(indices, axis)))
    require_at_run(fits, f"indices may be larger than data only along axis {axis}")
    is_possible = x[axis] != 0 or may_equal(math.prod(indices), 0)
    require_at_run(is_possible, f"axis {axis} has no elements to take")
    return [indices], axis


@FAMILY.rule("ScatterElements", fixed_inputs=[1])
def scatter_elements(node: Node, x: Shape, indices: Shape, updates: Shape) -> Resolved:
    if indices is not UNKNOWN:
        check.shape(updates, indices, "updates", at_run=True)
    return [x], gather_elements(node, x, indices)[1]


@FAMILY.rule("GatherND")
def gather_nd(node: Node, x: Shape, indices: Shape) -> Resolved:
    batch = node.attributes.get("batch_dims", 0)
    require(0 <= batch < min(len(x), len(indices)), f"both inputs need more than {batch} axes")
    end = batch + indices[-1]
    require(end <= len(x), f"each index has {indices[-1]} numbers, which is too many")
    check.broadcasts_to(x[:batch], indices[:batch], "the batch of data", at_run=True)
    return [indices[:-1] + x[end:]], None


@FAMILY.rule("ScatterND")
def scatter_nd(node: Node, x: Shape, indices: Shape, updates: Shape) -> Resolved:
    if isinstance(size_at(indices, -1), int) or indices == ():
        check.shape(updates, gather_nd(node, x, indices)[0][0], "updates", at_run=True)
    return [x], None


@FAMILY.rule("TensorScatter", fixed_inputs=[2])
def update_cache(node: Node, cache: Shape, update: Shape, starts: Shape | None = None) -> Resolved:
    axis = check.axis(node.attributes["axis"], len(cache))
    require(axis > 0, "the axis must not be that of the batch")
    check.shape(update, replaced(cache, axis, Symbol()), "the update")
    check.shape(starts, cache[:1], "write_indices")
    return [cache], axis


@FAMILY.kernel_rule("TensorScatter")
def update_that_fits(node: Node, cache: Shape, update: Shape, *starts: Shape | None) -> Resolved:
    shapes, axis = update_cache(node, cache, update, *starts)
    require(update[axis] <= cache[axis], "the update must be no longer than the cache")
    return shapes, axis


@FAMILY.rule("ReverseSequence", partial=True)
def reverse(node: Node, x: Shape, lengths: Shape) -> Resolved:
    require(len(x) >= 2, "the input must have at least two axes")
    check.rank(lengths, 1, "sequence_lens")
    return [x], None


@FAMILY.rule("NonZero", types=[_INT64], partial=True)
def non_zero(node: Node, x: Shape) -> Resolved:
    # For a scalar, ONNX gives no rows and onnxruntime gives one.
    return [(Symbol() if x is UNKNOWN else len(x) or Disputed(0), Symbol())], None


@FAMILY.rule("Compress", partial=True)
def compress(node: Node, x: Shape, *_: Shape) -> Resolved:
    if "axis" not in node.attributes:
        return [symbols(1)], None
    return [replaced(x, check.axis(node.attributes["axis"], len(x)), Symbol())], None


@FAMILY.rule("Unique", types=[0, _INT64], partial=True)
def unique(node: Node, x: Shape) -> Resolved:
    values = UNKNOWN if x is UNKNOWN and "axis" in node.attributes else compress(node, x)[0][0]
    return [values, symbols(1), symbols(1), symbols(1)], None
