"""Softmax, the normalisations and the losses."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import product

FAMILY = Family()


@FAMILY.lowers("Softmax", widen=True)
def softmax(node: Node, build: LoweringBuilder) -> Value:
    x, axes = build.required(0), [node.attributes["axis"]]
    powers = build.add("Exp", build.add("Sub", x, build.add("ReduceMax", x, axes)))
    return build.add("Div", powers, build.add("ReduceSum", powers, axes))


@FAMILY.lowers("LogSoftmax", widen=True)
def log_softmax(node: Node, build: LoweringBuilder) -> Value:
    """With one largest term left out of the sum, Log1p keeps the digits of a result near 0."""
    x, axes = build.required(0), [node.attributes["axis"]]
    shifted = build.add("Sub", x, build.add("ReduceMax", x, axes))
    is_largest = build.add("Equal", shifted, 0)
    smaller = build.add("Where", is_largest, 0, build.add("Exp", shifted))
    ties = build.add("Sub", build.add("ReduceSum", build.cast_like(is_largest, x), axes), 1)
    others = build.add("Add", build.add("ReduceSum", smaller, axes), ties)
    return build.add("Sub", shifted, build.add("Log1p", others))


@FAMILY.lowers("Hardmax")
def hardmax(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    axis = build.axis(x, node.attributes["axis"])
    # ArgMax needs an element to choose, and ties go to the first, so one more changes nothing.
    longer = build.concat([x, build.add("ReduceMax", x, [axis])], axis)
    positions = build.arange(build.size(x, axis), build.rank(x) - axis - 1)
    return build.add("Equal", positions, build.add("ArgMax", longer, axis=axis))


@FAMILY.lowers("LpNormalization", widen=True)
def lp_normalization(node: Node, build: LoweringBuilder) -> Value:
    x, p = build.required(0), node.attributes["p"]
    if p not in (1, 2):
        raise ValueError(f"p is {p}")
    axes = [node.attributes["axis"]]
    x = build.add("Div", x, build.divisor(build.add("ReduceMax", build.add("Abs", x), axes)))
    total = build.add("ReduceL1" if p == 1 else "ReduceSumSquare", x, axes)
    norm = total if p == 1 else build.add("Sqrt", total)
    return build.add("Div", x, build.add("Where", build.add("Equal", norm, 0), 1, norm))


def _moments(build: LoweringBuilder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Return `x` less its mean, the mean, and the variance.

    Far from zero, the mean of the squares less the square of the mean is all rounding error. So
    the mean is subtracted first, and then so is what rounding left of it.
    """
    mean = build.add("ReduceMean", x, axes)
    rough = build.add("Sub", x, mean)
    centred = build.add("Sub", rough, build.add("ReduceMean", rough, axes))
    return centred, mean, build.add("ReduceMean", build.add("Mul", centred, centred), axes)


def _inverse_deviation(build: LoweringBuilder, variance: Value) -> Value:
    deviation = build.add("Sqrt", build.add("Add", variance, build.attributes["epsilon"]))
    return build.add("Div", 1, deviation)


def _affine(build: LoweringBuilder, y: Value, scale: Value, bias: Value | None) -> Value:
    result = build.add("Mul", y, build.cast_like(scale, y))
    result = result if bias is None else build.add("Add", result, build.cast_like(bias, y))
    return build.shaped_like(result, y)


def _per_channel(build: LoweringBuilder, parameter: Value, x: Value) -> Value:
    parameter = build.cast_like(parameter, x)
    if build.rank(x) < 2:
        return parameter
    return build.reshape(parameter, [build.size(x, 1), *[1] * (build.rank(x) - 2)])


def _last_axes(build: LoweringBuilder, x: Value) -> list[int]:
    axis = build.attributes["axis"]
    return list(range(axis, 0 if axis < 0 else build.rank(x)))


@FAMILY.lowers("LayerNormalization", widen=True)
def layer_normalization(node: Node, build: LoweringBuilder) -> list[Value]:
    x = build.required(0)
    centred, mean, variance = _moments(build, x, _last_axes(build, x))
    inverse = _inverse_deviation(build, variance)
    y = build.add("Mul", centred, inverse)
    return [_affine(build, y, build.required(1), build.input(2)), mean, inverse]


