"""ONNX's Attention and RotaryEmbedding, and the steps that onnxruntime's operators share with them.

Heads are [batch, heads, tokens, head size]. The scores are held whole, as in an unfused model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.scatter import checked, without_wrapping
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger

FAMILY = Family()
_WIDEST = 2**31 - 1  # A window of this size hides nothing.
# Scores may have this many elements, or this many times those of the queries and keys.
_SMALL_SCORES = 1 << 26
_MAX_SCORES_RATIO = 8


def split_heads(build: LoweringBuilder, x: Value, count: Size) -> Value:
    """Separate the heads of [batch, tokens, width]. A tensor of four axes has them already."""
    if build.rank(x) == 4:
        return x
    if build.rank(x) != 3 or count == 0:
        raise ValueError(f"{x.name!r} cannot be split into {count} heads")
    batch, tokens, width = build.sizes(x)
    return build.transpose(build.reshape(x, [batch, tokens, count, width // count]), [0, 2, 1, 3])


def join_heads(build: LoweringBuilder, x: Value) -> Value:
    batch, heads, tokens, depth = build.sizes(x)
    return build.reshape(build.transpose(x, [0, 2, 1, 3]), [batch, tokens, heads * depth])


def _grouped_matmul(build: LoweringBuilder, a: Value, b: Value) -> Value:
    """Multiply each head of `a` by the one that it shares in `b`, without repeating that."""
    (batch, heads, rows, depth), shared = build.sizes(a), build.size(b, 1)
    if heads == shared:
        return build.add("MatMul", a, b)
    a = build.reshape(a, [batch, shared, heads // larger(shared, 1) * rows, depth])
    return build.reshape(build.add("MatMul", a, b), [batch, heads, rows, build.size(b, 3)])


def _check_room(build: LoweringBuilder, q: Value, k: Value) -> None:
    """Decline scores that are known to be huge. A fused kernel, as the CPU's, never holds them."""
    (batch, heads, queries, depth), keys = build.sizes(q), build.size(k, 2)
    if isinstance(queries, int) and isinstance(keys, int) and isinstance(depth, int):
        count = math.prod(n for n in (batch, heads, queries, keys) if isinstance(n, int))
        if count > _SMALL_SCORES and queries * keys > _MAX_SCORES_RATIO * (queries + keys) * depth:
            raise ValueError(f"its {count} scores would take far more memory than its operands")


def scaled_scores(build: LoweringBuilder, q: Value, k: Value, scale: float | None) -> Value:
    _check_room(build, q, k)
    q, k = build.widened(q), build.transpose(build.widened(k), [0, 1, 3, 2])
    if scale is None:
        q = build.add("Div", q, build.add("Sqrt", build.scalar(build.size(q, 3), q.element_type)))
    else:
        q = build.add("Mul", q, scale)
    return _grouped_matmul(build, q, k)


def capped(build: LoweringBuilder, scores: Value, cap: float) -> Value:
    return (
        build.add("Mul", build.add("Tanh", build.add("Div", scores, cap)), cap)
        if cap > 0
        else scores
    )


def window(
    build: LoweringBuilder, scores: Value, past: Value | Size, left: int, right: int
) -> list[Value]:
    """Return the conditions for a key to be at most so far from a query; -1 sets no bound."""
    queries = build.add("Add", build.arange(build.size(scores, 2), 1), past)
    ahead = build.add("Sub", build.arange(build.size(scores, 3)), queries)
    conditions = [build.add("Less", -left - 1, ahead)] if 0 <= left < _WIDEST else []
    return conditions + ([build.add("Less", ahead, right + 1)] if 0 <= right < _WIDEST else [])


def hidden(build: LoweringBuilder, scores: Value, conditions: Sequence[Value]) -> Value:
    """Hide the keys that fail any of the conditions."""
    if not conditions:
        return scores
    seen, *others = conditions
    for other in others:
        seen = build.add("And", seen, other)
    return build.add("Where", seen, scores, -math.inf)


def softmax(build: LoweringBuilder, scores: Value) -> Value:
    """Return the weight of each key, and zeros for a query that sees none."""
    is_blind = build.add("Equal", build.add("ReduceMax", scores, [3]), -math.inf)
    return build.add("Where", is_blind, 0, build.add("Softmax", scores))


def weighted(
    build: LoweringBuilder, weights: Value, v: Value, lengths: Value | None = None
) -> Value:
    """Sum the values. Those past `lengths` may be anything, and 0 times NaN would be NaN."""
    if lengths is not None:
        v = build.add("Where", build.add("Less", build.arange(build.size(v, 2), 1), lengths), v, 0)
    return _grouped_matmul(build, weights, build.cast_like(v, weights))


