"""Operators that write or reorder elements by index."""

from __future__ import annotations

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product

FAMILY = Family()


def without_wrapping(build: LoweringBuilder, indices: Value, size: Size) -> Value:
    """Put negative indices out of range, so that they are refused and not counted from the end."""
    indices = build.cast(indices, ElementType.INT64)
    return build.add("Where", build.add("Less", indices, 0), size, indices)


def checked(build: LoweringBuilder, numbers: Value, limit: Size) -> Value:
    """Return `numbers` through a Gather, which fails unless each is from 0 to `limit - 1`."""
    return build.add("Gather", build.arange(limit), without_wrapping(build, numbers, limit))


@FAMILY.lowers("ScatterND")
def scatter_nd(node: Node, build: LoweringBuilder) -> Value:
    x, indices, updates = map(build.required, range(3))
    sizes, (*points, depth) = build.sizes(x), build.sizes(indices)
    depth, count = build.fixed(depth, "the length of each index"), product(points)
    indices = build.reshape(indices, [count, depth])
    rows = build.scalar(0)
    for axis, size in enumerate(sizes[:depth]):
        # The Gather counts negative indices from the end, and refuses any beyond their own axis.
        along = build.add("Gather", build.arange(size), build.slice(indices, 1, axis, axis + 1))
        rows = build.add("Add", build.add("Mul", rows, size), along)
    width = product(sizes[depth:])
    y = build.add(
        "ScatterElements",
        build.reshape(x, [product(sizes[:depth]), width]),
        build.add("Expand", rows, [count, width]),
        build.reshape(updates, [count, width]),
        reduction=node.attributes["reduction"],
    )
    return build.reshape(y, sizes)


@FAMILY.lowers("TensorScatter")
def update_cache(node: Node, build: LoweringBuilder) -> Value:
    cache, update, mode = build.required(0), build.required(1), node.attributes["mode"]
    axis, rank = build.axis(cache, node.attributes["axis"]), build.rank(cache)
    sizes = build.sizes(cache)
    capacity, sizes[axis] = sizes[axis], build.size(update, axis)
    rows = build.arange(sizes[axis], rank - axis - 1)
    if starts := build.input(2):
        rows = build.add(
            "Add", rows, build.reshape(starts, [build.size(cache, 0), *[1] * (rank - 1)])
        )
    if mode == "circular":
        rows = build.add("Mod", rows, larger(capacity, 1))
    elif mode == "linear":
        rows = without_wrapping(build, rows, capacity)
    else:
        raise ValueError(f"the mode {mode!r} is unknown")
    rows = build.add("Expand", rows, sizes)
    return build.add("ScatterElements", cache, rows, update, axis=axis)


@FAMILY.lowers("ReverseSequence", strings=True)
def reverse(node: Node, build: LoweringBuilder) -> Value:
    x, time_axis = build.required(0), node.attributes["time_axis"]
    if {time_axis, node.attributes["batch_axis"]} != {0, 1}:
        raise ValueError("batch_axis and time_axis must be the input's axes 0 and 1")
    sizes = build.size(x, 0), build.size(x, 1)
    steps, batch = sizes[time_axis], sizes[1 - time_axis]
    lengths = checked(build, build.reshape(build.required(1), [batch, *[1] * time_axis]), steps + 1)
    times, items = build.arange(steps, 1 - time_axis), build.arange(batch, time_axis)
    mirrored = build.add("Sub", build.add("Sub", lengths, 1), times)
    times = build.add("Where", build.add("Less", times, lengths), mirrored, times)
    outer, inner = (items, times) if time_axis else (times, items)
    rows = build.add("Add", build.add("Mul", outer, sizes[1]), inner)
    shape = build.concat([build.vector([steps * batch]), build.add("Shape", x, start=2)], 0)
    return build.add("Gather", build.add("Reshape", x, shape), rows)
