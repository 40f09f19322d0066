"""Fused attention, which the shared rewrites make of the plain operators."""

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Node


@operator("ortcore.Attention", types=FLOAT32, widen=True)
def lower_attention(node: Node, emit: Emitter) -> None:
    emit.step("FusedAttention", node.inputs, node.outputs, node.attributes)