@FAMILY.lowers("Attention")
def attention(node: Node, build: LoweringBuilder) -> list[Value]:
    given, stage = node.attributes, node.attributes["qk_matmul_output_mode"]
    mask, past_key, past_value, lengths = map(build.input, range(3, 7))
    left, right = given["left_window_size"], given["right_window_size"]
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ValueError("it takes past_key and past_value together, or else nonpad_kv_seqlen")
    if min(left, right) < -1 or not 0 <= stage <= 3:
        raise ValueError("a window's size or qk_matmul_output_mode is out of range")
    q = split_heads(build, build.required(0), given.get("q_num_heads", 0))
    k, v = (split_heads(build, build.required(n), given.get("kv_num_heads", 0)) for n in (1, 2))
    k, v = build.concat([past_key, k], 2), build.concat([past_value, v], 2)
    keys, conditions = build.size(k, 2), []
    past: Value | Size = build.size(past_key, 2) if past_key else 0
    if lengths is not None:
        lengths = checked(build, build.reshape(lengths, [build.size(q, 0), 1, 1, 1]), keys + 1)
        conditions.append(build.add("Less", build.arange(keys), lengths))
        past = build.add("Sub", lengths, build.size(q, 2))

    raw = scaled_scores(build, q, k, given.get("scale"))
    scores = limited = capped(build, raw, given["softcap"])
    if mask is not None:
        is_flags = mask.element_type is ElementType.BOOL
        mask = mask if is_flags else build.cast_like(mask, scores)
        if (width := build.size(mask, -1)) != keys:  # The keys past its last column are hidden.
            mask = build.padded(
                mask, build.rank(mask) - 1, 0, larger(keys - width, 0), 0 if is_flags else -math.inf
            )
            mask = build.reshape(mask, [*build.sizes(mask)[:-1], keys])
        conditions += [mask] if is_flags else []
        scores = scores if is_flags else build.add("Add", scores, mask)
    conditions += window(build, scores, past, left, 0 if given["is_causal"] else right)
    scores = hidden(build, scores, conditions)
    weights = build.add("Softmax", scores) if scores is limited else softmax(build, scores)
    y = weighted(build, weights, v, lengths)
    y = join_heads(build, y) if build.rank(build.required(0)) == 3 else y
    return [y, k, v, (raw, limited, scores, weights)[stage]]


def rotated(
    build: LoweringBuilder, x: Value, cosines: Value, sines: Value, interleaved: bool
) -> Value:
    """Rotate the first pairs of each head by the angles of [batch or 1, tokens, pairs]."""
    *leading, depth = build.sizes(x)
    pairs = build.size(cosines, 2)
    c, s = (build.add("Unsqueeze", build.widened(table), [1]) for table in (cosines, sines))
    x = build.widened(x)
    if interleaved:
        a, b = (build.slice(x, 3, start, 2 * pairs, 2) for start in (0, 1))
    else:
        a, b = build.slice(x, 3, 0, pairs), build.slice(x, 3, pairs, 2 * pairs)
    parts = [
        build.add("Sub", build.add("Mul", a, c), build.add("Mul", b, s)),
        build.add("Add", build.add("Mul", a, s), build.add("Mul", b, c)),
    ]
    if interleaved:
        stacked = build.concat([build.reshape(part, [*leading, pairs, 1]) for part in parts], 4)
        parts = [build.reshape(stacked, [*leading, 2 * pairs])]
    rest = None if depth == 2 * pairs else build.slice(x, 3, 2 * pairs)
    return build.reshape(build.concat([*parts, rest], 3), [*leading, depth])


def angles_at(build: LoweringBuilder, tables: Sequence[Value], positions: Value) -> list[Value]:
    positions = without_wrapping(build, positions, build.size(tables[0], 0))
    return [build.add("Gather", table, positions) for table in tables]


@FAMILY.lowers("RotaryEmbedding")
def rotary_embedding(node: Node, build: LoweringBuilder) -> Value:
    x, *tables = map(build.required, range(3))
    heads = split_heads(build, x, node.attributes.get("num_heads", 0))
    width = node.attributes["rotary_embedding_dim"] or build.size(heads, 3)
    if isinstance(width, int) and width % 2:
        raise ValueError(f"it cannot rotate {width} elements, which is an odd number")
    tables = angles_at(build, tables, positions) if (positions := build.input(3)) else tables
    cosines, sines = (build.reshape(t, [*build.sizes(t)[:2], width // 2]) for t in tables)
    y = rotated(build, heads, cosines, sines, node.attributes["interleaved"])
    return join_heads(build, y) if build.rank(x) == 3 else y
