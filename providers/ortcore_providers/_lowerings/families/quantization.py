"""Quantisation, and the matmuls and convolutions of quantised values, which sum in int32."""

from __future__ import annotations

import itertools
from typing import Any

import ml_dtypes

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, LoweringBuilder
from ortcore_providers._lowerings.families.packing import as_floats
from ortcore_providers._lowerings.families.windows import convolution
from ortcore_providers._lowerings.family import Family

FAMILY = Family()
_FLOAT, _INT32, _UINT8 = ElementType.FLOAT, ElementType.INT32, ElementType.UINT8


def _is_integer(element_type: ElementType | None) -> bool:
    return element_type is not None and "INT" in element_type.name


def _is_single(parameter: Value) -> bool:
    return parameter.shape is not None and set(parameter.shape) <= {1}


def _along(build: LoweringBuilder, parameter: Value, trailing: int) -> Value:
    """Put axes after a vector of scales or zero points. Any other shape broadcasts as it is."""
    if _is_single(parameter):
        return build.reshape(parameter, [])
    if build.rank(parameter) != 1:
        return parameter
    return build.reshape(parameter, [build.size(parameter, 0), *[1] * trailing])


def _spread(node: Node, build: LoweringBuilder, parameter: Value, x: Value) -> Value:
    """Return a scale or zero point in a form that broadcasts to `x`."""
    if (block := node.attributes.get("block_size", 0)) < 0:
        raise ValueError(f"block_size is {block} where 0 or more was expected")
    if _is_single(parameter):
        return build.reshape(parameter, [])
    axis, sizes = build.axis(x, node.attributes.get("axis", 1)), build.sizes(x)
    if block:
        length, sizes[axis] = sizes[axis], (sizes[axis] + (block - 1)) // block
        blocks = build.add("Div", build.arange(length), block)
        return build.add("Gather", build.reshape(parameter, sizes), blocks, axis=axis)
    # A vector whose length is symbolic may turn out to hold one value for the whole tensor.
    own = build.size(parameter, 0)
    length = sizes[axis] if isinstance(own, int) else own
    return build.reshape(parameter, [length, *[1] * (len(sizes) - axis - 1)])


def _saturated(
    build: LoweringBuilder, steps: Value, zero: Value | None, to: ElementType | None
) -> Value:
    """Round quotients to `to`, with the zero point added. NaN becomes the lowest integer."""
    if to is None or (_is_integer(to) and to.bits > 16):
        raise ValueError(f"it cannot quantise to {to}")
    steps = build.add("Round", steps) if _is_integer(to) else steps
    steps = build.add("Add", steps, build.cast_like(zero, steps)) if zero else steps
    if not _is_integer(to):
        return build.add("Cast", steps, to=int(to), saturate=build.attributes.get("saturate", 1))
    limits: Any = ml_dtypes.iinfo(to.dtype)  # type: ignore[no-untyped-call]
    is_above = build.add("Less", int(limits.min), steps)
    return build.cast(
        build.add("Where", is_above, build.add("Min", steps, int(limits.max)), int(limits.min)), to
    )


@FAMILY.lowers("QuantizeLinear com.microsoft.QuantizeLinear")
def quantize(node: Node, build: LoweringBuilder) -> Value:
    x, scale, zero = build.required(0), build.required(1), build.input(2)
    precision = ElementType(node.attributes.get("precision") or build.element_type(1))
    if precision not in FLOATS:  # Neither an integer nor a power of two can hold a quotient.
        precision = ElementType.DOUBLE
    steps = build.add(
        "Div", build.cast(x, precision), _spread(node, build, build.cast(scale, precision), x)
    )
    zero = zero and _spread(node, build, as_floats(build, zero), x)
    return _saturated(build, build.widened(steps), zero, node.writes[0].element_type)


@FAMILY.lowers("DequantizeLinear com.microsoft.DequantizeLinear")
def dequantize(node: Node, build: LoweringBuilder) -> Value:
    def exact(values: Value) -> Value:
        return values if values.element_type is _INT32 else as_floats(build, values)

    steps = exact(x := build.required(0))
    if zero := build.input(2):
        steps = build.add("Sub", steps, _spread(node, build, exact(zero), x))
    scale = _spread(node, build, build.cast(build.required(1), _FLOAT), x)
    return build.add("Mul", build.cast(steps, _FLOAT), scale)


