"""Resize, one axis at a time: a Gather of the few elements that each result reads, and a sum.

Positions are exact fractions of integers wherever the scale is one, so that ties stay ties and long
axes lose no precision on a device without float64.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, smaller

FAMILY = Family()
_FLOAT, _DOUBLE, _INT64 = ElementType.FLOAT, ElementType.DOUBLE, ElementType.INT64
_CROPS = "tf_crop_and_resize"
_SMALL_TERM = 1 << 10  # A scale that is a fraction of such terms keeps positions within 32 bits.


class _Axis(NamedTuple):
    """An axis whose scale is `numerator / denominator`, which are both int64 or both float32."""

    number: int
    old: Size
    new: Size
    numerator: Value
    denominator: Value

    @property
    def growth(self) -> float:
        top, bottom = self.numerator.constant, self.denominator.constant
        return float(top.numpy().item() / bottom.numpy().item()) if top and bottom else 1.0

    @property
    def is_unchanged(self) -> bool:
        return self.old == self.new and bool(self.numerator.constant) and self.growth == 1


class _Positions(NamedTuple):
    """Where each result lies in the input: at `below + remainder / divisor`."""

    below: Value
    remainder: Value
    divisor: Value


@FAMILY.lowers("Resize")
def resize(node: Node, build: LoweringBuilder) -> Value:
    x, mode, given = build.required(0), node.attributes["mode"], build.element_type()
    crops = node.attributes["coordinate_transformation_mode"] == _CROPS
    if mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"the mode {mode!r} is unknown")
    is_wide = given is _DOUBLE or (given not in FLOATS and given.bits > 16)
    real = _DOUBLE if is_wide and mode != "nearest" else _FLOAT
    x = x if mode == "nearest" else build.cast(x, real)
    axes = _axes(node, build, x)
    outside = []
    # Shrinking comes first, so that no partial result is larger than both the input and the output.
    for index, axis in sorted(enumerate(axes), key=lambda item: item[1].growth):
        if axis.is_unchanged and not crops:
            continue
        trailing = [1] * (build.rank(x) - axis.number - 1)
        if crops:
            roi = build.reshape(build.cast(build.required(1), real), [2, len(axes)])
            points = _cropped(build, axis, build.slice(roi, 1, index, index + 1))
            inside = build.add("Clip", points, 0, larger(axis.old - 1, 0))
            moved = build.add("Not", build.add("Equal", inside, points))
            outside.append(build.reshape(moved, [axis.new, *trailing]))
            positions = _split(build, build.add("Where", moved, 0, points))
        else:
            positions = _positions(node, build, axis)
        if mode == "nearest":
            x = build.add("Gather", x, _nearest(node, build, axis, positions), axis=axis.number)
        else:
            x = _interpolated(node, build, x, axis, positions)
    for moved in outside:
        x = build.add("Where", moved, node.attributes["extrapolation_value"], x)
    if mode != "nearest" and given not in FLOATS:
        limits = np.iinfo(given.dtype)
        highest = limits.max if given.bits < 64 else np.nextafter(float(limits.max), 0).item()
        x = build.add("Clip", build.add("Round", x), limits.min, highest)
    return x


def _axes(node: Node, build: LoweringBuilder, x: Value) -> list[_Axis]:
    numbers = [build.axis(x, n) for n in node.attributes.get("axes") or range(build.rank(x))]
    olds = [build.size(x, number) for number in numbers]
    scales, sizes = (v if v and v.shape != (0,) else None for v in map(build.input, (2, 3)))
    if (scales is None) == (sizes is None):
        raise ValueError("exactly one of scales and sizes must be given")
    wanted = build.reshape(sizes or build.required(2), [len(numbers)])
    if sizes is None:
        factors = [build.slice(wanted, 0, i, i + 1) for i in range(len(numbers))]
        return [_scaled(build, *each) for each in zip(numbers, olds, factors, strict=True)]

    news, policy = build.elements(wanted), node.attributes["keep_aspect_ratio_policy"]
    if known := node.writes[0].shape if policy == "stretch" else None:
        # Shape inference may have followed the sizes through arithmetic that only a run does.
        hints = (known[number] for number in numbers)
        news = [h if isinstance(h, int) else new for h, new in zip(hints, news, strict=True)]
    news = [new + smaller(new, 0) for new in news]  # Reshape refuses any negative size but -1.
    ratios = [
        (build.vector([larger(new, 1)]), build.vector([larger(old, 1)]))
        for old, new in zip(olds, news, strict=True)
    ]
    if policy != "stretch":
        top, bottom = ratios[0]
        for new, old in ratios[1:]:
            sides = build.add("Mul", new, bottom), build.add("Mul", top, old)
            limits = build.add("Less", *sides[:: 1 if policy == "not_larger" else -1])
            top, bottom = (
                build.add("Where", limits, new, top),
                build.add("Where", limits, old, bottom),
            )
        (p,), (q,) = build.elements(top), build.elements(bottom)
        news, ratios = [(2 * old * p + q) // (2 * q) for old in olds], [(top, bottom)] * len(olds)
    return [
        _Axis(n, old, new, *r) for n, old, new, r in zip(numbers, olds, news, ratios, strict=True)
    ]


def _scaled(build: LoweringBuilder, number: int, old: Size, scale: Value) -> _Axis:
    if scale.constant is not None:
        if not 0 < (factor := scale.constant.numpy().item()) < np.inf:
            raise ValueError(f"a scale is {factor}, and not positive")
        p, q = factor.as_integer_ratio()
        if max(p, q) <= _SMALL_TERM:
            return _Axis(number, old, old * p // q, build.vector([p]), build.vector([q]))
    # It is in float32, as the scale is. In float64, 10 * float32(0.7) would round down to 6.
    size = build.add("Where", build.add("Less", 0, scale), build.add("Mul", scale, old), -2)
    (new,) = build.elements(build.cast(size, _INT64))  # Reshape refuses -2.
    return _Axis(number, old, new, scale, build.constant([1], _FLOAT))


def _positions(node: Node, build: LoweringBuilder, axis: _Axis) -> _Positions:
    name, p, q = node.attributes["coordinate_transformation_mode"], axis.numerator, axis.denominator
    index = build.arange(axis.new)
    if name == "align_corners":
        last = build.vector([larger(axis.new - 1, 1)])
        return _split(build, build.add("Mul", index, axis.old - 1), last)
    index = build.cast(index, p.element_type or _INT64)
    if name == "asymmetric":
        return _split(build, build.add("Mul", index, q), p)
    # The centre of each result is at `centres / (2 * p)`.
    centres = build.add("Mul", build.add("Add", build.add("Mul", index, 2), 1), q)
    if name == "half_pixel_symmetric":
        slack = build.add("Sub", build.add("Mul", p, axis.old), build.add("Mul", q, axis.new))
        centres = build.add("Add", centres, slack)
    elif name == "pytorch_half_pixel":
        centres = build.add("Where", build.add("Equal", build.vector([axis.new]), 1), p, centres)
    elif name == "tf_half_pixel_for_nn":  # It does not shift an axis that keeps its size.
        centres = build.add(
            "Where", build.add("Equal", p, q), build.add("Sub", centres, q), centres
        )
        return _split(build, centres, build.add("Mul", p, 2))
    elif name != "half_pixel":
        raise ValueError(f"coordinate_transformation_mode {name!r} is unknown")
    if p.element_type is _INT64:
        return _split(build, build.add("Sub", centres, p), build.add("Mul", p, 2))
    return _split(build, build.add("Sub", build.add("Div", centres, build.add("Mul", p, 2)), 0.5))


def _cropped(build: LoweringBuilder, axis: _Axis, bounds: Value) -> Value:
    """Space the results evenly between two bounds, which a lone result lies halfway between."""
    is_lone = 1 - smaller(larger(axis.new - 1, 0), 1)
    steps = larger(axis.new - 1, 1) + is_lone
    index = build.add("Add", build.arange(axis.new), is_lone)
    index, edges = (
        build.cast(index, bounds.element_type or _FLOAT),
        build.add("Mul", bounds, axis.old - 1),
    )
    start, end = (build.add("Gather", edges, build.scalar(side)) for side in (0, 1))
    terms = build.add("Mul", start, build.add("Sub", steps, index)), build.add("Mul", end, index)
    return build.add("Div", build.add("Add", *terms), steps)


def _split(build: LoweringBuilder, top: Value, bottom: Value | None = None) -> _Positions:
    if bottom is not None and top.element_type is _INT64:
        remainder = build.add("Mod", top, bottom)
        return _Positions(
            build.add("Div", build.add("Sub", top, remainder), bottom), remainder, bottom
        )
    points = top if bottom is None else build.add("Div", top, bottom)
    below = build.add("Floor", points)
    one = build.constant([1], points.element_type)
    return _Positions(build.cast(below, _INT64), build.add("Sub", points, below), one)


def _clamped(build: LoweringBuilder, indices: Value, axis: _Axis) -> Value:
    return build.add("Max", build.add("Min", indices, axis.old - 1), 0)


def _nearest(node: Node, build: LoweringBuilder, axis: _Axis, positions: _Positions) -> Value:
    below, remainder, divisor = positions
    twice = build.add("Mul", remainder, 2)
    match rounding := node.attributes["nearest_mode"]:
        case "floor":
            return _clamped(build, below, axis)
        case "ceil":
            goes_up = build.add("Less", 0, remainder)
        case "round_prefer_floor":
            goes_up = build.add("Less", divisor, twice)
        case "round_prefer_ceil":
            goes_up = build.add("Not", build.add("Less", twice, divisor))
        case _:
            raise ValueError(f"nearest_mode {rounding!r} is unknown")
    return _clamped(build, build.add("Where", goes_up, build.add("Add", below, 1), below), axis)


def cubic_weights(build: LoweringBuilder, distance: Value, a: float) -> Value:
    """Return Keys's cubic filter at distances that are not negative. It is exactly 0 at 1 and 2."""
    square, from_one = build.add("Mul", distance, distance), build.add("Sub", distance, 1)
    near = build.add("Sub", build.add("Sub", build.add("Mul", square, a + 2), distance), 1)
    from_two = build.add("Min", build.add("Sub", distance, 2), 0)
    far = build.add("Mul", build.add("Mul", from_two, from_two), a)
    return build.add("Mul", from_one, build.add("Where", build.add("Less", distance, 1), near, far))


