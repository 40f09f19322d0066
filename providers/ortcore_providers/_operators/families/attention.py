"""Attention: ONNX's operators, and the node that the shared rewrites fuse."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import AttentionSizes
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Shape,
    broadcast,
    may_divide,
    may_equal,
    replaced,
    size_at,
    symbols,
)

FAMILY = Family()


def _heads_of_size(x: Shape, head_size: int) -> Shape:
    """Return [batch, heads, length, head size]. With a `head_size`, the heads are joined in x."""
    x = check.rank(x, 3 if head_size else 4, "each of Q, K and V")
    if not head_size:
        return x
    require(may_divide(head_size, x[2]), f"a width of {x[2]} is not made of heads of {head_size}")
    return x[0], x[2] // head_size, x[1], head_size


@FAMILY.rule("ortcore.Attention ortcore.GroupedAttention")
def fused_attention(
    node: Node, q: Shape, k: Shape, v: Shape, mask: Shape | None = None
) -> Resolved:
    joined = node.attributes["head_size"]
    q, k = _heads_of_size(q, joined), _heads_of_size(k, joined)
    v = _heads_of_size(v, node.attributes["value_head_size"])
    k, v = (replaced(x, 1, x[1] * node.attributes.get("group", 1)) for x in (k, v))
    require(may_equal(q[3], k[3]), f"the heads of Q and K have sizes {q[3]} and {k[3]}")
    require(len(mask or ()) <= 4, "the mask has more than four axes")
    mask = (1,) * (4 - len(mask or ())) + (mask or ())
    queries, keys = broadcast((q[2], k[2]), mask[2:])
    require(may_equal(keys, v[2]), f"there are {keys} keys but {v[2]} values")
    batch, heads = broadcast(q[:2], k[:2], v[:2], mask[:2])
    shape = (batch, queries, heads * v[3]) if joined else (batch, heads, queries, v[3])
    return [shape], AttentionSizes(batch, heads, queries, keys, q[3], v[3])


@FAMILY.rule("ortcore.RotateHalves")
def rotate_halves(node: Node, x: Shape, cosines: Shape, sines: Shape) -> Resolved:
    x = check.rank(x, 4, "the input")
    for table in (cosines, sines):
        check.shape(table, (*symbols(3), x[3]), "each of the cosines and the sines")
    x = (x[0], x[2], x[1], x[3]) if node.attributes.get("swapped") else x
    return [broadcast(x, cosines, sines)], None


def _heads(node: Node, x: Shape, attribute: str) -> Shape:
    """Return [batch, heads, length, head size]. `attribute` counts heads that are joined."""
    if x is UNKNOWN or len(x) == 4:
        return check.rank(x, 4, "")
    count = node.attributes.get(attribute, 0)
    require(len(x) == 3, f"an input must have three or four axes, not {len(x)}")
    require(may_divide(count, x[2]), f"a width of {x[2]} cannot form {attribute}={count} heads")
    return x[0], count, x[1], x[2] // count


@FAMILY.rule("Attention", types=[0, 0, 2, 0], partial=True)
def attention(node: Node, q: Shape, k: Shape, v: Shape, *others: Shape | None) -> Resolved:
    batch, heads, queries, _ = _heads(node, q, "q_num_heads")
    k, v = _heads(node, k, "kv_num_heads"), _heads(node, v, "kv_num_heads")
    past = (*others, None, None)[1]
    keys = k[2] + (0 if past is None else size_at(past, 2))
    y = (batch, heads, queries, v[3]) if len(q) == 4 else (batch, queries, heads * v[3])
    return [y, replaced(k, 2, keys), replaced(v, 2, keys), (batch, heads, queries, keys)], None


@FAMILY.rule("ai.onnx.preview.FlexAttention", partial=True)
def flex_attention(node: Node, q: Shape, k: Shape, v: Shape) -> Resolved:
    return [q[:-1] + v[-1:]], None


@FAMILY.rule("LinearAttention", types=[0, (3, 0)], partial=True)
def linear_attention(node: Node, q: Shape, k: Shape, v: Shape, *others: Shape | None) -> Resolved:
    past, *gates = others or (None,)
    for gate in (k, *gates):
        check.shape(gate, symbols(3), "each of the key, decay and beta")
    q, v = check.rank(q, 3, "the query"), check.rank(v, 3, "the value")
    has_own_heads = node.attributes["v_num_heads"]
    batch, heads, length, depth = _heads(node, q, "q_num_heads")
    _, states, _, width = _heads(node, v, "v_num_heads" if has_own_heads else "kv_num_heads")
    y, state = (batch, length, (has_own_heads or heads) * width), (states, depth, width)
    check.shape(past, (batch, *state), "past_state")
    return [y, (batch, *state), (batch, length, *state)], None


@FAMILY.rule("RotaryEmbedding", partial=True)
def rotary_embedding(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    _heads(node, x, "num_heads")
    return [x], None
