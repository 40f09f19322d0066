"""Attention, rotary embedding and TensorScatter: ONNX's, and those that shared rewrites make."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._caches import float16_caches
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOAT32, HALVES, MOVABLE
from ortcore_providers import ElementType, Node, Value


def _single_precision(node: Node) -> str | None:
    values = node.inputs[2]
    if values is not None and values.element_type not in FLOAT32 | HALVES:
        return "the CPU kernel does not take V in float64"
    return None


def _caches(node: Node) -> set[Value]:
    if node.input(4) or any(node.outputs[1:3]):
        return float16_caches(node, (4, 5), (1, 2))
    return float16_caches(node, (1, 2), ())  # K and V may be caches that TensorScatter updates.


@operator("Attention", types=FLOAT32, widen=True, stored=_caches, guard=_single_precision)
def lower_attention(node: Node, emit: Emitter) -> None:
    inputs = list(node.inputs)
    if (mask := node.input(3)) is not None and mask.element_type is ElementType.BOOL:
        inputs[3] = emit.temporary(ElementType.FLOAT)
        terms = emit.constant(np.float32(0)), emit.constant(np.float32(-np.inf))
        emit.step("Where", [mask, *terms], [inputs[3]])
    elif mask is not None:
        inputs[3] = emit.cast(mask, ElementType.FLOAT)
    emit.step("Attention", inputs, node.outputs, node.attributes)


native("RotaryEmbedding", types=FLOAT32, widen=True)
native("TensorScatter", types=MOVABLE, in_place={0: 0})
native("ortcore.RotateHalves", types=FLOAT32)


@operator("ortcore.Attention", "ortcore.GroupedAttention", types=FLOAT32, widen=True)
def lower_fused_attention(node: Node, emit: Emitter) -> None:
    emit.step("FusedAttention", node.inputs, node.outputs, node.attributes)
