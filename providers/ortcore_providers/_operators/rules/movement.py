"""Operators that move, select or generate elements."""

from __future__ import annotations

import math

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.rules.base import (
    Resolved,
    Shape,
    axes_of,
    axis_of,
    broadcast,
    integers,
    replaced,
    require,
    require_scalar,
    rule,
    scalar,
    sizes,
)


@rule("Transpose")
def transpose(node: Node, x: Shape) -> Resolved:
    """Geometry: the permutation."""
    axes = list(range(len(x)))
    perm = tuple(node.attributes.get("perm", axes[::-1]))
    require(sorted(perm) == axes, f"perm {list(perm)} is not an order of {len(x)} axes")
    return [tuple(x[axis] for axis in perm)], perm


@rule("Concat")
def concat(node: Node, *parts: Shape) -> Resolved:
    """A part with no length along the axis is a placeholder, whose other sizes do not count."""
    axis = axis_of(node.attributes["axis"], len(parts[0]))
    message = f"the shapes may differ only along axis {axis}"
    require(all(len(x) == len(parts[0]) for x in parts), message)
    first, *others = [x for x in parts if x[axis]] or parts[:1]
    require(all(replaced(x, axis) == replaced(first, axis) for x in others), message)
    return [replaced(first, axis, sum(x[axis] for x in parts))], axis


