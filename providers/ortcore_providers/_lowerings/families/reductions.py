"""Reductions, global pools and running products."""

from __future__ import annotations

import math
from typing import Any

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import product

FAMILY = Family()


def _reduce(build: LoweringBuilder, operator: str, x: Value, **changes: Any) -> Value:
    """Reduce over the lowered node's axes."""
    return build.add(operator, x, build.input(1), **{**build.attributes, **changes})


def _order_reversed(build: LoweringBuilder, x: Value) -> Value:
    """Map each type onto itself, with the largest element becoming the smallest."""
    if x.element_type is ElementType.BOOL:
        return build.add("Not", x)
    return build.add("Neg", x) if x.element_type in FLOATS else build.add("Sub", -1, x)


@FAMILY.lowers("ReduceMin")
def reduce_min(node: Node, build: LoweringBuilder) -> Value:
    reversed_ = _order_reversed(build, build.required(0))
    return _order_reversed(build, _reduce(build, "ReduceMax", reversed_))


@FAMILY.lowers("ArgMin")
def arg_min(node: Node, build: LoweringBuilder) -> Value:
    return build.add("ArgMax", _order_reversed(build, build.required(0)), **node.attributes)


def _count(build: LoweringBuilder, x: Value, total: Value) -> Value:
    """Return how many elements of `x` each element of `total` sums, in their type."""
    axes = build.input(1)
    if axes is not None and axes.constant is not None and axes.constant.size and x.shape:
        chosen = sorted({build.axis(x, axis) for axis in build.integers(axes)})
        return build.scalar(product(build.size(x, axis) for axis in chosen), x.element_type)
    count = build.add("Div", build.add("Size", x), build.add("Max", build.add("Size", total), 1))
    return build.cast_like(count, x)


@FAMILY.lowers("ReduceMean", widen=True)
def reduce_mean(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    is_long = x.element_type in (ElementType.INT64, ElementType.UINT64)
    if x.element_type not in FLOATS and not is_long:
        x = build.cast(x, ElementType.INT64)
    total = _reduce(build, "ReduceSum", x)
    count = _count(build, x, total)
    if x.element_type not in FLOATS:
        count = build.add("Max", count, 1)
    return _long_mean(build, x, count) if is_long else build.add("Div", total, count)


def _long_mean(build: LoweringBuilder, x: Value, count: Value) -> Value:
    """Sum the quotients and the remainders apart, since the sum of `x` may need over 64 bits."""

    def divided(y: Value) -> tuple[Value, Value]:
        quotient = build.add("Div", y, count)
        return quotient, build.add("Sub", y, build.add("Mul", quotient, count))

    quotients, remainders = (_reduce(build, "ReduceSum", each) for each in divided(x))
    carried, rest = divided(remainders)
    mean = build.add("Add", quotients, carried)

    def is_zero_between(low: Value, high: Value) -> Value:
        between = build.add("And", build.add("Less", low, 0), build.add("Less", 0, high))
        return build.cast_like(between, mean)

    # The result is truncated, so a rest of the other sign moves it one toward zero.
    mean = build.add("Sub", mean, is_zero_between(rest, mean))
    return build.add("Add", mean, is_zero_between(mean, rest))


@FAMILY.lowers("ReduceL1", widen=True)
def reduce_l1(node: Node, build: LoweringBuilder) -> Value:
    return _reduce(build, "ReduceSum", build.add("Abs", build.required(0)))


@FAMILY.lowers("ReduceSumSquare", widen=True)
def reduce_sum_square(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return _reduce(build, "ReduceSum", build.add("Mul", x, x))


@FAMILY.lowers("ReduceLogSum")
def reduce_log_sum(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Log", _reduce(build, "ReduceSum", build.floating(build.required(0))))


def _finite_peak(build: LoweringBuilder, x: Value) -> Value:
    """Return the largest element, with its axes kept, or 0 if that is not finite."""
    peak = _reduce(build, "ReduceMax", x, keepdims=1)
    return build.add("Where", build.add("Less", build.add("Abs", peak), math.inf), peak, 0)


@FAMILY.lowers("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, build: LoweringBuilder) -> Value:
    x = build.floating(build.required(0))
    peak = _finite_peak(build, x)
    total = _reduce(build, "ReduceSum", build.add("Exp", build.add("Sub", x, peak)), keepdims=1)
    return _reduce(build, "ReduceSum", build.add("Add", build.add("Log", total), peak))


@FAMILY.lowers("ReduceL2")
def reduce_l2(node: Node, build: LoweringBuilder) -> Value:
    """Floats are scaled by the largest, so that their squares neither overflow nor vanish."""
    x = build.floating(build.required(0))
    if build.element_type() not in FLOATS:
        return build.add("Sqrt", _reduce(build, "ReduceSumSquare", x))
    scale = build.divisor(_reduce(build, "ReduceMax", build.add("Abs", x), keepdims=1))
    total = _reduce(build, "ReduceSumSquare", build.add("Div", x, scale), keepdims=1)
    return _reduce(build, "ReduceSum", build.add("Mul", build.add("Sqrt", total), scale))


@FAMILY.lowers("GlobalMaxPool GlobalAveragePool GlobalLpPool")
def global_pool(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    axes, p = list(range(2, build.rank(x))), node.attributes.get("p")
    if p is None:
        operator = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
        return build.add(operator, x, axes, noop_with_empty_axes=1)
    if p <= 0:
        raise ValueError(f"p is {p}")
    magnitudes = build.add("Abs", build.widened(x))
    scale = build.divisor(build.add("ReduceMax", magnitudes, axes, noop_with_empty_axes=1))
    powers = build.add("Pow", build.add("Div", magnitudes, scale), p)
    total = build.add("ReduceSum", powers, axes, noop_with_empty_axes=1)
    return build.add("Mul", build.add("Pow", total, 1 / p), scale)


@FAMILY.lowers("CumProd", widen=True)
def cumulative_product(node: Node, build: LoweringBuilder) -> Value:
    """Each step doubles the number of elements that a product covers."""
    x = build.required(0)
    axis = build.axis(x, build.integers(build.required(1))[0])
    size = build.fixed(build.size(x, axis), "the length of its axis")
    backwards = node.attributes["reverse"]

    def shifted(x: Value, count: int) -> Value:
        sizes = build.sizes(x)
        ones = build.full([*sizes[:axis], count, *sizes[axis + 1 :]], 1, x)
        if backwards:
            return build.concat([build.slice(x, axis, count), ones], axis)
        return build.concat([ones, build.slice(x, axis, 0, size - count)], axis)

    x = shifted(x, 1) if node.attributes["exclusive"] and size else x
    for step in range(max(size - 1, 0).bit_length()):
        x = build.add("Mul", x, shifted(x, 1 << step))
    return x
