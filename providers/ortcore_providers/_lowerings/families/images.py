"""Operators that crop an image, or put one together from windows."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.scatter import without_wrapping
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product

FAMILY = Family()


def _setting(node: Node, name: str, count: int, least: int) -> Sequence[int]:
    numbers: Sequence[int] = node.attributes.get(name) or [least] * count
    if len(numbers) != count or min(numbers, default=least) < least:
        raise ValueError(f"{name} is {list(numbers)}, not {count} numbers of at least {least}")
    return numbers


@FAMILY.lowers("CenterCropPad")
def center_crop(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    axes = [build.axis(x, axis) for axis in node.attributes.get("axes", range(build.rank(x)))]
    for axis, new in zip(
        axes, build.elements(build.reshape(build.required(1), [len(axes)])), strict=True
    ):
        old = build.size(x, axis)
        cut, added = larger(old - new, 0), larger(new - old, 0)
        if cut != 0:
            x = build.slice(x, axis, cut // 2, cut // 2 + new)
        if added != 0:
            x = build.add("Pad", x, [added // 2, added - added // 2], None, [axis])
    return x


@FAMILY.lowers("Col2Im", widen=True)
def columns_to_image(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    image, block = (build.elements(build.required(index)) for index in (1, 2))
    rank = len(image)
    strides, dilations = (_setting(node, name, rank, 1) for name in ("strides", "dilations"))
    pads, plane = _setting(node, "pads", 2 * rank, 0), product(image)
    # The pixel that each tap of each window covers, as [*block, *windows].
    pixels, inside = build.scalar(0), build.add("Equal", build.scalar(0), 0)
    windows: list[Size] = []
    for axis, (size, taps) in enumerate(zip(image, block, strict=True)):
        room = size + pads[axis] + pads[rank + axis] - dilations[axis] * (taps - 1) - 1
        windows.append(larger(room + strides[axis], 0) // strides[axis])
        starts = build.add("Mul", build.arange(windows[-1], rank - axis - 1), strides[axis])
        offsets = build.add("Mul", build.arange(taps, 2 * rank - axis - 1), dilations[axis])
        along = build.add("Add", build.add("Sub", starts, pads[axis]), offsets)
        within = build.add("And", build.add("Less", -1, along), build.add("Less", along, size))
        pixels = build.add("Add", build.add("Mul", pixels, size), along)
        inside = build.add("And", inside, within)
    # What falls on the padding is added to one spare pixel.
    count, batch = product([*block, *windows]), build.size(x, 0)
    channels = build.size(x, 1) // larger(product(block), 1)
    pixels = build.reshape(build.add("Where", inside, pixels, plane), [count])
    y = build.add(
        "ScatterElements",
        build.full([batch, channels, plane + 1], 0, x),
        build.add("Expand", pixels, [batch, channels, count]),
        build.reshape(x, [batch, channels, count]),
        axis=2,
        reduction="add",
    )
    return build.reshape(build.slice(y, 2, 0, plane), [batch, channels, *image])


@FAMILY.lowers("MaxUnpool")
def unpool(node: Node, build: LoweringBuilder) -> Value:
    x, kernel = build.required(0), node.attributes["kernel_shape"]
    sizes, rank = build.sizes(x), len(kernel)
    count = product(sizes)
    if len(sizes) != rank + 2:
        raise ValueError(f"it takes values and indices of one shape, with {rank + 2} axes")
    if shape := build.input(2):
        sizes = build.elements(build.reshape(shape, [rank + 2]))
    else:
        strides, pads = _setting(node, "strides", rank, 1), _setting(node, "pads", 2 * rank, 0)
        for n in range(rank):
            sizes[2 + n] = (sizes[2 + n] - 1) * strides[n] + kernel[n] - pads[n] - pads[rank + n]
    total = product(sizes)
    indices = without_wrapping(build, build.reshape(build.required(1), [count]), total)
    y = build.add("ScatterElements", build.full([total], 0, x), indices, build.reshape(x, [count]))
    return build.reshape(y, sizes)