@rule("Split", resolved=[1])
def split(node: Node, x: Shape, lengths: Array | None = None) -> Resolved:
    """Geometry: (axis, where each output starts along it)."""
    axis, count = axis_of(node.attributes["axis"], len(x)), len(node.outputs)
    if lengths is None:
        ways = node.attributes.get("num_outputs", count)
        require(ways >= count, f"num_outputs is {ways}, but there are {count} outputs")
        part = -(-x[axis] // ways)
        last = x[axis] - part * (ways - 1)
        require(last >= 0, f"a size of {x[axis]} cannot be split in {ways}")
        parts = tuple(last if index == ways - 1 else part for index in range(count))
    else:
        parts = sizes(lengths, "split")
        require(
            len(parts) >= count and sum(parts) == x[axis],
            f"a size of {x[axis]} cannot be split as {list(parts)}, for {count} outputs",
        )
    starts = tuple(sum(parts[:index]) for index in range(count))
    return [replaced(x, axis, part) for part in parts], (axis, starts)


@rule("Slice", resolved=[1, 2, 3, 4])
def slice_(
    node: Node,
    x: Shape,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Resolved:
    """Geometry: for every axis, the `range` of indices taken."""
    chosen = axes_of(range(starts.size) if axes is None else integers(axes, "axes"), len(x))
    strides = [1] * starts.size if steps is None else integers(steps, "steps")
    require(
        starts.size == ends.size == len(chosen) == len(strides),
        "starts, ends, axes and steps must have the same length",
    )
    require(0 not in strides, "a step is 0")
    taken = [range(size) for size in x]
    for axis, start, end, step in zip(
        chosen, integers(starts, "starts"), integers(ends, "ends"), strides, strict=True
    ):
        # Going backwards from before the first element, ONNX starts at it; Python gives nothing.
        indices = taken[axis][max(start, -x[axis]) : end : step]
        # A step that is never taken may be near 2**63, and would overflow a kernel's strides.
        first = indices.start if indices else 0
        taken[axis] = indices if len(indices) > 1 else range(first, first + len(indices))
    return [tuple(map(len, taken))], tuple(taken)


@rule("Gather", fixed_inputs=[1])
def gather(node: Node, x: Shape, indices: Shape) -> Resolved:
    axis = axis_of(node.attributes["axis"], len(x))
    require(x[axis] or not math.prod(indices), f"axis {axis} has no elements to take")
    return [replaced(x, axis, *indices)], axis


@rule("GatherElements", fixed_inputs=[1])
def gather_elements(node: Node, x: Shape, indices: Shape) -> Resolved:
    axis = axis_of(node.attributes["axis"], len(x))
    require(len(indices) == len(x), "data and indices must have the same rank")
    require(
        all(i <= n for i, n in zip(replaced(indices, axis), replaced(x, axis), strict=True)),
        f"indices may be larger than data only along axis {axis}",
    )
    require(x[axis] or not math.prod(indices), f"axis {axis} has no elements to take")
    return [indices], axis


@rule("Expand", resolved=[1])
def expand(node: Node, x: Shape, shape: Array) -> Resolved:
    return [broadcast(x, sizes(shape, "the shape"))], None


@rule("Tile", resolved=[1])
def tile(node: Node, x: Shape, repeats: Array) -> Resolved:
    """Geometry: the repeats."""
    counts = sizes(repeats, "repeats")
    require(len(counts) == len(x), f"there are {len(counts)} repeats for {len(x)} axes")
    return [tuple(size * count for size, count in zip(x, counts, strict=True))], counts


@rule("Pad", resolved=[1, 3])
def pad(
    node: Node, x: Shape, pads: Array, value: Shape | None = None, axes: Array | None = None
) -> Resolved:
    """Geometry: for every axis, (before, after). Negative amounts crop, before the rest pad."""
    chosen = range(len(x)) if axes is None else axes_of(integers(axes, "axes"), len(x))
    given, mode = integers(pads, "pads"), node.attributes["mode"]
    require(len(given) == 2 * len(chosen), f"there are {len(given)} pads for {len(chosen)} axes")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode!r} is unknown")
    require_scalar(value, "the constant value")
    amounts = [(0, 0)] * len(x)
    for index, axis in enumerate(chosen):
        before, after = amounts[axis] = given[index], given[index + len(chosen)]
        size = x[axis] + before + after
        kept = x[axis] + min(before, 0) + min(after, 0)
        require(size >= 0, f"pads {given} remove more than axis {axis} has")
        require(mode == "constant" or kept > 0 or not size, f"axis {axis} has nothing to repeat")
    return [tuple(n + sum(pair) for n, pair in zip(x, amounts, strict=True))], tuple(amounts)


@rule("Trilu", resolved=[1])
def trilu(node: Node, x: Shape, k: Array | None = None) -> Resolved:
    """Geometry: the diagonal, clamped to the matrix."""
    require(len(x) >= 2, "the input must have at least two axes")
    return [x], 0 if k is None else min(max(scalar(k, "k"), -x[-2]), x[-1])


@rule("DepthToSpace SpaceToDepth")
def move_blocks(node: Node, x: Shape) -> Resolved:
    block = node.attributes["blocksize"]
    require(len(x) == 4, "the input must have four axes")
    require(block > 0, "blocksize must be positive")
    n, c, h, w = x
    if node.op_type == "DepthToSpace":
        require(c % block**2 == 0, f"{c} channels are not a multiple of {block} squared")
        return [(n, c // block**2, h * block, w * block)], None
    require(h % block == w % block == 0, f"the height and width are not multiples of {block}")
    return [(n, c * block**2, h // block, w // block)], None


@rule("ConstantOfShape", resolved=[0])
def constant_of_shape(node: Node, shape: Array) -> Resolved:
    """Geometry: the value, as an array of no axes."""
    value = node.attributes.get("value")
    require(value is None or value.size == 1, "value must have one element")
    fill = np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    return [sizes(shape, "the shape")], fill


@rule("Range", resolved=[0, 1, 2])
def range_(node: Node, start: Array, limit: Array, delta: Array) -> Resolved:
    """Geometry: (start, delta)."""
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    require(step != 0, "delta is 0")
    length = -((first - last) // step) if isinstance(step, int) else (last - first) / step
    require(math.isfinite(length), f"the range from {first} to {last} has no length")
    return [(max(math.ceil(length), 0),)], (first, step)
