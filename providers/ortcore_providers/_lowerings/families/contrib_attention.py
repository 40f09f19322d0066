"""onnxruntime's attention operators, and its rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.attention import (
    angles_at,
    capped,
    hidden,
    join_heads,
    rotated,
    scaled_scores,
    softmax,
    split_heads,
    weighted,
    window,
)
from ortcore_providers._lowerings.families.scatter import checked
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, smaller

FAMILY = Family("com.microsoft.")
_INT64 = ElementType.INT64


def _pieces(build: LoweringBuilder, x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [build.slice(x, axis, start, end) for start, end in bounds]


def _written(build: LoweringBuilder, cache: Value, fresh: Value, starts: Value) -> Value:
    starts = build.add("Expand", build.add("Reshape", starts, [-1]), [build.size(fresh, 0)])
    return build.add("TensorScatter", cache, fresh, starts, axis=2, mode="linear")


@FAMILY.lowers("RotaryEmbedding")
def rotary_embedding(node: Node, build: LoweringBuilder) -> Value:
    """As in onnxruntime, `scale` and `is_packed_batching` do not change the result."""
    x, positions, *tables = map(build.required, range(4))
    angles, width = build.size(tables[0], 1), node.attributes.get("rotary_embedding_dim", 0)
    if width < 0 or width % 2:
        raise ValueError(f"rotary_embedding_dim is {width}, not an even size")
    heads = split_heads(
        build, x, node.attributes.get("num_heads") or build.size(x, 2) // larger(2 * angles, 1)
    )
    if build.rank(positions) < 2:  # It is the position of the first token.
        positions = build.add(
            "Add", build.reshape(positions, [1, 1]), build.arange(build.size(heads, 2))
        )
    cosines, sines = (
        build.slice(t, 2, 0, width // 2) if width else t
        for t in angles_at(build, tables, positions)
    )
    y = rotated(build, heads, cosines, sines, node.attributes.get("interleaved", 0))
    return join_heads(build, y) if build.rank(x) == 3 else y


@FAMILY.lowers("GroupQueryAttention")
def grouped_attention(node: Node, build: LoweringBuilder) -> list[Value | None]:
    given, (past_key, past_value, bias, sinks) = node.attributes, map(build.input, (3, 4, 10, 11))
    causal, reach = given.get("causal", 1), given.get("local_window_size", -1)
    if (
        given.get("k_quant_type", "NONE") != "NONE"
        or given.get("sliding_window_cache")
        or build.input(16)
    ):
        raise ValueError("its cache is quantised or slides, or its queries have lengths")
    if (past_key is None) != (past_value is None) or (reach != -1 and (reach <= 0 or not causal)):
        raise ValueError("it has half of a cache, or a local_window_size that it cannot have")
    q, k, v = _grouped_heads(node, build)
    (total,), (batch, heads, queries, _) = build.elements(build.required(6)), build.sizes(q)
    lengths = build.add(
        "Add", checked(build, build.reshape(build.required(5), [batch, 1, 1, 1]), total), 1
    )
    # Only a first prompt can be padded, and its tokens then start at 0. A layer that borrows
    # another's cache has queries, but no keys of its own.
    past, kept = (build.add("Max", build.add("Sub", lengths, build.size(x, 2)), 0) for x in (q, k))
    if given.get("do_rotary"):
        q, k = _rotated_at(node, build, q, k, past, total)

    def extended(cache: Value | None, fresh: Value) -> Value:
        fresh = build.cast(fresh, build.element_type())
        if cache is None:
            return build.reshape(fresh, [*build.sizes(fresh)[:2], total, build.size(fresh, 3)])
        # A cache with room to spare keeps its tail. One that grows is zero after its last token.
        tokens = build.size(cache, 2)
        growth = smaller(larger(total - tokens, 0), build.size(fresh, 2))
        end = build.add("Where", build.add("Less", 0, build.scalar(growth)), kept, tokens)
        cache = build.add("Where", build.add("Less", build.arange(tokens, 1), end), cache, 0)
        return _written(build, build.padded(cache, 2, 0, growth, 0), fresh, kept)

    present = extended(past_key, k), extended(past_value, v)
    k, v = (build.slice(cache, 2, 0, total) for cache in present)
    scores = capped(
        build, scaled_scores(build, q, k, given.get("scale") or None), given.get("softcap", 0)
    )
    if bias is not None:
        scores = build.add("Add", scores, build.widened(build.slice(bias, 3, 0, total)))
    conditions = window(build, scores, past, reach - 1, 0 if causal else -1)
    scores = hidden(build, scores, [build.add("Less", build.arange(total), lengths), *conditions])
    if sinks or given.get("smooth_softmax") == 1:  # These only add to softmax's denominator.
        sinks = (
            build.reshape(build.widened(sinks), [heads, 1, 1])
            if sinks
            else build.scalar(0, scores.element_type)
        )
        column = build.add("Expand", sinks, [batch, heads, queries, 1])
        weights = build.slice(softmax(build, build.concat([scores, column], 3)), 3, 0, total)
    else:
        weights = softmax(build, scores)
    shown = {1: build.add("Where", build.add("Equal", scores, -np.inf), 0, scores), 2: weights}
    return [
        join_heads(build, weighted(build, weights, v, lengths)),
        *present,
        shown.get(given.get("qk_output", 0)),
    ]


def _grouped_heads(node: Node, build: LoweringBuilder) -> list[Value]:
    given = node.attributes
    counts = given["num_heads"], given["kv_num_heads"], given["kv_num_heads"]
    if counts[0] % counts[1]:
        raise ValueError(f"num_heads, {counts[0]}, is not a multiple of kv_num_heads, {counts[1]}")
    if build.input(1) or build.input(2):
        heads = [split_heads(build, build.required(n), count) for n, count in enumerate(counts)]
    else:
        heads = _pieces(build, split_heads(build, build.required(0), sum(counts)), 1, counts)
    for n, name in enumerate("qk" if build.input(14) or build.input(15) else ""):
        epsilon = given.get(f"{name}_norm_epsilon", given.get("qk_norm_epsilon", 1e-6))
        operands = build.widened(heads[n]), build.widened(build.required(14 + n))
        heads[n] = build.add("RMSNormalization", *operands, axis=-1, epsilon=epsilon, stash_type=1)
    return heads


def _rotated_at(
    node: Node, build: LoweringBuilder, q: Value, k: Value, past: Value, total: Size
) -> list[Value]:
    batch, _, queries, _ = build.sizes(q)
    tokens = build.arange(queries)
    if ids := build.input(9):  # For a first prompt, only the first of them is read.
        first = build.slice(build.add("Reshape", ids, [-1]), 0, 0, 1)
        is_prompt = build.add("Equal", build.scalar(queries), total)
        positions = build.add("Where", is_prompt, build.add("Add", first, tokens), ids)
        positions = build.add("Expand", positions, [batch, queries])
    else:
        positions = build.add("Add", build.reshape(past, [batch, 1]), tokens)
    tables = angles_at(build, [build.required(7), build.required(8)], positions)

    def rotate(x: Value) -> Value:
        count = build.size(x, 2)
        cosines, sines = (t if count == queries else build.slice(t, 1, 0, count) for t in tables)
        return rotated(build, x, cosines, sines, node.attributes.get("rotary_interleaved", 0))

    return [rotate(q), rotate(k)]


@FAMILY.lowers("MultiHeadAttention", widen=True)
def multi_head_attention(node: Node, build: LoweringBuilder) -> list[Value]:
    query, key, value, bias = build.required(0), *map(build.input, range(1, 4))
    count = node.attributes["num_heads"]
    if build.input(9):
        raise ValueError("it follows beams through its cache")

    def packed(x: Value, parts: int) -> list[Value]:
        x = build.reshape(x, [*build.sizes(x)[:2], count, parts, build.size(x, 4)])
        taken = (build.add("Gather", x, build.scalar(n), axis=3) for n in range(parts))
        return [build.transpose(part, [0, 2, 1, 3]) for part in taken]

    if value is not None:
        heads = [split_heads(build, build.required(n), count) for n in range(3)]
    else:
        heads = [split_heads(build, query, count), *packed(key, 2)] if key else packed(query, 3)
    if bias is not None:
        depths = [build.size(x, 3) for x in heads]
        bias = build.reshape(bias, [count * sum(depths)])
        terms = _pieces(build, bias, 0, [count * depth for depth in depths])
        # Keys and values of four axes come from an earlier call, which added their bias.
        for n in range(1 if key and build.rank(key) == 4 else 3):
            heads[n] = build.add("Add", heads[n], build.reshape(terms[n], [count, 1, depths[n]]))
    return _attend(node, build, heads, *map(build.input, range(4, 9)))


@FAMILY.lowers("DecoderMaskedMultiHeadAttention")
def decoder_attention(node: Node, build: LoweringBuilder) -> Sequence[Value | None]:
    """It is MultiHeadAttention with its inputs in another order."""
    q, k, v, mask, score_bias, *caches, _, _, beams, bias = map(build.input, range(11))
    if k is None and v is None:
        q, k, v = build.add_many(3, "Split", q, axis=-1, num_outputs=3)
    inputs = [q, k, v, bias, mask, score_bias, *caches, _past_length(node, build, 5, 7), beams]
    names = ("num_heads", "scale", "mask_filter_value", "unidirectional")
    settings = {name: node.attributes[name] for name in names if name in node.attributes}
    outputs = [each and build.value(each.element_type) for each in node.outputs]
    build.add("com.microsoft.MultiHeadAttention", *inputs, into=outputs, **settings)
    return build.nodes[-1].outputs


@FAMILY.lowers("Attention QAttention", widen=True)
def projecting_attention(node: Node, build: LoweringBuilder) -> list[Value]:
    if node.attributes.get("do_rotary"):
        raise ValueError("it computes its own rotary embedding")
    x, weights = build.required(0), build.required(1)
    if node.op_type == "QAttention":
        bias, *scales = map(build.required, range(2, 5))
        mask, x_zero, zeros, past = map(build.input, range(5, 9))
        operands = x, weights, *scales, x_zero, zeros, bias
        joined = build.add("com.microsoft.MatMulIntegerToFloat", *operands, into=bias.element_type)
        score_bias = past_length = None
    else:
        terms, mask, past, score_bias = map(build.input, range(2, 6))
        joined, past_length = build.add("MatMul", x, weights), _past_length(node, build, 4, 6)
        joined = build.add("Add", joined, terms) if terms else joined
    widths = node.attributes.get("qkv_hidden_sizes") or [build.size(weights, 1) // 3] * 3
    heads = [
        split_heads(build, part, node.attributes["num_heads"])
        for part in _pieces(build, joined, 2, widths)
    ]
    past_key, past_value = (past and build.add("Gather", past, build.scalar(n)) for n in (0, 1))
    y, *present, _ = _attend(
        node, build, heads, mask, score_bias, past_key, past_value, past_length
    )
    if not build.wants(1):
        return [y]
    return [y, build.concat([build.add("Unsqueeze", cache, [0]) for cache in present], 0)]


def _past_length(node: Node, build: LoweringBuilder, cache: int, length: int) -> Value | None:
    if not node.attributes.get("past_present_share_buffer") or build.input(cache) is None:
        return None
    if build.input(length) is None:
        raise ValueError("past_present_share_buffer is set, but past_sequence_length is omitted")
    return build.input(length)


def _attend(
    node: Node,
    build: LoweringBuilder,
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_length: Value | None,
) -> list[Value]:
    """Return MultiHeadAttention's outputs. With `past_length`, the caches have room to spare."""
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    q, k, v = heads
    past = build.size(past_key, 2) if past_key else 0
    if past_key and past_value and past_length:
        (past,) = build.elements(past_length)
        present = [
            _written(build, *pair, build.vector([past]))
            for pair in ((past_key, k), (past_value, v))
        ]
        k, v = (build.slice(cache, 2, 0, past + build.size(heads[1], 2)) for cache in present)
    else:
        k, v = present = [build.concat([past_key, k], 2), build.concat([past_value, v], 2)]
    scores = scaled_scores(build, q, k, node.attributes.get("scale") or None)
    scores = build.add("Add", scores, bias) if bias else scores
    if mask is not None:
        penalty = build.scalar(
            node.attributes.get("mask_filter_value", -10000), scores.element_type
        )
        scores = build.add(
            "Add", scores, build.add("Where", _seen(build, mask, scores), 0, penalty)
        )
    shown = scores
    if node.attributes.get("unidirectional"):
        # As in onnxruntime, the last query sees every key, even if they outnumber the queries.
        queries = build.size(q, 2)
        is_last = build.add("Equal", build.arange(queries, 1), queries - 1)
        seen = build.add("Or", *window(build, scores, past, -1, 0), is_last)
        shown = build.add("Where", seen, scores, float(np.finfo(np.float32).min))
        scores = hidden(build, scores, [seen])
    weights = softmax(build, scores) if bias or mask else build.add("Softmax", scores)
    return [join_heads(build, weighted(build, weights, v)), *present, shown]


