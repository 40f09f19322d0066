"""onnxruntime's attention operators, and its rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ortcore_cpu._composites import (
    Attributes,
    Dimension,
    Inputs,
    Parts,
    Unfit,
    composite,
    like_first,
    size,
    tensors,
)
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import ElementType, Node, TensorType, Value

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"


def _result_types(query: TensorType, width: Dimension, *ranks: int) -> list[TensorType]:
    """The type of the output, and then those of others, of which only the ranks are said."""
    shapes = [(size(query, 0), size(query, 1), width), *((None,) * rank for rank in ranks)]
    return [TensorType(query.element_type, shape) for shape in shapes]


def _require(attributes: Attributes, *names: str) -> None:
    for name in names:
        if not isinstance(attributes.get(name), int) or attributes[name] <= 0:
            raise ValueError(f"{name} is {attributes.get(name)}, not a positive integer")


def _multi_head_types(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    _require(attributes, "num_heads")
    value = inputs[2] if len(inputs) > 2 else None
    joined = isinstance(value, TensorType) and len(value.shape or ()) == 3
    width = size(tensors(inputs, 2)[0], 2) if joined else None
    return _result_types(tensors(inputs, 0)[0], width, 4, 4, 4)


native(_MULTI_HEAD, types=FLOAT32, widen=True, type_rule=_multi_head_types)


@composite(
    "com.microsoft.DecoderMaskedMultiHeadAttention", type_rule=_multi_head_types, types=FLOAT32
)
def decoder_attention(node: Node, parts: Parts) -> None:
    """MultiHeadAttention with its inputs in another order. The beams' width is in their shape."""
    q, k, v, mask, score_bias, *caches, past_length, _, beams, bias = map(node.input, range(11))
    if k is None and v is None:
        q, k, v = _split(parts, q, None)
    if not node.attributes.get("past_present_share_buffer") or not any(caches):
        past_length = None
    elif past_length is None:
        raise Unfit("past_present_share_buffer is set, but past_sequence_length is omitted")
    inputs = [q, k, v, bias, mask, score_bias, *caches, past_length, beams]
    parts.add(_MULTI_HEAD, *inputs, into=node.outputs, **_settings(node))


def _settings(node: Node) -> dict[str, Any]:
    keys = "num_heads scale mask_filter_value unidirectional do_rotary rotary_embedding_dim"
    return {key: node.attributes[key] for key in keys.split() if key in node.attributes}


def _grouped_types(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    _require(attributes, "num_heads", "kv_num_heads")
    query, _, _ = tensors(inputs, 0, 5, 6)
    return _result_types(query, size(query, 2) if inputs[1] else None, 4, 4, 4)


def _plain_cache(node: Node) -> str | None:
    if any(node.attributes.get(f"{name}_quant_type", "NONE") != "NONE" for name in "kv"):
        return "the CPU kernel does not take a quantised cache"
    if node.attributes.get("sliding_window_cache"):
        return "the CPU kernel does not take sliding_window_cache"
    return None


native(
    "com.microsoft.GroupQueryAttention",
    types=FLOAT32,
    widen=True,
    guard=_plain_cache,
    type_rule=_grouped_types,
)


@operator("com.microsoft.RotaryEmbedding", types=FLOAT32, widen=True, type_rule=like_first(1, 2, 3))
def lower_rotary(node: Node, emit: Emitter) -> None:
    """As in onnxruntime, `scale` and `is_packed_batching` do not change the result."""
    x, positions, cosines, sines = node.inputs[:4]
    attributes = {**node.attributes, "contrib": 1}
    emit.step("RotaryEmbedding", [x, cosines, sines, positions], node.outputs, attributes)


def _widths(columns: Dimension, attributes: Attributes) -> Sequence[int] | None:
    """How many of the weights' columns make Q, K and V, if that is known."""
    if widths := attributes.get("qkv_hidden_sizes"):
        if len(widths) != 3 or min(widths) <= 0:
            raise ValueError(f"qkv_hidden_sizes is {widths}, not three positive sizes")
    elif isinstance(columns, int):
        widths = [columns // 3] * 3
    if isinstance(columns, int) and sum(widths or ()) != columns:
        raise ValueError(f"the {columns} columns of the weights do not make Q, K and V")
    return widths or None


def _projecting_types(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    _require(attributes, "num_heads")
    x, weights = tensors(inputs, 0, 1)
    widths = _widths(size(weights, -1), attributes)
    return _result_types(x, widths[2] if widths else None, 5)


def _quantized_types(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    bias, _, _ = tensors(inputs, 2, 3, 4)
    return [TensorType(bias.element_type, t.shape) for t in _projecting_types(inputs, attributes)]


def _split(parts: Parts, value: Value | None, widths: Sequence[int] | None) -> list[Value | None]:
    """Cut the last axis in three."""
    if value is None:
        return [None] * 3
    if widths and value.constant is not None and value.constant.shape[-1:] == (sum(widths),):
        rows = value.constant.shape[:-1]

        def columns(start: int, end: int) -> Value:
            return parts.derived(value, (*rows, end - start), lambda array: array[..., start:end])

        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return [columns(*pair) for pair in bounds]
    pieces: list[Value | None] = [parts.value() for _ in range(3)]
    if widths:
        parts.add("Split", value, parts.constant(widths, ElementType.INT64), into=pieces, axis=-1)
    else:
        parts.add("Split", value, into=pieces, axis=-1, num_outputs=3)
    return pieces


def _widths_of(node: Node) -> Sequence[int] | None:
    weights = node.inputs[1]
    assert weights is not None
    return _widths(weights.shape[-1] if weights.shape else None, node.attributes)


def _attend(
    node: Node,
    parts: Parts,
    projections: Sequence[Value | None],
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    past_length: Value | None = None,
) -> None:
    if not node.attributes.get("past_present_share_buffer") or past is None:
        past_length = None
    elif past_length is None:
        raise Unfit("past_present_share_buffer is set, but past_sequence_length is omitted")
    inputs = [*projections, None, mask, bias, past, None, past_length]
    parts.add(_MULTI_HEAD, *inputs, into=node.outputs, stacked=1, **_settings(node))


@composite("com.microsoft.Attention", type_rule=_projecting_types, types=FLOAT32)
def projecting_attention(node: Node, parts: Parts) -> None:
    x, weights, bias, *others = map(node.input, range(7))
    widths, projections = _widths_of(node), []
    for matrix, row in zip(
        _split(parts, weights, widths), _split(parts, bias, widths), strict=True
    ):
        product = parts.add("MatMul", x, matrix)
        projections.append(parts.add("Add", product, row) if row else product)
    _attend(node, parts, projections, *others)


@composite(
    "com.microsoft.QAttention",
    type_rule=_quantized_types,
    types={ElementType.UINT8, ElementType.INT8},
)
def quantized_attention(node: Node, parts: Parts) -> None:
    x, weights, bias, x_scale, scales, mask, x_zero, zeros, past = map(node.input, range(9))
    sums = parts.value(ElementType.INT32)
    parts.add("MatMulInteger", x, weights, x_zero, zeros, into=[sums])
    product = parts.add("Cast", sums, to=node.writes[0].element_type, saturate=1, round_mode="up")
    joined = parts.add("Add", parts.add("Mul", product, parts.add("Mul", x_scale, scales)), bias)
    _attend(node, parts, _split(parts, joined, _widths_of(node)), mask, past)
