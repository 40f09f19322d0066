"""Helpers with which rules read the operands and attributes of a pattern."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.driver import RewriteContext

QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")

SWAP_HEADS = (0, 2, 1, 3)
"""The permutation between [batch, tokens, heads, size] and [batch, heads, tokens, size]."""


def operand_orders(node: Node | None) -> list[tuple[Value, Value]]:
    """Return a binary node's operands, in both orders if it commutes. Other nodes give none."""
    a, b = node.inputs if node and len(node.inputs) == 2 else (None, None)
    if node is None or a is None or b is None:
        return []
    return [(a, b), (b, a)] if node.op_type in ("Add", "Mul", "Sum") else [(a, b)]


def permutation(node: Node | None, context: RewriteContext) -> tuple[int, ...] | None:
    """Return the order of axes of a valid Transpose."""
    if node is None:
        return None
    shape, perm = context.shape(node.inputs[0]), node.attributes.get("perm")
    if perm is None:
        return None if shape is None else tuple(reversed(range(len(shape))))
    return tuple(perm) if sorted(perm) == list(range(len(shape or perm))) else None
