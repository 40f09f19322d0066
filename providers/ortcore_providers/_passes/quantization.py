"""Rules for QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace

from ortcore_providers._graph.graph import Node
from ortcore_providers._passes.driver import RewriteContext, rewrite

_DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


@rewrite("Gather")
def gather_before_dequantizing(gather: Node, context: RewriteContext) -> list[Node] | None:
    """Gather(DequantizeLinear(x), i) -> DequantizeLinear(Gather(x, i)), for one scale. Exact."""
    node = context.private_producer(gather.inputs[0], *_DEQUANTIZE)
    if node is None or any(value and value.shape not in ((), (1,)) for value in node.inputs[1:]):
        return None
    quantized = context.new_value(node.reads[0])
    return [
        replace(gather, inputs=(node.inputs[0], gather.inputs[1]), outputs=(quantized,)),
        replace(node, inputs=(quantized, *node.inputs[1:]), outputs=gather.outputs),
    ]
