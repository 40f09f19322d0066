"""Views, and operators that rearrange, cut, repeat, pad or select elements."""

from __future__ import annotations

import itertools

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product, smaller

FAMILY = Family()

_FAR = 2**62  # No diagonal is this far out, and adding a row's number to it cannot overflow.
_NEGATIVE = 2**40  # Times a size that is negative, it spoils any sum, and Reshape refuses it.


@FAMILY.lowers("Identity")
def identity(node: Node, build: LoweringBuilder) -> Value:
    return build.required(0)


@FAMILY.lowers("Size")
def size_of(node: Node, build: LoweringBuilder) -> Value:
    return build.add("ReduceProd", build.shape(build.required(0)), keepdims=0)


@FAMILY.lowers("Flatten")
def flatten(node: Node, build: LoweringBuilder) -> Value:
    x, axis = build.required(0), node.attributes["axis"]
    sizes = build.sizes(x)
    return build.reshape(x, [product(sizes[:axis]), product(sizes[axis:])])


@FAMILY.lowers("Squeeze")
def squeeze(node: Node, build: LoweringBuilder) -> Value:
    x, axes = build.required(0), build.input(1)
    sizes = build.sizes(x)
    if axes is None:
        return build.reshape(x, [size for size in sizes if build.fixed(size, "a size") != 1])
    dropped = {build.axis(x, axis) for axis in build.integers(axes)}
    return build.reshape(x, [size for axis, size in enumerate(sizes) if axis not in dropped])


@FAMILY.lowers("Unsqueeze")
def unsqueeze(node: Node, build: LoweringBuilder) -> Value:
    x, axes = build.required(0), build.integers(build.required(1))
    sizes = build.sizes(x)
    for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return build.reshape(x, sizes)


