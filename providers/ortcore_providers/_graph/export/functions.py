"""Operators that an opset lacks, written as their definitions.

These are the ones that the standard rewrites make, and those that ONNX's function bodies lean on.
"""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export.draft import Draft, conversion
from ortcore_providers._graph.export.schemas import Inexpressible
from ortcore_providers._graph.graph import Value

_SWAP_HEADS = (0, 2, 1, 3)
_GELU_CUBIC = 0.044715


@conversion("CastLike", before=15)
def cast_like(node: Draft) -> None:
    node.become("Cast", node.inputs[0], to=int(node.element_type(1)))


@conversion("GreaterOrEqual", "LessOrEqual", before=12)
def or_equal(node: Draft) -> None:
    a, b = node.required(0), node.required(1)
    strict, equal = (
        node.add(op_type, a, b, out=node.value(ElementType.BOOL))
        for op_type in (node.op_type.removesuffix("OrEqual"), "Equal")
    )
    node.become("Or", strict, equal)


@conversion("Swish", before=24)
def swish(node: Draft) -> None:
    x, alpha = node.required(0), node.attributes["alpha"]
    scaled = x if alpha == 1 else node.add("Mul", x, _number(node, alpha))
    node.become("Mul", x, node.add("Sigmoid", scaled))


@conversion("Gelu", before=20)
def gelu(node: Draft) -> None:
    x = node.required(0)
    if node.attributes["approximate"] == "tanh":
        cube = node.add("Pow", x, _number(node, 3))
        inner = node.add("Add", x, node.add("Mul", cube, _number(node, _GELU_CUBIC)))
        odd = node.add("Tanh", node.add("Mul", inner, _number(node, math.sqrt(2 / math.pi))))
    else:
        odd = node.add("Erf", node.add("Div", x, _number(node, math.sqrt(2))))
    half = node.add("Mul", x, _number(node, 0.5))
    node.become("Mul", half, node.add("Add", odd, _number(node, 1)))


@conversion("LayerNormalization", before=17)
@conversion("RMSNormalization", before=23)
def layer_normalization(node: Draft) -> None:
    if any(node.outputs[1:]):
        raise Inexpressible("it has no LayerNormalization, whose statistics are outputs here")
    axis = node.attributes["axis"]
    axes = range(axis if axis < 0 else axis - node.rank(), 0)
    unit = _normalized(node, node.required(0), axes, centre=node.op_type == "LayerNormalization")
    unit = node.cast(unit, node.element_type(1))
    if (bias := node.input(2)) is None:
        node.become("Mul", unit, node.inputs[1])
    else:
        node.become("Add", node.add("Mul", unit, node.inputs[1]), bias)


@conversion("GroupNormalization", before=21)
def group_normalization(node: Draft) -> None:
    """ONNX withdrew the earlier version, and its checker refuses it."""
    x = node.required(0)
    shape, groups = node.shape_of(x), node.value(x.element_type, (None,) * 3)
    node.add("Reshape", x, node.constant([0, node.attributes["num_groups"], -1]), out=groups)
    unit = node.add("Reshape", _normalized(node, groups, range(-1, 0), centre=True), shape)
    channels = node.add("Reshape", unit, node.constant([0, 0, -1]))
    scale, bias = (node.add("Reshape", node.required(i), node.constant([-1, 1])) for i in (1, 2))
    node.become("Reshape", node.add("Add", node.add("Mul", channels, scale), bias), shape)


@conversion("ortcore.Attention")
def attention(node: Draft) -> None:
    """No other runtime knows this operator, and ONNX's own `Attention` differs from it."""
    q, k, v = map(node.required, range(3))
    if size := node.attributes["head_size"]:
        q, k = _split_heads(node, q, size), _split_heads(node, k, size)
        v = _split_heads(node, v, node.attributes["value_head_size"])
    # Scaling Q first keeps the scores within the range of float16.
    q = node.add("Mul", q, _number(node, node.attributes["scale"]))
    scores = node.add("MatMul", q, node.add("Transpose", k, perm=(0, 1, 3, 2)))
    if (mask := node.input(3)) is not None:
        scores = node.add("Add", scores, mask)
    weights = node.add("Softmax", scores, axis=-1)
    if node.attributes["zero_nan"]:
        is_nan = node.add("IsNaN", weights, out=node.value(ElementType.BOOL))
        zero = _number(node, 0)
        weights = node.add("Where", is_nan, zero, weights, out=node.value(zero.element_type))
    if not size:
        node.become("MatMul", weights, v)
        return
    heads = node.add("Transpose", node.add("MatMul", weights, v), perm=_SWAP_HEADS)
    node.become("Reshape", heads, node.constant([0, 0, -1]))


def _split_heads(node: Draft, x: Value, size: int) -> Value:
    width = x.shape[-1] if x.shape else None
    heads = width // size if isinstance(width, int) and width else -1
    split = node.add("Reshape", x, node.constant([0, 0, heads, size]))
    return node.add("Transpose", split, perm=_SWAP_HEADS)


def _normalized(node: Draft, x: Value, axes: range, *, centre: bool) -> Value:
    """Divide x by its root mean square over `axes`, computing in the node's `stash_type`."""
    own = node.element_type()
    stash = own if own is ElementType.DOUBLE else ElementType(node.attributes["stash_type"])
    x, reduced = node.cast(x, stash), node.constant(axes)
    if centre:
        mean = node.add("ReduceMean", x, reduced)
        x = node.add("Sub", x, mean, out=node.value(stash, x.shape))
    square = node.add("Pow", x, node.constant(2, stash), out=node.value(stash, x.shape))
    epsilon = node.constant(node.attributes["epsilon"], stash)
    variance = node.add("Add", node.add("ReduceMean", square, reduced), epsilon)
    return node.cast(node.add("Div", x, node.add("Sqrt", variance)), own)


def _number(node: Draft, number: float) -> Value:
    return node.constant(number, node.element_type())