@FAMILY.lowers("RMSNormalization", widen=True)
def rms_normalization(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    power = build.add("ReduceMean", build.add("Mul", x, x), _last_axes(build, x))
    y = build.add("Mul", x, _inverse_deviation(build, power))
    return _affine(build, y, build.required(1), None)


@FAMILY.lowers("GroupNormalization InstanceNormalization", widen=True)
def group_normalization(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    sizes = build.sizes(x)
    batch, channels, *spatial = sizes
    groups = node.attributes.get("num_groups")
    split = [channels, 1] if groups is None else [groups, channels // groups]
    grouped = build.reshape(x, [batch, split[0], split[1] * product(spatial)])
    centred, _, variance = _moments(build, grouped, [2])
    y = build.reshape(build.add("Mul", centred, _inverse_deviation(build, variance)), sizes)
    scale, bias = (_per_channel(build, build.required(index), x) for index in (1, 2))
    return _affine(build, y, scale, bias)


@FAMILY.lowers("BatchNormalization", widen=True)
def batch_normalization(node: Node, build: LoweringBuilder) -> list[Value]:
    x = build.required(0)
    scale, bias, mean, variance = (_per_channel(build, build.required(i), x) for i in range(1, 5))
    centred, running = build.add("Sub", x, mean), []
    if node.attributes["training_mode"]:
        old, momentum = (mean, variance), node.attributes["momentum"]
        centred, mean, variance = _moments(build, x, [0, *range(2, build.rank(x))])
        for before, now in zip(old, (mean, variance), strict=True):
            mixed = build.add(
                "Add", build.scaled(before, momentum), build.scaled(now, 1 - momentum)
            )
            running.append(build.add("Reshape", mixed, build.shape(build.required(3))))
    factor = build.add("Mul", scale, _inverse_deviation(build, variance))
    return [_affine(build, centred, factor, bias), *running]


@FAMILY.lowers("MeanVarianceNormalization", widen=True)
def mean_variance_normalization(node: Node, build: LoweringBuilder) -> Value:
    centred, _, variance = _moments(build, build.required(0), list(node.attributes["axes"]))
    deviation = build.add("Add", build.add("Sqrt", variance), node.attributes["epsilon"])
    return build.add("Div", centred, deviation)


@FAMILY.lowers("LRN", widen=True)
def local_response_normalization(node: Node, build: LoweringBuilder) -> Value:
    x, size = build.required(0), node.attributes["size"]
    if size < 1:
        raise ValueError(f"size is {size}")
    padded = build.add("Pad", build.add("Mul", x, x), [(size - 1) // 2, size // 2], None, [1])
    taps = (build.slice(padded, 1, tap, build.size(x, 1) + tap) for tap in range(size))
    total = functools.reduce(functools.partial(build.add, "Add"), taps)
    base = build.add(
        "Add", build.scaled(total, node.attributes["alpha"] / size), node.attributes["bias"]
    )
    return build.add("Div", x, build.add("Pow", base, node.attributes["beta"]))


@FAMILY.lowers("SoftmaxCrossEntropyLoss", widen=True)
def cross_entropy_loss(node: Node, build: LoweringBuilder) -> list[Value]:
    logs = build.add("LogSoftmax", build.required(0), axis=1)
    loss = build.add("NegativeLogLikelihoodLoss", logs, *build.inputs[1:], **node.attributes)
    return [loss, logs]


@FAMILY.lowers("NegativeLogLikelihoodLoss", widen=True)
def likelihood_loss(node: Node, build: LoweringBuilder) -> Value:
    x, labels = build.required(0), build.cast(build.required(1), ElementType.INT64)
    sizes, reduction = build.sizes(labels), node.attributes["reduction"]
    if reduction not in ("none", "sum", "mean") or not sizes:
        raise ValueError(f"the reduction {reduction!r} is unknown, or the labels have no axes")
    ignored = None
    if "ignore_index" in node.attributes:
        ignored = build.add("Equal", labels, node.attributes["ignore_index"])
        labels = build.add("Where", ignored, 0, labels)
    column = build.reshape(labels, [sizes[0], 1, *sizes[1:]])
    picked = build.reshape(build.add("GatherElements", x, column, axis=1), sizes)
    given = build.input(2)
    weights = build.full(sizes, 1, x) if given is None else build.add("Gather", given, labels)
    losses = build.add("Mul", build.add("Neg", picked), weights)
    if ignored is not None:
        losses, weights = (build.add("Where", ignored, 0, each) for each in (losses, weights))
    if reduction == "none":
        return losses
    total, weight = (build.add("ReduceSum", each, keepdims=0) for each in (losses, weights))
    return total if reduction == "sum" else build.add("Div", total, weight)
