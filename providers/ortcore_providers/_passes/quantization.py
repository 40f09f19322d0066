"""Rules for QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._graph.value_types import TensorType
from ortcore_providers._passes.driver import Rewrite, RewriteContext, rewrite
from ortcore_providers._passes.matching import DEQUANTIZE, QUANTIZE
from ortcore_providers._passes.qdq import QdqGroup, Quantized
from ortcore_providers._public_names import publish

_REARRANGING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("DepthToSpace", "SpaceToDepth"),
)
_SELECTING = ("Slice", "Split", "Gather", "GatherElements", "GatherND")
_BLOCK_TYPES = (ElementType.INT4, ElementType.UINT4, ElementType.INT8, ElementType.UINT8)


def _retyped(value: Value, like: Quantized, context: RewriteContext) -> Value:
    """Make a value with the shape of `value`, and the element type of a quantised tensor."""
    assert like.values.element_type is not None
    return Value(context.new_value(value).name, TensorType(like.values.element_type, value.shape))


def _convert(conversion: Quantized, x: Value, y: Value) -> Node:
    return replace(conversion.node, inputs=(x, *conversion.node.inputs[1:]), outputs=(y,))


@rewrite(*_REARRANGING, *_SELECTING)
def move_before_dequantizing(node: Node, context: RewriteContext) -> list[Node] | None:
    """f(DequantizeLinear(x)) -> DequantizeLinear(f(x)), if f only moves elements. Exact."""
    x = Quantized.of(context.producer(node.inputs[0], *DEQUANTIZE))
    if x is None or not x.is_bytes() or x.values.constant is not None:
        return None
    moved = {y: _retyped(y, x, context) for y in node.writes}
    outputs = tuple(y and moved[y] for y in node.outputs)
    return [
        replace(node, inputs=(x.values, *node.inputs[1:]), outputs=outputs),
        *(_convert(x, quantized, y) for y, quantized in moved.items()),
    ]


def _commuting_inputs(group: QdqGroup) -> list[int]:
    """Return the inputs to quantise in place of the result, if that is exact and saves work."""
    node, attributes = group.node, group.node.attributes
    if node.operator in _REARRANGING:
        return [0]
    if node.operator == "Concat":
        return list(range(len(node.inputs))) if any(group.inputs) else []
    if node.operator == "Resize":
        crops = attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
        return [0] if group.inputs[0] and attributes["mode"] == "nearest" and not crops else []
    if node.operator in ("MaxPool", "Expand", "Tile", "Pad") and group.inputs[0]:
        return [0, 2] if node.operator == "Pad" else [0]
    return []


@rewrite(*QUANTIZE)
def quantize_before_moving(quantize: Node, context: RewriteContext) -> list[Node] | None:
    """QuantizeLinear(f(x)) -> f(QuantizeLinear(x)), if f moves elements or is MaxPool. Exact."""
    group = QdqGroup.ending_at(quantize, context)
    if group is None or group.output is None or group.activation:
        return None
    if not (indices := _commuting_inputs(group)):
        return None
    nodes, inputs = [], list(group.node.inputs)
    inputs += [None] * (indices[-1] + 1 - len(inputs))
    for index in indices:
        x = inputs[index] or context.new_constant("zero", np.zeros((), np.float32))  # For a Pad.
        inputs[index] = quantized = _retyped(x, group.output, context)
        nodes.append(_convert(group.output, x, quantized))
    return [*nodes, replace(group.node, inputs=tuple(inputs), outputs=quantize.outputs)]


@rewrite(*QUANTIZE)
def cancel_round_trip(quantize: Node, context: RewriteContext) -> Node | None:
    """QuantizeLinear(DequantizeLinear(x)) -> x, if both have the same parameters. Exact."""
    x = Quantized.of(context.producer(quantize.inputs[0], *DEQUANTIZE))
    y = x and Quantized.of(quantize)
    if x is None or y is None or not (x.is_bytes() and y.is_bytes()):
        return None
    is_same = x.values.element_type is y.values.element_type and x.parameters() == y.parameters()
    return Node("Identity", (x.values,), quantize.outputs) if is_same else None


def _packed_columns(matrix: Value, size: int, name: str) -> Value:
    """Transpose a matrix, and pack it as MatMulNBits does: unsigned, in blocks of `size`."""
    assert matrix.constant is not None
    element_type, (rows, columns) = matrix.constant.element_type, matrix.constant.shape
    bits = element_type.bits
    count, nbytes = -(-rows // size), size * bits // 8
    shape = (columns, count, nbytes) if nbytes > 1 else (columns, count)
    middle = 2 ** (bits - 1) if element_type in (ElementType.INT4, ElementType.INT8) else 0

    def pack(array: Array) -> Array:
        values = array.T.astype(np.uint8) + np.uint8(middle) & np.uint8(2**bits - 1)
        values = np.pad(values, [(0, 0), (0, -rows % size)])
        return (values if bits == 8 else values[:, ::2] | values[:, 1::2] << 4).reshape(shape)

    recipe = f"unsigned columns in blocks of {size}"
    return DerivedConstant(ElementType.UINT8, shape, pack, [matrix], recipe).named(name)


def fuse_block_weights(accuracy_level: int = 0) -> Rewrite:
    """Make the rule that keeps a MatMul's weights compressed, if they are quantised in blocks.

    `MatMul(a, DequantizeLinear(w))` becomes `com.microsoft.MatMulNBits` with this
    `accuracy_level`, for a constant `w` of 4-bit or 8-bit integers in blocks along its first axis.
    """

    @rewrite("MatMul")
    def make_matmul_nbits(matmul: Node, context: RewriteContext) -> Node | None:
        b = Quantized.of(context.producer(matmul.inputs[1], *DEQUANTIZE))
        if b is None or b.axis != 0 or b.block_size < 16 or b.block_size.bit_count() != 1:
            return None
        weights, scale = b.values.constant, b.scale.constant
        if not weights or not scale or weights.element_type not in _BLOCK_TYPES:
            return None
        if len(weights.shape) != 2 or weights.size == 0:
            return None
        (depth, columns), bits = weights.shape, weights.element_type.bits
        names = [context.new_value(b.values).name for _ in range(3)]
        shape = scale.shape[::-1]
        scales = DerivedConstant(scale.element_type, shape, np.transpose, [b.scale], "transposed")
        # MatMulNBits takes omitted zero points to be the middle of the unsigned range.
        zero, is_unsigned = b.zero, weights.element_type in (ElementType.UINT4, ElementType.UINT8)
        if zero is None and is_unsigned:
            zero = context.new_constant("zero", np.zeros(scale.shape, weights.element_type.dtype))
        inputs = (
            matmul.inputs[0],
            _packed_columns(b.values, b.block_size, names[0]),
            scales.named(names[1]),
            *([_packed_columns(zero, 8 // bits, names[2])] if zero else []),
        )
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": b.block_size}
        attributes = {**sizes, "accuracy_level": accuracy_level}
        return Node("MatMulNBits", inputs, matmul.outputs, attributes, "com.microsoft")

    return make_matmul_nbits


QDQ_REWRITES = (move_before_dequantizing, quantize_before_moving, cancel_round_trip)
"""Exact rules that make Reshape, Transpose, Concat, Pad, MaxPool and the like work on the 8-bit
values of a QDQ model. They make only standard nodes. To fuse the arithmetic, see `QdqGroup`."""

publish("ortcore_providers", [fuse_block_weights])
