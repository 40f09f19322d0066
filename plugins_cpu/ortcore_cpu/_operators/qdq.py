"""Runs the arithmetic of QDQ groups on the integer kernels.

A convolution or matmul of dequantised bytes first becomes an integer node with a float32 result.
A QuantizeLinear that follows is then absorbed. Biases are added in float32, so their scales need
not match, and a large one cannot overflow the sums.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.integer_convolution import INTEGER_CONV
from ortcore_cpu._operators.integer_matmul import INTEGER_MATMUL, integer_matmul, named_inputs
from ortcore_cpu._operators.quantization import as_constant
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import operator
from ortcore_providers import (
    Node,
    QdqGroup,
    Quantized,
    RewriteContext,
    Value,
    rewrite,
)

_MOST_TERMS = (2**31 - 1) // 255**2
"""An int32 holds any sum of this many products of bytes. Longer sums stay in float32."""


@operator("ortcore_cpu.IntegerAveragePool", types=BYTES)
def lower_average_pool(node: Node, emit: Emitter) -> None:
    settings = {**node.attributes, "to": node.writes[0].element_type}
    emit.step(node.op_type, node.inputs, node.outputs, settings)


def _operands(x: Quantized) -> tuple[Value, Value, Value | None]:
    return x.values, x.scale, x.zero


def _factors(node: Node, axis: int, context: RewriteContext) -> tuple[Quantized, Quantized] | None:
    """Return the first two inputs if they are bytes. The second's scale may vary along `axis`."""
    x, w = QdqGroup.around(node, context).inputs[:2]
    return (x, w) if x and w and x.is_bytes() and w.is_bytes(axis) else None


@rewrite("Conv")
def make_integer_convolution(conv: Node, context: RewriteContext) -> Node | None:
    """Conv(DequantizeLinear(x), DequantizeLinear(w), bias) -> IntegerConv."""
    if not (factors := _factors(conv, 0, context)):
        return None
    x, w = factors
    shape, bias = w.values.shape or (), conv.input(2)
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < max(len(shape), 3) or math.prod(sizes[1:]) > _MOST_TERMS:
        return None
    inputs = (*_operands(x), *_operands(w), None, None, as_constant(bias, context))
    return Node("IntegerConv", inputs, conv.outputs, conv.attributes, "ortcore_cpu")


@rewrite("MatMul", "Gemm")
def make_integer_matmul(node: Node, context: RewriteContext) -> Node | None:
    """MatMul or Gemm of two DequantizeLinear nodes -> IntegerMatMul."""
    left, right = (context.shape(value) or () for value in node.inputs[:2])
    given, bias = node.attributes, node.input(2)
    transposed = bool(given.get("transB"))
    if len(right) < 2 or given.get("transA") or (bias and given["beta"] != 1):
        return None
    factors = _factors(node, len(right) - 1 - transposed, context)
    depth, columns = right[:-3:-1] if transposed else right[-2:]
    if factors is None or not isinstance(depth, int) or depth > _MOST_TERMS:
        return None
    if node.op_type == "Gemm" and (len(left), len(right)) != (2, 2):
        return None
    if bias and context.shape(bias) not in ((), (1,), (columns,), (1, columns)):
        return None
    names = ("a", "a_scale", "a_zero", "b", "b_scale", "b_zero")
    operands = dict(zip(names, _operands(factors[0]) + _operands(factors[1]), strict=True))
    attributes = {name: given[name] for name in ("alpha", "transB") if name in given}
    return integer_matmul(node.outputs, attributes, **operands, bias=as_constant(bias, context))


def _with_quantized_result(group: QdqGroup, y: Quantized) -> Node | None:
    """Return the integer node that does a whole group's work, but for its activation."""
    node, inputs = group.node, group.inputs
    if node.operator == INTEGER_CONV:
        return replace(node, inputs=(*node.inputs[:6], y.scale, y.zero, node.input(8)))
    if node.operator == INTEGER_MATMUL:
        operands = named_inputs(node)
        if operands["residual"] or node.attributes.get("activation"):
            return None
        operands |= {"y_scale": y.scale, "y_zero": y.zero}
        return integer_matmul(node.outputs, node.attributes, **operands)
    given = [x for x in inputs if x and x.is_bytes()]
    if len(given) != len(inputs):
        return None
    flat = (*(value for x in given for value in _operands(x)), y.scale, y.zero)
    if node.operator in ("AveragePool", "GlobalAveragePool"):
        attributes = {**node.attributes, "global": int(node.op_type != "AveragePool")}
        return Node("IntegerAveragePool", flat, (), attributes, "ortcore_cpu")
    if node.operator in ("Add", "Mul") and len({x.values.element_type for x in (*given, y)}) == 1:
        return Node(f"QLinear{node.op_type}", flat, (), {}, "com.microsoft")
    return None


@rewrite("QuantizeLinear", "com.microsoft.QuantizeLinear")
def absorb_quantize(quantize: Node, context: RewriteContext) -> list[Node] | None:
    """QuantizeLinear(activation(f(...))) -> an integer f, and a Clip of bytes if one is needed."""
    group = QdqGroup.ending_at(quantize, context)
    node = group and group.output and _with_quantized_result(group, group.output)
    if not group or not node:
        return None
    if group.bounds is None:
        return [replace(node, outputs=quantize.outputs)]
    build, unclipped = context.builder(quantize), context.new_value(quantize.writes[0])
    build.become("Clip", unclipped, *group.bounds)
    return [replace(node, outputs=(unclipped,)), *build.nodes]
