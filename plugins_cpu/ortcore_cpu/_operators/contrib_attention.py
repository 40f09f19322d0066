"""onnxruntime's attention operators, and its rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ortcore_cpu._caches import past_at
from ortcore_cpu._composites import composite, shared
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import DerivedConstant, ElementType, Node, NodeBuilder, Value

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"


native(_MULTI_HEAD, types=FLOAT32, widen=True, stored=past_at(6, 7), in_place={1: 6, 2: 7})
shared("DecoderMaskedMultiHeadAttention", FLOAT32, stored=past_at(5, 6))


def _settings(node: Node) -> dict[str, Any]:
    keys = "num_heads scale mask_filter_value unidirectional do_rotary rotary_embedding_dim"
    return {key: node.attributes[key] for key in keys.split() if key in node.attributes}


native(
    "com.microsoft.GroupQueryAttention",
    types=FLOAT32,
    widen=True,
    stored=past_at(3, 4),
    in_place={1: 3, 2: 4},
)


@operator("com.microsoft.RotaryEmbedding", types=FLOAT32, widen=True)
def lower_rotary(node: Node, emit: Emitter) -> None:
    """As in onnxruntime, `scale` and `is_packed_batching` do not change the result."""
    x, positions, cosines, sines = node.inputs[:4]
    attributes = {**node.attributes, "contrib": 1}
    emit.step("RotaryEmbedding", [x, cosines, sines, positions], node.outputs, attributes)


native("com.microsoft.MRotaryEmbedding", types=FLOAT32, widen=True)


def _split(
    build: NodeBuilder, value: Value | None, widths: Sequence[int] | None
) -> Sequence[Value | None]:
    """Split the last axis into Q, K and V."""
    if value is None:
        return [None] * 3
    if widths and (whole := value.constant) and whole.shape[-1:] == (sum(widths),):

        def columns(start: int, end: int) -> Value:
            shape = (*whole.shape[:-1], end - start)
            part = DerivedConstant(whole.element_type, shape, lambda x: x[..., start:end], [value])
            return part.named(build.new_name("columns"))

        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return [columns(*pair) for pair in bounds]
    if widths:
        return build.add_many(3, "Split", value, widths, axis=-1)
    return build.add_many(3, "Split", value, axis=-1, num_outputs=3)


def _widths_of(node: Node) -> Sequence[int] | None:
    """How many of the weights' columns make Q, K and V, if that is known."""
    weights = node.inputs[1]
    assert weights is not None
    columns = weights.shape[-1] if weights.shape else None
    even = [columns // 3] * 3 if isinstance(columns, int) else None
    return node.attributes.get("qkv_hidden_sizes") or even


def _attend(
    node: Node,
    build: NodeBuilder,
    projections: Sequence[Value | None],
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    past_length: Value | None = None,
) -> None:
    if not node.attributes.get("past_present_share_buffer") or past is None:
        past_length = None
    elif past_length is None:
        raise ValueError("past_present_share_buffer is set, but past_sequence_length is omitted")
    inputs = [*projections, None, mask, bias, past, None, past_length]
    build.become(_MULTI_HEAD, *inputs, stacked=1, **_settings(node))


@composite("com.microsoft.Attention", types=FLOAT32, stored=past_at(4))
def projecting_attention(node: Node, build: NodeBuilder) -> None:
    x, weights, bias, *others = map(node.input, range(7))
    widths, projections = _widths_of(node), []
    for matrix, row in zip(
        _split(build, weights, widths), _split(build, bias, widths), strict=True
    ):
        projected = build.add("MatMul", x, matrix)
        projections.append(build.add("Add", projected, row) if row else projected)
    _attend(node, build, projections, *others)


@composite("com.microsoft.QAttention", types={ElementType.UINT8, ElementType.INT8})
def quantized_attention(node: Node, build: NodeBuilder) -> None:
    x, weights, bias, x_scale, scales, mask, x_zero, zeros, past = map(node.input, range(9))
    sums = build.add("MatMulInteger", x, weights, x_zero, zeros, into=ElementType.INT32)
    projected = build.cast(sums, build.element_type(2))
    joined = build.add("Add", build.add("Mul", projected, build.add("Mul", x_scale, scales)), bias)
    _attend(node, build, _split(build, joined, _widths_of(node)), mask, past)