def _interpolated(
    node: Node, build: LoweringBuilder, x: Value, axis: _Axis, positions: _Positions
) -> Value:
    def real(value: Value) -> Value:
        return build.cast(value, x.element_type or _FLOAT)

    given = node.attributes
    reach: Size = 1 if given["mode"] == "linear" else 2
    squeeze = build.scalar(1, x.element_type)
    if given["antialias"]:  # The filter is stretched to the spacing of the results.
        squeeze = build.add(
            "Min", build.add("Div", real(axis.numerator), real(axis.denominator)), 1
        )
        (reach,) = build.elements(build.add("Ceil", build.add("Div", reach, squeeze)))
        # No tap is needed if there is no result, which is the only way for it to be this wide.
        reach = smaller(reach, 4 * larger(axis.old, 1))
    offsets = build.add("Sub", build.arange(2 * reach), reach - 1)
    fraction = build.add("Div", real(positions.remainder), real(positions.divisor))
    distance = build.add("Sub", real(offsets), build.reshape(fraction, [axis.new, 1]))
    distance = build.add("Mul", build.add("Abs", distance), squeeze)
    if given["mode"] == "linear":
        weights = build.add("Max", build.add("Sub", 1, distance), 0)
    else:
        weights = cubic_weights(build, distance, given["cubic_coeff_a"])
    taps = build.add("Add", build.reshape(positions.below, [axis.new, 1]), offsets)
    sources = _clamped(build, taps, axis)
    if given["exclude_outside"]:
        weights = build.add("Where", build.add("Equal", sources, taps), weights, 0)
    if given["exclude_outside"] or given["antialias"]:
        weights = build.add("Div", weights, build.add("ReduceSum", weights, [1]))
    weights = build.reshape(
        weights, [axis.new, 2 * reach, *[1] * (build.rank(x) - axis.number - 1)]
    )
    terms = build.add("Mul", build.add("Gather", x, sources, axis=axis.number), weights)
    # An axis that turns out to keep its size must not pass a NaN on to its neighbours.
    terms = build.add("Where", build.add("Equal", weights, 0), 0, terms)
    return build.add("ReduceSum", terms, [axis.number + 1], keepdims=0)
