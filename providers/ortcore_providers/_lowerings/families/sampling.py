"""Operators that read an image between its pixels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, LoweringBuilder
from ortcore_providers._lowerings.families.resize import cubic_weights
from ortcore_providers._lowerings.families.scatter import checked
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product

FAMILY = Family()
_FAR = 2.0**30  # Outside any image, yet safe to turn into an index.
_MAX_SAMPLING_RATIO = 4  # RoiAlign holds its square times the result.


class _Tap(NamedTuple):
    """Along one axis: a pixel that each point reads, as a whole float, and its weight."""

    pixel: Value
    weight: Value


def _corners(
    build: LoweringBuilder, x: Value, images: Value, axes: Sequence[Sequence[_Tap]]
) -> Iterator[Value]:
    """Yield the weighted pixels for each choice of taps, as [*points, channels], and 0 outside."""
    batch, channels, *sizes = build.sizes(x)
    count = batch * product(sizes)
    rows = build.reshape(build.transpose(x, [0, *range(2, len(sizes) + 2), 1]), [count, channels])
    rows = build.concat([rows, build.full([1, channels], 0, x)], 0)

    def located(tap: _Tap, size: Size) -> tuple[Value, Value, Value]:
        inside = build.add(
            "And", build.add("Less", -1, tap.pixel), build.add("Less", tap.pixel, size)
        )
        pixel = build.cast(build.add("Where", inside, tap.pixel, 0), ElementType.INT64)
        return pixel, inside, build.add("Unsqueeze", tap.weight, [-1])

    choices = [[located(tap, size) for tap in taps] for taps, size in zip(axes, sizes, strict=True)]
    for corner in itertools.product(*choices):
        pixels, insides, weights = zip(*corner, strict=True)
        index = images
        for pixel, size in zip(pixels, sizes, strict=True):
            index = build.add("Add", build.add("Mul", index, size), pixel)
        inside = functools.reduce(functools.partial(build.add, "And"), insides)
        weight = functools.reduce(functools.partial(build.add, "Mul"), weights)
        yield build.add(
            "Mul", build.add("Gather", rows, build.add("Where", inside, index, count)), weight
        )


def _linear_taps(build: LoweringBuilder, points: Value) -> list[_Tap]:
    below = build.add("Floor", points)
    fraction = build.add("Sub", points, below)
    return [_Tap(below, build.add("Sub", 1, fraction)), _Tap(build.add("Add", below, 1), fraction)]


@FAMILY.lowers("GridSample", widen=True)
def grid_sample(node: Node, build: LoweringBuilder) -> Value:
    x, grid = build.required(0), build.required(1)
    if x.element_type is not ElementType.FLOAT:  # Integers are sampled in float64, and truncated.
        x = build.cast(x, ElementType.DOUBLE)
    batch, _, *sizes = build.sizes(x)
    rank = len(sizes)
    grid = build.cast(grid, x.element_type or FLOATS[0])
    grid = build.reshape(grid, [batch, *build.sizes(grid)[1:-1], rank])
    axes = [
        _grid_taps(
            node, build, build.add("Gather", grid, build.scalar(rank - 1 - n), axis=-1), size
        )
        for n, size in enumerate(sizes)
    ]
    terms = _corners(build, x, build.arange(batch, rank), axes)
    y = functools.reduce(functools.partial(build.add, "Add"), terms)
    return build.transpose(y, [0, rank + 1, *range(1, rank + 1)])


def _grid_taps(node: Node, build: LoweringBuilder, coordinates: Value, size: Size) -> list[_Tap]:
    mode, padding = node.attributes["mode"], node.attributes["padding_mode"]
    corners = int(bool(node.attributes["align_corners"]))
    if mode not in ("nearest", "linear", "cubic") or padding not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise ValueError(f"the mode {mode!r} or the padding_mode {padding!r} is unknown")
    span, start = size - corners, (corners - 1) / 2

    def padded(points: Value) -> Value:
        if padding == "reflection":
            period = 2 * larger(span, 1)
            folded = build.add(
                "Mod", build.add("Abs", build.add("Sub", points, start)), period, fmod=1
            )
            points = build.add(
                "Add", build.add("Min", folded, build.add("Sub", period, folded)), start
            )
        if padding == "zeros":
            return points
        return build.add("Min", build.add("Max", points, 0), size - 1)

    points = build.add("Mul", build.add("Mul", build.add("Add", coordinates, 1), span), 0.5)
    points = build.add("Add", points, start)
    # A cubic's taps are padded one by one. For the others, padding the point is the same.
    points = points if mode == "cubic" else padded(points)
    points = build.add(
        "Where", build.add("Less", -_FAR, points), build.add("Min", points, _FAR), -_FAR
    )
    if mode == "nearest":
        return [_Tap(build.add("Round", points), build.scalar(1, points.element_type))]
    taps = _linear_taps(build, points)
    if mode == "linear":
        return taps
    return [
        _Tap(
            padded(build.add("Add", taps[0].pixel, shift)),
            cubic_weights(build, build.add("Abs", build.add("Sub", taps[1].weight, shift)), -0.75),
        )
        for shift in (-1, 0, 1, 2)
    ]


@FAMILY.lowers("RoiAlign", widen=True)
def roi_align(node: Node, build: LoweringBuilder) -> Value:
    x, boxes, given = build.required(0), build.required(1), node.attributes
    ratio, mode, transform = (
        given[k] for k in ("sampling_ratio", "mode", "coordinate_transformation_mode")
    )
    if not 0 < ratio <= _MAX_SAMPLING_RATIO:
        raise ValueError(
            f"with a sampling_ratio of {ratio}, its samples would outgrow its operands"
        )
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"the mode {mode!r} or the transformation {transform!r} is unknown")
    count, cells = build.size(boxes, 0), (given["output_height"], given["output_width"])
    boxes = build.add("Mul", build.reshape(boxes, [count, 1, 1, 4]), given["spatial_scale"])
    boxes = build.add("Sub", boxes, 0.5) if transform == "half_pixel" else boxes

    def taps(axis: int) -> list[_Tap]:
        start, end = (build.add("Gather", boxes, build.scalar(n - axis), axis=3) for n in (1, 3))
        length, size = build.add("Sub", end, start), build.size(x, 2 + axis)
        length = length if transform == "half_pixel" else build.add("Max", length, 1)
        samples = cells[axis] * ratio
        centres = build.add(
            "Add", build.cast(build.arange(samples, 1 - axis), x.element_type or FLOATS[0]), 0.5
        )
        points = build.add(
            "Add", start, build.add("Mul", centres, build.add("Div", length, samples))
        )
        # A sample up to one pixel outside the image reads its edge.
        is_near = build.add("Equal", build.add("Clip", points, -1, size), points)
        edged = build.add("Min", build.add("Max", points, 0), size - 1)
        return _linear_taps(build, build.add("Where", is_near, edged, -_FAR))

    images = checked(build, build.reshape(build.required(2), [count, 1, 1]), build.size(x, 0))
    # ONNX takes the largest of the weighted corners, not of the interpolated values.
    combine, reduce = ("Add", "ReduceMean") if mode == "avg" else ("Max", "ReduceMax")
    terms = _corners(build, x, images, [taps(0), taps(1)])
    y = functools.reduce(functools.partial(build.add, combine), terms)
    y = build.reshape(y, [count, cells[0], ratio, cells[1], ratio, build.size(x, 1)])
    return build.transpose(build.add(reduce, y, [2, 4], keepdims=0), [0, 3, 1, 2])


@FAMILY.lowers("AffineGrid", widen=True)
def affine_grid(node: Node, build: LoweringBuilder) -> Value:
    theta, corners = build.required(0), int(bool(node.attributes["align_corners"]))
    batch, _, *sizes = build.elements(build.required(1))
    rank = len(sizes)
    theta = build.reshape(theta, [batch, *[1] * rank, rank, rank + 1])
    y = build.add("Gather", theta, build.scalar(rank), axis=-1)
    for axis, size in enumerate(sizes):
        index = build.cast(build.arange(size, rank - axis), theta.element_type or FLOATS[0])
        index = build.add("Add", build.add("Mul", index, 2), 1 - corners)
        points = build.add("Sub", build.add("Div", index, larger(size - corners, 1)), 1)
        column = build.add("Gather", theta, build.scalar(rank - 1 - axis), axis=-1)
        y = build.add("Add", y, build.add("Mul", points, column))
    return y
