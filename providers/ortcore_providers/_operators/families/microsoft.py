"""onnxruntime's own operators, in the domain `com.microsoft`.

They have no schemas here, so each rule says which inputs and attributes it cannot do without.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.families import images, indexing, matmul, movement, windows
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Shape,
    Size,
    Symbol,
    broadcast,
    may_equal,
    size_at,
    symbols,
)

FAMILY = Family("com.microsoft.")
_FLOAT, _INT32, _UINT8 = ElementType.FLOAT, ElementType.INT32, ElementType.UINT8
# With any of these attributes, CausalConvWithState's shapes are left to the provider.
_SLICED_STATE = {"input_channels", "state_channels_last", "state_length"}


def _rule(
    names: str,
    *required: int,
    counts: str = "",
    validate: Callable[[Node], None] | None = None,
    **fields: Any,
) -> Callable[[Callable[..., Resolved]], Callable[..., Resolved]]:
    """Register a rule that needs input 0, the `required` inputs, and the positive `counts`."""

    def validate_all(node: Node) -> None:
        for name in counts.split():
            given = node.attributes.get(name)
            require(
                isinstance(given, int) and given > 0, f"{name} is {given}, not a positive integer"
            )
        for index in (0, *required):
            value = node.input(index)
            kind = value.type if value else "omitted"
            require(value and value.element_type, f"input {index} must be a tensor, but is {kind}")
        if validate is not None:
            validate(node)

    return FAMILY.rule(names, validate=validate_all, partial=True, **fields)


def _like(x: Shape) -> Shape:
    """Return a shape that has only its rank in common with x."""
    return UNKNOWN if x is UNKNOWN else symbols(len(x))


def _hash_type(node: Node) -> list[ElementType]:
    return [ElementType.UINT32 if node.attributes.get("positive", 1) else _INT32]


@_rule("FastGelu Gelu Inverse QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QuickGelu Trilu")
@_rule("BiasGelu BiasSoftmax", 1)
@_rule("RotaryEmbedding", 1, 2, 3)
@_rule("MoE", 1, 2, 4)
@_rule("QMoE", 1, 2, 5)
@_rule("QuantizeLinear", 1, types=[(2, _UINT8)])
@_rule("DequantizeLinear", types=[1])
@_rule("MurmurHash3", types=_hash_type)
def same_shape(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    return [x], None


@_rule(
    "SkipLayerNormalization SkipSimplifiedLayerNormalization", 1, 2, types=[0, _FLOAT, _FLOAT, 0]
)
def skip_layer_norm(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    return [x, _like(x), _like(x), x], None


@_rule("EmbedLayerNormalization", 3, 5, 6, types=[2, _INT32, 2])
@_rule("QEmbedLayerNormalization", 2, 3, 5, 6, 8, 9, 11, 12, types=[_FLOAT, _INT32, _FLOAT])
def embed(node: Node, ids: Shape, segments: Shape | None, words: Shape, *_: Any) -> Resolved:
    y = (*check.rank(ids, 2, "input_ids"), size_at(words, 1))
    return [y, y[:1], y], None


def _attended(query: Shape, width: Size, *ranks: int) -> Resolved:
    """Return the output's shape, and then shapes of which only the ranks are known."""
    return [(size_at(query, 0), size_at(query, 1), width), *map(symbols, ranks)], None


@_rule("DecoderMaskedMultiHeadAttention MultiHeadAttention", counts="num_heads")
def multi_head_attention(node: Node, q: Shape, k: Any = None, v: Any = None, *_: Any) -> Resolved:
    is_joined = isinstance(v, tuple) and len(v) == 3
    return _attended(q, v[2] if is_joined else Symbol(), 4, 4, 4)


def _grouped_types(node: Node) -> list[ElementType]:
    plain = node.reads[0].element_type
    assert plain is not None
    if node.attributes.get("k_quant_type", "NONE") == "NONE":
        return [plain]
    cache = _UINT8 if node.attributes.get("kv_cache_bit_width") == 4 else ElementType.INT8
    return [plain, cache, cache, plain]


@_rule("GroupQueryAttention", 5, 6, counts="num_heads kv_num_heads", types=_grouped_types)
def grouped_attention(node: Node, q: Shape, k: Shape | None, *_: Shape | None) -> Resolved:
    return _attended(q, Symbol() if k is None else size_at(q, 2), 4, 4, 4)


def _three_widths(node: Node) -> None:
    widths = node.attributes.get("qkv_hidden_sizes") or (1, 1, 1)
    is_valid = isinstance(widths, tuple) and len(widths) == 3 and min(widths) > 0
    require(is_valid, f"qkv_hidden_sizes is {widths}, not three positive sizes")


