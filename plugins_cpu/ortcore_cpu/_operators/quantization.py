"""QuantizeLinear and DequantizeLinear. Types narrower than a byte, and float8, go through NumPy."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import (
    BYTES,
    broadcast_parameter,
    dequantized,
    saturated,
)
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOAT32, HALVES
from ortcore_providers import (
    Array,
    DerivedConstant,
    ElementType,
    Node,
    Quantized,
    RewriteContext,
    Value,
    rewrite,
)

_NATIVE_INTEGERS = BYTES | {ElementType.INT16, ElementType.UINT16}
_DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")

native("DynamicQuantizeLinear", types=FLOAT32)


def _granularity(node: Node) -> dict[str, Any]:
    attributes = node.attributes
    return {"axis": attributes.get("axis", 1), "block_size": attributes.get("block_size", 0)}


def _precision(node: Node) -> int | None:
    scale = node.input(1)
    return node.attributes.get("precision") or (scale.element_type if scale else None)


def _quantize_guard(node: Node) -> str | None:
    precision = _precision(node)
    others = {ElementType.DOUBLE, ElementType.INT32, ElementType.FLOAT8E8M0}
    if precision in FLOAT32 | HALVES | others:
        return None
    return f"it cannot divide in the precision {precision}"


@operator("QuantizeLinear", guard=_quantize_guard)
@operator("com.microsoft.QuantizeLinear", guard=_quantize_guard)
def quantize(node: Node, emit: Emitter) -> None:
    target, precision = node.writes[0].element_type, ElementType(_precision(node) or 0)
    assert target is not None
    if target in _NATIVE_INTEGERS and precision is ElementType.FLOAT:
        inputs = [v and emit.cast(v, precision) for v in node.inputs[:2]] + [node.input(2)]
        emit.step("QuantizeLinear", inputs, node.outputs, {**_granularity(node), "to": target})
        return
    # Neither an integer nor a power of two can hold a quotient.
    dtype = precision.dtype if precision in FLOAT32 | HALVES else np.dtype(np.float64)
    granularity, saturate = _granularity(node), node.attributes.get("saturate", 1)

    def kernel(x: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = x.astype(dtype) / broadcast_parameter(scale.astype(dtype), x.shape, **granularity)
        zero = None if zero is None else broadcast_parameter(zero, x.shape, **granularity)
        return saturated(steps, zero, target, saturate)

    emit.numpy(kernel, node.inputs, node.outputs)


@operator("DequantizeLinear", widen=True)
@operator("com.microsoft.DequantizeLinear", widen=True)
def dequantize(node: Node, emit: Emitter) -> None:
    x, scale = (value and value.element_type for value in map(node.input, range(2)))
    if x in _NATIVE_INTEGERS | {ElementType.INT32} and scale is ElementType.FLOAT:
        emit.step(
            "DequantizeLinear", node.inputs, node.outputs, {**_granularity(node), "to": scale}
        )
    else:
        emit.numpy(functools.partial(dequantized, **_granularity(node)), node.inputs, node.outputs)


def as_constant(value: Value | None, context: RewriteContext) -> Value | None:
    """Return what a DequantizeLinear of constants writes, as a constant that is made when read."""
    node = context.producer(value, *_DEQUANTIZE)
    if value is None or node is None or value.element_type is not ElementType.FLOAT:
        return value
    constants = [v.constant for v in node.inputs if v and v.constant is not None]
    if len(constants) != len(node.inputs) or len(constants) < 2:
        return value
    shape, granularity = constants[0].shape, _granularity(node)
    try:
        for parameter in constants[1:]:
            broadcast_parameter(np.broadcast_to(np.uint8(0), parameter.shape), shape, **granularity)
    except ValueError:
        return value  # The node will report it, under its own name.

    compute = functools.partial(dequantized, **granularity)
    weights = DerivedConstant(ElementType.FLOAT, shape, compute, list(filter(None, node.inputs)))
    return weights.named(context.new_value(value).name)


@rewrite("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_weights_once(node: Node, context: RewriteContext) -> Node | None:
    """QuantizeLinear(constants) -> a constant, as quantisation-aware training needs. Exact."""
    x = node.reads[0].constant
    y = x and Quantized.of(node)
    if not x or not y or not y.is_bytes(y.axis) or (target := y.values.element_type) is None:
        return None
    axis = y.axis or 0

    def compute(real: Array, *parameters: Array) -> Array:
        scale, *zero = (broadcast_parameter(each, real.shape, axis, 0) for each in parameters)
        return saturated(real / scale, zero[0] if zero else None, target)

    weights = DerivedConstant(target, x.shape, compute, node.reads, f"{target} along axis {axis}")
    return Node("Identity", (weights.named(context.new_value(y.values).name),), node.outputs)


@rewrite("Conv", "ConvTranspose", "MatMul", "Gemm")
def dequantize_weights_once(node: Node, context: RewriteContext) -> Node | None:
    """f(x, DequantizeLinear(constants)) -> f(x, a constant), which can then be packed. Exact."""
    inputs = (node.inputs[0], *(as_constant(value, context) for value in node.inputs[1:]))
    return None if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
