"""Operators that rearrange, join, cut, repeat or pad their input's elements."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import AxisPadding, SplitPoints
from ortcore_providers._operators.rule import Evaluation, Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Disputed,
    Shape,
    Symbol,
    broadcast,
    may_divide,
    may_equal,
    may_reach,
    replaced,
    static,
    symbols,
)

FAMILY = Family()


@FAMILY.rule("Transpose")
def transpose(node: Node, x: Shape) -> Resolved:
    perm = tuple(node.attributes["perm"] if "perm" in node.attributes else range(len(x))[::-1])
    x = symbols(len(perm)) if x is UNKNOWN else x
    require(sorted(perm) == [*range(len(x))], f"perm {list(perm)} is not an order of {len(x)} axes")
    return [tuple([x[axis] for axis in perm])], perm


@FAMILY.rule("Concat")
def concat(node: Node, *parts: Shape) -> Resolved:
    """A part with no length along the axis is a placeholder, whose other sizes do not count."""
    axis = check.axis(node.attributes["axis"], len(parts[0]))
    message = f"the shapes may differ only along axis {axis}"
    require(all(len(x) == len(parts[0]) for x in parts), message)
    sure = [x for x in parts if isinstance(x[axis], int) and x[axis]]
    possible = [parts[0], *(x for x in parts if x[axis] != 0)]
    result = []
    for index in range(len(parts[0])):
        if index == axis:
            result.append(sum(x[axis] for x in parts))
            continue
        # A size is known if a part that surely counts gives it, or all that may count agree on it.
        found = [x[index] for x in sure]
        if len({x[index] for x in possible}) == 1:
            found.append(parts[0][index])
        numbers = {size for size in found if isinstance(size, int)}
        require(len(numbers) <= 1, message)
        result.append(numbers.pop() if numbers else found[0] if found else Symbol())
    return [tuple(result)], axis


@FAMILY.rule("Split", resolved=[1])
def split(node: Node, x: Shape, lengths: Array | None = None) -> Resolved:
    axis, count = check.axis(node.attributes["axis"], len(x)), len(node.outputs)
    if lengths is None:
        ways = node.attributes.get("num_outputs", count)
        require(ways >= count, f"num_outputs is {ways}, but there are {count} outputs")
        part = (x[axis] + (ways - 1)) // ways
        last = x[axis] - part * (ways - 1)
        require_at_run(may_reach(last, 0), f"a size of {x[axis]} cannot be split in {ways}")
        parts = tuple(last if index == ways - 1 else part for index in range(count))
    else:
        parts = check.sizes(lengths, "split", count)
        require(
            len(parts) >= count and may_equal(sum(parts), x[axis]),
            f"a size of {x[axis]} cannot be split as {list(parts)}, for {count} outputs",
        )
    starts = tuple(itertools.accumulate(parts[: count - 1], initial=0))
    return [replaced(x, axis, part) for part in parts], SplitPoints(axis, starts)


@FAMILY.rule("Slice", resolved=[1, 2, 3, 4])
def slice_(
    node: Node,
    x: Shape,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Resolved:
    if axes is UNKNOWN or (axes is None and starts is UNKNOWN):
        return [symbols(len(x))], None
    given = range(starts.size) if axes is None else check.integers(axes, "axes")
    if static(given) is None:
        return [symbols(len(x))], None
    chosen = check.axes(given, len(x))
    firsts = check.integers(starts, "starts", len(chosen))
    lasts = check.integers(ends, "ends", len(chosen))
    strides = [1] * len(chosen) if steps is None else check.integers(steps, "steps", len(chosen))
    require(
        len(firsts) == len(lasts) == len(chosen) == len(strides),
        "starts, ends, axes and steps must have the same length",
    )
    require(0 not in strides, "a step is 0")
    shape, taken = list(x), [range(size) if isinstance(size, int) else None for size in x]
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        if static([x[axis], start, end, step]) is None:
            shape[axis] = Symbol()
            continue
        # Going backwards from before the first element, ONNX starts at it; Python gives nothing.
        indices = range(x[axis])[max(start, -x[axis]) : end : step]
        # A step that is never taken may be near 2**63, and would overflow a kernel's strides.
        first = indices.start if indices else 0
        taken[axis] = indices if len(indices) > 1 else range(first, first + len(indices))
        # Going backwards, onnxruntime reads the largest integer as "to the start". ONNX does not.
        shape[axis] = Disputed(0) if step < 0 and not indices else len(indices)
    return [tuple(shape)], tuple(taken)


@FAMILY.rule("Gather", fixed_inputs=[1])
def gather(node: Node, x: Shape, indices: Shape) -> Resolved:
    axis = check.axis(node.attributes["axis"], len(x))
    is_possible = x[axis] != 0 or may_equal(math.prod(indices), 0)
    require_at_run(is_possible, f"axis {axis} has no elements to take")
    return [replaced(x, axis, *indices)], axis


@FAMILY.rule("Expand", resolved=[1])
def expand(node: Node, x: Shape, shape: Array) -> Resolved:
    return [broadcast(x, check.sizes(shape, "the shape"))], None


@FAMILY.rule("Tile", resolved=[1])
def tile(node: Node, x: Shape, repeats: Array) -> Resolved:
    counts = check.sizes(repeats, "repeats", len(x))
    require(len(counts) == len(x), f"there are {len(counts)} repeats for {len(x)} axes")
    return [tuple(size * count for size, count in zip(x, counts, strict=True))], counts


@FAMILY.rule("Pad", resolved=[1, 3])
def pad(
    node: Node, x: Shape, pads: Array, value: Shape | None = None, axes: Array | None = None
) -> Resolved:
    named = range(len(x)) if axes is None else check.integers(axes, "axes", 1)
    if static(named) is None:
        return [symbols(len(x))], None
    chosen = check.axes(named, len(x))
    given, mode = check.integers(pads, "pads", 2 * len(chosen)), node.attributes["mode"]
    require(len(given) == 2 * len(chosen), f"there are {len(given)} pads for {len(chosen)} axes")
    require_at_run(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode!r} is unknown")
    check.one_element(value, "the constant value")
    amounts = [AxisPadding(0, 0)] * len(x)
    for index, axis in enumerate(chosen):
        before, after = amounts[axis] = AxisPadding(*given[index :: len(chosen)])
        if static([x[axis], before, after]):
            size, kept = x[axis] + before + after, x[axis] + min(before, 0) + min(after, 0)
            require_at_run(size >= 0, f"pads {given} remove more than axis {axis} has")
            has_source = mode == "constant" or kept > 0 or not size
            require_at_run(has_source, f"axis {axis} has nothing to repeat")
    return [tuple(n + sum(pair) for n, pair in zip(x, amounts, strict=True))], tuple(amounts)


@FAMILY.rule("Trilu", resolved=[1])
def trilu(node: Node, x: Shape, k: Array | None = None) -> Resolved:
    require(len(x) >= 2, "the input must have at least two axes")
    diagonal = 0 if k is None else check.scalar(k, "k")
    return [x], min(max(diagonal, -x[-2]), x[-1]) if static([diagonal, *x[-2:]]) else None


@FAMILY.rule("DepthToSpace SpaceToDepth")
def move_blocks(node: Node, x: Shape) -> Resolved:
    block = node.attributes["blocksize"]
    require(block > 0, "blocksize must be positive")
    n, c, h, w = check.rank(x, 4, "the input")
    if node.op_type == "DepthToSpace":
        fits = may_divide(block**2, c)
        require(fits, f"{c} channels are not a multiple of {block} squared")
        return [(n, c // block**2, h * block, w * block)], None
    fits = may_divide(block, h) and may_divide(block, w)
    require(fits, f"the height and width are not multiples of {block}")
    return [(n, c * block**2, h // block, w // block)], None


_moves = functools.partial(FAMILY.evaluates, only_moves=True)
_moves("Transpose")(lambda op, x: x.transpose(op.geometry))
_moves("Expand")(lambda op, x, _: np.broadcast_to(x, op.shapes[0]))
_moves("Tile")(lambda op, x, _: np.tile(x, op.geometry))


@_moves("Concat")
def _concat(op: Evaluation, *parts: Array) -> Array:
    return np.concatenate([x for x in parts if x.shape[op.geometry]] or parts[:1], op.geometry)


@_moves("Split")
def _split(op: Evaluation, x: Array, *_: Array) -> list[Array]:
    axis, starts = op.geometry
    parts = zip(starts, op.shapes, strict=False)
    return [x[(*[slice(None)] * axis, slice(start, start + shape[axis]))] for start, shape in parts]


@_moves("Slice")
def _slice(op: Evaluation, x: Array, *_: Array) -> Array:
    index: list[Any] = [slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in op.geometry]
    return x[(*index, ...)]


@_moves("Gather")
def _gather(op: Evaluation, x: Array, indices: Array) -> Array:
    axis, size = op.geometry, x.shape[op.geometry]
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for axis {axis}, of size {size}")
    return np.asarray(x.take(indices, axis), x.dtype)


@FAMILY.evaluates("Trilu")
def _trilu(op: Evaluation, x: Array, *_: Array) -> Array:
    keep = np.triu if op.node.attributes["upper"] else np.tril
    return keep(x, op.geometry) if x.size else x