def _seen(build: LoweringBuilder, mask: Value, scores: Value) -> Value:
    """Return which keys a mask shows, in a form that broadcasts to the scores."""
    batch, _, queries, keys = build.sizes(scores)
    if (rank := build.rank(mask)) == 1:  # Each item's end, and its start if there are two for each.
        mask, items = build.cast(mask, _INT64), build.arange(batch, 3)
        has_starts = build.add("Equal", build.scalar(build.size(mask, 0)), 2 * batch)
        starts = build.add(
            "Gather", mask, build.add("Where", has_starts, build.add("Add", items, batch), 0)
        )
        is_early = build.add("And", has_starts, build.add("Less", build.arange(keys), starts))
        is_before_end = build.add("Less", build.arange(keys), build.add("Gather", mask, items))
        return build.add("And", is_before_end, build.add("Not", is_early))
    seen = build.add("Less", 0, mask)
    if rank == 2:  # A mask of one column is the same for every key, and so changes nothing.
        is_uniform = build.add("Equal", build.scalar(build.size(mask, 1)), 1)
        return build.add("Unsqueeze", build.add("Or", seen, is_uniform), [1, 2])
    if rank == 4:  # It is that of the longest sequence, of which the last queries' rows are wanted.
        seen = build.add("Slice", seen, [keys - queries, 0], [keys, keys], [2, 3])
    return build.reshape(seen, [batch, 1, queries, keys])