@FAMILY.lowers("Split")
def split(node: Node, build: LoweringBuilder) -> list[Value]:
    x, given = build.required(0), build.input(1)
    axis, count = build.axis(x, node.attributes["axis"]), len(node.outputs)
    sizes = build.sizes(x)
    if given is None:
        ways = node.attributes.get("num_outputs", count)
        lengths = [(sizes[axis] + (ways - 1)) // ways] * count
    else:
        lengths = build.elements(given)
        # A Slice forgives lengths that do not add up, so a Reshape checks them.
        total = sum(lengths) + sum(smaller(length, 0) for length in lengths) * _NEGATIVE
        x = build.reshape(x, [*sizes[:axis], total, *sizes[axis + 1 :]])
    bounds = itertools.pairwise(itertools.accumulate(lengths[:count], initial=0))
    return [build.slice(x, axis, start, end) for start, end in bounds]


@FAMILY.lowers("Tile")
def tile(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    sizes, counts = build.sizes(x), build.elements(build.required(1))
    if len(counts) != len(sizes):
        raise ValueError(f"it has {len(counts)} repeats for {len(sizes)} axes")
    for axis, count in enumerate(counts):
        if count != 1:
            blocks = build.reshape(x, [product(sizes[:axis]), 1, product(sizes[axis:])])
            x = build.add("Expand", blocks, [1, count, 1])
            sizes[axis] *= count
    return build.reshape(x, sizes)


@FAMILY.lowers("Pad")
def pad(node: Node, build: LoweringBuilder) -> Value:
    x, amounts, named = build.required(0), build.elements(build.required(1)), build.input(3)
    axes = range(build.rank(x)) if named is None else build.integers(named)
    given, mode = build.input(2), node.attributes["mode"]
    value = build.scalar(0, x.element_type) if given is None else build.reshape(given, [])
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        axis = build.axis(x, axis)
        if mode == "constant":
            x = _cropped(build, build.padded(x, axis, before, after, value), axis, before, after)
        elif (before, after) != (0, 0):
            x = _cropped(build, x, axis, before, after)
            indices = _sources(
                build, mode, build.size(x, axis), larger(before, 0), larger(after, 0)
            )
            x = build.add("Gather", x, indices, axis=axis)
    return x


def _cropped(build: LoweringBuilder, x: Value, axis: int, before: Size, after: Size) -> Value:
    """Apply the negative amounts of a Pad."""
    start, end = larger(-before, 0), larger(-after, 0)
    if (start, end) == (0, 0):
        return x
    sizes = build.sizes(x)
    x = build.slice(x, axis, start, larger(sizes[axis] - end, 0))
    left = sizes[axis] - start - end  # A Slice forgives cropping too much, and a Reshape does not.
    sizes[axis] = left + smaller(left, 0) * _NEGATIVE
    return build.reshape(x, sizes)


def _sources(build: LoweringBuilder, mode: str, size: Size, before: Size, after: Size) -> Value:
    """Return the position in the input of each element of a padded axis."""
    positions = build.add("Sub", build.arange(before + size + after), before)
    if mode == "edge":
        return build.add("Min", build.add("Max", positions, 0), size - 1)
    if mode == "wrap":
        return build.add("Mod", positions, larger(size, 1))
    if mode != "reflect":
        raise ValueError(f"the mode {mode!r} is unknown")
    period = larger(2 * size - 2, 1)
    phase = build.add("Mod", positions, period)
    return build.add("Min", phase, build.add("Sub", period, phase))


@FAMILY.lowers("DepthToSpace SpaceToDepth")
def move_blocks(node: Node, build: LoweringBuilder) -> Value:
    x, block, mode = build.required(0), node.attributes["blocksize"], node.attributes["mode"]
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"the mode {mode!r} is unknown")
    n, c, h, w = build.sizes(x)
    if node.op_type == "SpaceToDepth":
        x = build.reshape(x, [n, c, h // block, block, w // block, block])
        x = build.transpose(x, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
        return build.reshape(x, [n, c * block**2, h // block, w // block])
    c //= block**2
    if mode == "DCR":
        x = build.transpose(build.reshape(x, [n, block, block, c, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        x = build.transpose(build.reshape(x, [n, c, block, block, h, w]), [0, 1, 4, 2, 5, 3])
    return build.reshape(x, [n, c, h * block, w * block])


@FAMILY.lowers("ConstantOfShape")
def constant_of_shape(node: Node, build: LoweringBuilder) -> Value:
    given = node.attributes.get("value")
    fill = build.constant(
        0 if given is None else given.numpy().reshape(()), node.writes[0].element_type
    )
    return build.add("Expand", fill, build.required(0))


def _diagonal(build: LoweringBuilder, x: Value, offset: Size) -> tuple[Value, Value]:
    """Return the column in which a diagonal crosses each row of `x`, and every column."""
    offset = smaller(larger(offset, -_FAR), _FAR)
    crossings = build.add("Add", build.arange(build.size(x, -2), 1), offset)
    return crossings, build.arange(build.size(x, -1))


@FAMILY.lowers("Trilu")
def triangle(node: Node, build: LoweringBuilder) -> Value:
    x, k = build.required(0), build.input(1)
    crossings, columns = _diagonal(build, x, 0 if k is None else build.elements(k)[0])
    order = (columns, crossings) if node.attributes["upper"] else (crossings, columns)
    return build.add("Where", build.add("Less", *order), 0, x)


@FAMILY.lowers("EyeLike")
def eye_like(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Equal", *_diagonal(build, build.required(0), node.attributes["k"]))


@FAMILY.lowers("OneHot")
def one_hot(node: Node, build: LoweringBuilder) -> Value:
    indices, values = build.cast(build.required(0), ElementType.INT64), build.required(2)
    sizes, (depth,) = build.sizes(indices), build.elements(build.required(1))
    if isinstance(depth, int) and depth < 1:
        raise ValueError(f"the depth is {depth}")
    axis = node.attributes["axis"] % (len(sizes) + 1)
    indices = build.reshape(indices, [*sizes[:axis], 1, *sizes[axis:]])
    wrapped = build.add(
        "Where", build.add("Less", indices, 0), build.add("Add", indices, depth), indices
    )
    is_hot = build.add("Equal", wrapped, build.arange(depth, len(sizes) - axis))
    return build.add("Where", is_hot, build.slice(values, 0, 1, 2), build.slice(values, 0, 0, 1))


def _checked(build: LoweringBuilder, indices: Value, size: Size) -> Value:
    """Count indices from the front. The Gather also reports one that is out of range."""
    return build.add("Gather", build.arange(size), indices)


@FAMILY.lowers("GatherElements")
def gather_elements(node: Node, build: LoweringBuilder) -> Value:
    x, indices = build.required(0), build.required(1)
    sizes, along = build.sizes(x), build.axis(x, node.attributes["axis"])
    offsets = build.scaled(_checked(build, indices, sizes[along]), product(sizes[along + 1 :]))
    for axis, count in zip(range(len(sizes)), build.sizes(indices), strict=True):
        if axis != along and count != 1:
            positions = _checked(build, build.arange(count, len(sizes) - axis - 1), sizes[axis])
            offsets = build.add("Add", offsets, build.scaled(positions, product(sizes[axis + 1 :])))
    return build.add("Gather", build.reshape(x, [product(sizes)]), offsets)


@FAMILY.lowers("GatherND")
def gather_nd(node: Node, build: LoweringBuilder) -> Value:
    x, indices, batch = build.required(0), build.required(1), node.attributes["batch_dims"]
    sizes, (*outer, last) = build.sizes(x), build.sizes(indices)
    end = batch + build.fixed(last, "the length of an index")
    offsets = build.add("Expand", build.scalar(0), outer)
    for axis in range(end):
        if axis < batch:
            positions = build.arange(sizes[axis], len(outer) - axis - 1)
        else:
            column = build.add("Gather", indices, build.scalar(axis - batch), axis=-1)
            positions = _checked(build, column, sizes[axis])
        offsets = build.add("Add", build.scaled(offsets, sizes[axis]), positions)
    return build.add("Gather", build.reshape(x, [product(sizes[:end]), *sizes[end:]]), offsets)