@FAMILY.lowers("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, build: LoweringBuilder) -> list[Value]:
    x = build.required(0)
    known = build.add("Where", build.add("Equal", x, x), x, 0)
    above, below = (
        build.add("Max", build.add("ReduceMax", side, keepdims=0), 0)
        for side in (known, build.add("Neg", known))
    )
    scale = build.add("Div", build.add("Add", above, below), 255)
    scale = build.add("Where", build.add("Equal", scale, 0), 1, scale)
    zero = _saturated(build, build.add("Div", below, scale), None, _UINT8)
    return [_saturated(build, build.add("Div", x, scale), zero, _UINT8), scale, zero]


def _centred(build: LoweringBuilder, x: Value, zero: Value | None, trailing: int) -> Value:
    x = build.cast(x, _INT32 if _is_integer(x.element_type) else _FLOAT)
    return build.add("Sub", x, _along(build, build.cast_like(zero, x), trailing)) if zero else x


def _products(
    build: LoweringBuilder, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None
) -> Value:
    a, b = _centred(build, a, a_zero, 1), _centred(build, b, b_zero, 0)
    if a.element_type is not b.element_type:
        a, b = build.cast(a, _FLOAT), build.cast(b, _FLOAT)
    return build.add("MatMul", a, b)


def _trimmed(build: LoweringBuilder, x: Value) -> Value:
    """Drop the leading axes of size 1, which must not add to the rank of a result."""
    sizes = build.sizes(x)
    return build.reshape(x, list(itertools.dropwhile(lambda size: size == 1, sizes)))


def _biased(build: LoweringBuilder, y: Value, bias: Value | None) -> Value:
    return build.add("Add", y, _trimmed(build, bias)) if bias else y


def _scaled(build: LoweringBuilder, sums: Value, first: Value, second: Value) -> Value:
    factor = build.add("Mul", build.cast(first, _FLOAT), build.cast(second, _FLOAT))
    return build.add("Mul", build.cast(sums, _FLOAT), _trimmed(build, factor))


def _requantized(node: Node, build: LoweringBuilder, y: Value, first: int) -> Value:
    """Quantise with the scale and zero point that are inputs `first` and `first + 1`."""
    scale, zero = build.cast(build.required(first), _FLOAT), build.input(first + 1)
    steps = build.add("Div", y, build.reshape(scale, []))
    return _saturated(build, steps, zero and build.reshape(zero, []), node.writes[0].element_type)


@FAMILY.lowers("MatMulInteger")
def integer_matmul(node: Node, build: LoweringBuilder) -> Value:
    return _products(build, build.required(0), build.input(2), build.required(1), build.input(3))


@FAMILY.lowers("QLinearMatMul")
def quantized_matmul(node: Node, build: LoweringBuilder) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero = map(build.required, range(6))
    scales = _along(build, a_scale, 1), _along(build, b_scale, 0)
    return _requantized(
        node, build, _scaled(build, _products(build, a, a_zero, b, b_zero), *scales), 6
    )


@FAMILY.lowers("com.microsoft.MatMulIntegerToFloat", widen=True)
def matmul_to_floats(node: Node, build: LoweringBuilder) -> Value:
    a, b, *scales = map(build.required, range(4))
    y = _scaled(build, _products(build, a, build.input(4), b, build.input(5)), *scales)
    return _biased(build, y, build.input(6))


@FAMILY.lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: Node, build: LoweringBuilder) -> Value:
    x, b, b_scale = map(build.required, range(3))
    a, a_scale, a_zero = build.add_many(
        3, "DynamicQuantizeLinear", x, into=[_UINT8, _FLOAT, _UINT8]
    )
    y = _scaled(build, _products(build, a, a_zero, b, build.input(3)), a_scale, b_scale)
    return _biased(build, y, build.input(4))


@FAMILY.lowers("com.microsoft.QGemm")
def quantized_gemm(node: Node, build: LoweringBuilder) -> Value:
    a, b = (
        build.transpose(build.required(index), [1, 0] if node.attributes.get(name) else [0, 1])
        for index, name in ((0, "transA"), (3, "transB"))
    )
    sums = _products(build, a, build.input(2), b, build.input(5))
    sums = _biased(build, sums, build.input(6))
    a_scale = build.add("Mul", build.required(1), node.attributes.get("alpha", 1.0))
    y = _scaled(build, sums, a_scale, build.required(4))
    return _requantized(node, build, y, 7) if build.input(8) else y


@FAMILY.lowers("ConvInteger QLinearConv")
def integer_convolution(node: Node, build: LoweringBuilder) -> Value:
    is_scaled = node.op_type == "QLinearConv"
    x, w = map(build.required, (0, 3) if is_scaled else (0, 1))
    x_zero, w_zero, bias = map(build.input, (2, 5, 8) if is_scaled else (2, 3, 4))
    x_zero = x_zero and build.reshape(x_zero, [])
    operands = _centred(build, x, x_zero, 0), _centred(build, w, w_zero, build.rank(w) - 1), bias
    # Conv itself takes only floats, in which long sums are not exact.
    inputs, build.inputs, build.op_type = build.inputs, list(operands), "Conv"
    sums = convolution(node, build)
    build.inputs = inputs
    if not is_scaled:
        return sums
    scales = (
        build.reshape(build.required(1), []),
        _along(build, build.required(4), build.rank(w) - 2),
    )
    return _requantized(node, build, _scaled(build, sums, *scales), 6)