@_rule("Attention", 1, counts="num_heads", validate=_three_widths)
@_rule("QAttention", 1, 3, 4, counts="num_heads", validate=_three_widths, types=[2])
def projecting_attention(node: Node, x: Shape, weights: Shape, *_: Shape | None) -> Resolved:
    columns = size_at(weights, -1)
    widths = node.attributes.get("qkv_hidden_sizes") or [columns // 3] * 3
    fits = may_equal(sum(widths), columns)
    require(fits, f"the {columns} columns of the weights do not make Q, K and V")
    return _attended(x, widths[2], 5)


def _three_sections(node: Node) -> None:
    sections = node.attributes.get("mrope_section")
    is_valid = isinstance(sections, tuple) and len(sections) == 3 and min(sections) >= 0
    require(is_valid, f"mrope_section is {sections}, not three sizes")
    layout = node.attributes.get("mrope_layout", 0)
    require(layout in (0, 1), f"mrope_layout is {layout}, not 0 or 1")


_rule("MRotaryEmbedding", 1, 2, 3, validate=_three_sections)(same_shape)


@_rule("LinearAttention", 1, 2, counts="q_num_heads kv_num_heads", types=[0, (3, 0)])
def linear_attention(node: Node, q: Shape, k: Shape, v: Shape, *_: Shape | None) -> Resolved:
    queries, heads = node.attributes["q_num_heads"], node.attributes["kv_num_heads"]
    q, width = check.rank(q, 3, "the query"), check.rank(v, 3, "the value")[2] // heads
    state = q[0], heads, q[2] // queries, width
    return [(*q[:2], max(queries, heads) * width), _state_window(node) + state], None


@_rule("CausalConvWithState", 1)
def causal_conv(node: Node, x: Shape, w: Shape, *_: Shape | None) -> Resolved:
    if x is UNKNOWN or node.attributes.keys() & _SLICED_STATE or len(x) < 3:
        return [_like(x), UNKNOWN, UNKNOWN], None
    kept = (size_at(w, -1) - 1) * node.attributes.get("dilation", 1)
    state = (x[0], kept, *x[2:]) if node.attributes.get("channels_last") else (*x[:-1], kept)
    return [x, _state_window(node) + state, symbols(3)], None


def _state_window(node: Node) -> Shape:
    """Return the leading axis that a state has if it keeps its last few values."""
    return (window,) if (window := node.attributes.get("state_window")) else ()


def _has_rates(node: Node) -> None:
    require(node.input(3) or not any(node.outputs[1:]), "the output beta needs the input b")


@_rule("LinearAttentionGate", 1, 2, validate=_has_rates)
def attention_gates(node: Node, a: Shape, bias: Shape, scale: Shape, b: Any = None) -> Resolved:
    for vector in (bias, scale):
        check.shape(vector, (size_at(a, -1),), "each of dt_bias and decay_scale")
    if a is not UNKNOWN:
        check.shape(b, a, "b")
    return [a, a], None


_rule("GatedRMSNorm", 1, 2)(same_shape)


@_rule("GatedAdd", 1, 2)
def gated_add(node: Node, x: Shape, y: Shape, gate: Shape, weight: Any = None) -> Resolved:
    if x is not UNKNOWN:
        check.shape(y, x, "Y")
        check.shape(gate, (*x[:-1], 1 if weight is None else size_at(weight, 0)), "the gate")
    return [x], None


def _sums_type(node: Node) -> list[ElementType]:
    a, b = (value and value.element_type for value in node.inputs[:2])
    are_shorts = {a, b} <= {ElementType.INT16, ElementType.UINT16}
    require(are_shorts, f"A is {a} and B is {b}, but each must be int16 or uint16")
    return [_INT32 if ElementType.INT16 in (a, b) else ElementType.UINT32]


_rule("DynamicQuantizeMatMul", 1, types=[_FLOAT])(matmul.matmul)
_rule("MatMulIntegerToFloat", 1, types=[2])(matmul.matmul)
_rule("MatMulInteger16", 1, types=_sums_type)(matmul.matmul)
_rule("FusedGemm", 1)(matmul.gemm)


@_rule("FusedMatMul TransposeMatMul", 1)
def fused_matmul(node: Node, a: Shape, b: Shape) -> Resolved:
    def arranged(x: Shape, name: str) -> Shape:
        if node.attributes.get(f"transBatch{name}") and len(x) > 2:
            x = (*x[1:-1], x[0], x[-1])
        return x[:-2] + x[-2:][::-1] if node.attributes.get(f"trans{name}") else x

    return matmul.matmul(node, arranged(a, "A"), arranged(b, "B"))


@_rule("QGemm", 3, types=[(8, _FLOAT)])
def quantized_gemm(node: Node, *operands: Shape) -> Resolved:
    return matmul.gemm(node, symbols(2) if operands[0] is UNKNOWN else operands[0], operands[3])


def _four_bit_format(node: Node) -> None:
    weights = node.input(1)
    are_bytes = weights is not None and weights.element_type is _UINT8
    is_valid = node.attributes.get("quant_type") in (0, 1) and are_bytes
    require(is_valid, "it takes a quant_type of 0 (FP4) or 1 (NF4), and weights of uint8")


@_rule("MatMulNBits")
@_rule("MatMulBnb4", 1, 2, counts="K N block_size", validate=_four_bit_format)
def block_matmul(node: Node, a: Shape, *_: Shape | None) -> Resolved:
    width = node.attributes["N" if node.attributes.get("transB", 1) else "K"]
    return [(*a[:-1], width) if a else UNKNOWN], None


@_rule("GatherBlockQuantized", 1, types=[2])
def gather_blocks(node: Node, data: Shape, indices: Shape, *_: Shape | None) -> Resolved:
    return [symbols(len(data) + len(indices) - 1)], None


@_rule("FusedConv", 1)
def fused_conv(node: Node, x: Shape, w: Shape, bias: Any = None, residual: Any = None) -> Resolved:
    (y,), _ = windows.conv(node, x, w, bias)
    return [_like(y) if residual is UNKNOWN else broadcast(y, residual or ())], None


@_rule("NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool")
@_rule("QLinearConv", *range(1, 7), types=[7])
def same_rank(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    return [_like(x)], None


@_rule("ConvTransposeWithDynamicPads", 1)
def transposed_conv(node: Node, x: Shape, w: Shape, *_: Shape | None) -> Resolved:
    return [_like(w)], None


def _has_kernel(node: Node) -> None:
    require(node.attributes.get("kernel_shape"), "kernel_shape is missing")


@_rule("MaxpoolWithMask", 1, validate=_has_kernel)
def masked_pool(node: Node, x: Shape, mask: Shape) -> Resolved:
    return [(size_at(x, 0), size_at(x, 1), *_like(node.attributes["kernel_shape"]))], None


@_rule("QLinearAdd QLinearMul", 1, 3, 4, 6)
def quantized_binary(node: Node, *operands: Shape) -> Resolved:
    return [broadcast(operands[0], operands[3])], None


@_rule("QLinearWhere", 4, types=[1])
def quantized_where(node: Node, *operands: Shape) -> Resolved:
    return [broadcast(operands[0], operands[1], operands[4])], None


@_rule("QLinearConcat", types=[1])
def quantized_concat(node: Node, *operands: Shape) -> Resolved:
    return movement.concat(node, *operands[2::3])


@_rule("DynamicQuantizeLSTM", 2, types=[_FLOAT])
def quantized_lstm(node: Node, x: Shape, w: Shape | None, r: Shape, *_: Shape | None) -> Resolved:
    state = size_at(r, 0), size_at(x, 1), size_at(r, 1)
    return [(size_at(x, 0), *state), state, state], None


_rule("GatherND", 1)(indexing.gather_nd)
_rule("GridSample", 1)(images.grid_sample)
_rule("Pad", 1)(same_rank)


@_rule("ExpandDims", 1)
@_rule("Tokenizer", types=[ElementType.STRING])
def one_more_axis(node: Node, x: Shape, *_: Shape) -> Resolved:
    return [(*(x if node.op_type == "Tokenizer" else _like(x)), Symbol())], None


@_rule("Range", 1)
@_rule("Unique", types=[0, ElementType.INT64])
def vectors(node: Node, *_: Shape | None) -> Resolved:
    return [symbols(1) for _ in node.outputs], None


@_rule("CDist", 1)
@_rule("WordConvEmbedding", 2, 3, types=[1])
def row_pairs(node: Node, a: Shape, b: Shape, *_: Shape) -> Resolved:
    return [(size_at(a, 0), size_at(b, 0))], None


@_rule("CropAndResize", 1, 2, 3)
def crops(node: Node, x: Shape, boxes: Shape, *_: Shape) -> Resolved:
    return [(size_at(boxes, 0), size_at(x, 1), *symbols(2))], None
