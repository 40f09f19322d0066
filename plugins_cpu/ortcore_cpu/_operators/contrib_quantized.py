"""onnxruntime's quantised layers, most of which are a float operator between two conversions."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._composites import composite
from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.contrib_layers import expand_embedding
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import decline, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    Array,
    ElementType,
    Node,
    NodeBuilder,
    Value,
)

_FLOAT, _INT32 = ElementType.FLOAT, ElementType.INT32


def _dequantize(node: Node, build: NodeBuilder, first: int) -> Value:
    """Dequantise input `first`. Its scale and zero point are the next two inputs."""
    x, scale, zero = map(node.input, range(first, first + 3))
    if x is None or scale is None:
        raise ValueError(f"input {first} or its scale is omitted")
    return build.add("DequantizeLinear", x, scale, zero, into=_FLOAT)


def _quantize_result(node: Node, build: NodeBuilder, y: Value, first: int) -> None:
    if node.input(first) is None:
        raise ValueError("the result's scale is omitted")
    build.become("QuantizeLinear", y, node.input(first), node.input(first + 1))


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", types=BYTES)
def binary(node: Node, emit: Emitter) -> None:
    emit.step(node.op_type, [node.input(index) for index in (0, 3, 1, 2, 4, 5, 6, 7)], node.outputs)


@composite("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu", types=BYTES)
def unary(node: Node, build: NodeBuilder) -> None:
    name = node.op_type.removeprefix("QLinear")
    attributes = {"alpha": node.attributes.get("alpha", 0.01)} if name == "LeakyRelu" else {}
    _quantize_result(node, build, build.add(name, _dequantize(node, build, 0), **attributes), 3)


@composite("com.microsoft.QLinearSoftmax", types=BYTES)
def softmax(node: Node, build: NodeBuilder) -> None:
    x, axis = _dequantize(node, build, 0), node.attributes.get("axis", -1)
    if node.attributes.get("opset", 13) >= 13:
        y = build.add("Softmax", x, axis=axis)
    else:  # Softmax then ran over all the axes from `axis` on.
        shape = build.add("Shape", x, start=0)
        rows = build.add("Softmax", build.add("Flatten", x, axis=axis), axis=-1)
        y = build.add("Reshape", rows, shape, allowzero=1)
    _quantize_result(node, build, y, 3)


@composite("com.microsoft.QLinearConcat", types=FLOAT32)
def concat(node: Node, build: NodeBuilder) -> None:
    if "axis" not in node.attributes or len(node.inputs) < 3:
        raise ValueError("it needs an axis, and at least one tensor")
    pieces = [_dequantize(node, build, first) for first in range(2, len(node.inputs), 3)]
    _quantize_result(node, build, build.add("Concat", *pieces, axis=node.attributes["axis"]), 0)


@composite("com.microsoft.QLinearWhere", types={ElementType.BOOL})
def where(node: Node, build: NodeBuilder) -> None:
    choices = _dequantize(node, build, 1), _dequantize(node, build, 4)
    _quantize_result(node, build, build.add("Where", node.inputs[0], *choices), 7)


@composite(
    "com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool", types=BYTES
)
def average_pool(node: Node, build: NodeBuilder) -> None:
    attributes = {"count_include_pad": 0, **node.attributes}
    name, x = node.op_type.removeprefix("QLinear"), _dequantize(node, build, 0)
    if not attributes.pop("channels_last", 0):
        _quantize_result(node, build, build.add(name, x, **attributes), 3)
        return
    kernel = attributes.get("kernel_shape")
    rank = len(kernel) + 2 if kernel else len(node.reads[0].shape or ())
    if rank < 3:
        raise ValueError("with channels_last, its input must be known to have three axes or more")
    x = build.add("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1)))
    y = build.add(name, x, **attributes)
    _quantize_result(node, build, build.add("Transpose", y, perm=(0, *range(2, rank), 1)), 3)


@composite("com.microsoft.QEmbedLayerNormalization", types={_INT32})
def embed(node: Node, build: NodeBuilder) -> None:
    """Only the rows that are looked up are dequantised, so the tables stay 8-bit."""

    def dequantized(index: int, rows: Value | None) -> Value | None:
        table, scale, zero = (node.input(index + offset) for offset in (0, 6, 11))
        if table is None:
            return None
        if scale is None:
            raise ValueError(f"the scale of input {index} is omitted")
        if rows is not None:
            table = build.add("Gather", table, rows, axis=0)
        return build.add("DequantizeLinear", table, scale, zero, into=_FLOAT)

    expand_embedding(node, build, dequantized)


def _float_weights(weights: Array, scale: Array, zero: Array) -> Array:
    """From [directions, depth, gates], with parameters by direction or also by gate, to LSTM's."""
    by_gate = len(weights), -1, 1
    steps = weights.swapaxes(1, 2).astype(np.float32, order="C") - zero.reshape(by_gate)
    return np.asarray(steps * scale.reshape(by_gate), np.float32)


def _packable_shape(operands: list[Value | None]) -> tuple[int, ...]:
    """Return the shape of constant weights that fit their scale and zero point, or else ()."""
    constants = [value.constant for value in operands if value and value.constant is not None]
    if len(constants) != 3 or len(shape := constants[0].shape) != 3 or 0 in shape:
        return ()
    fits = {c.shape for c in constants[1:]} <= {(shape[0],), (shape[0], shape[2])}
    return shape if fits and constants[0].element_type in BYTES else ()


def _as_lstm(node: Node, *weights: Value | None) -> Node:
    attributes = {"direction": "forward", "layout": 0, "input_forget": 0, **node.attributes}
    return Node("LSTM", (node.inputs[0], *weights, *node.inputs[3:8]), node.outputs, attributes)


def _lstm_guard(node: Node) -> str | None:
    if not all(map(node.input, (0, 1, 2, 8, 9, 10, 11))):
        return "it needs X, W and R, and the scales and zero points of both"
    return decline(_as_lstm(node, *node.inputs[1:3]))


@operator("com.microsoft.DynamicQuantizeLSTM", types=FLOAT32, guard=_lstm_guard)
def lstm(node: Node, emit: Emitter) -> None:
    """Constant weights stay 8-bit, and each row of activations is quantised as it is used."""
    both = [[node.input(index) for index in each] for each in [(1, 8, 9), (2, 10, 11)]]
    shapes = list(map(_packable_shape, both))
    if not all(shapes):
        floats = [emit.temporary(_FLOAT) for _ in both]
        for operands, result in zip(both, floats, strict=True):
            emit.numpy(_float_weights, operands, [result])
        emit.lower(_as_lstm(node, *floats))
        return
    weights = list(filter(None, node.inputs[1:3]))
    packed = [
        packed_matrices(value, count, depth, gates, 1, emit)
        for value, (count, depth, gates) in zip(weights, shapes, strict=True)
    ]
    plain = _as_lstm(node, *packed)
    settings = {"packed_shapes": sum(shapes, ()), "packed_types": [w.element_type for w in weights]}
    inputs, attributes = (*plain.inputs, *node.inputs[8:]), {**plain.attributes, **settings}
    emit.lower(Node("LSTM", inputs, node.outputs, attributes))
