"""onnxruntime's quantised layers that have native steps."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import decline, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    Array,
    ElementType,
    Node,
    Value,
)

_FLOAT = ElementType.FLOAT


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", types=BYTES)
def binary(node: Node, emit: Emitter) -> None:
    emit.step(node.op_type, [node.input(index) for index in (0, 3, 1, 2, 4, 5, 6, 7)], node.outputs)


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
