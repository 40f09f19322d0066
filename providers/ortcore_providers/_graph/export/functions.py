"""Writes operators that an opset lacks as their definitions.

These are the operators that the shared rewrites make, and those that ONNX's function bodies use.
"""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export.downgrader import Downgrader, conversion
from ortcore_providers._graph.export.schemas import Inexpressible
from ortcore_providers._graph.graph import Value

_SWAP_HEADS = (0, 2, 1, 3)
_GELU_CUBIC = 0.044715


@conversion("CastLike", before=15)
def cast_like(node: Downgrader) -> None:
    node.become("Cast", node.inputs[0], to=int(node.element_type(1)))


@conversion("GreaterOrEqual", "LessOrEqual", before=12)
def or_equal(node: Downgrader) -> None:
    strict = node.add(node.op_type.removesuffix("OrEqual"), *node.inputs)
    node.become("Or", strict, node.add("Equal", *node.inputs))


@conversion("Swish", before=24)
def swish(node: Downgrader) -> None:
    x, alpha = node.required(0), node.attributes["alpha"]
    scaled = x if alpha == 1 else node.add("Mul", x, alpha)
    node.become("Mul", x, node.add("Sigmoid", scaled))


@conversion("Gelu", before=20)
def gelu(node: Downgrader) -> None:
    x = node.required(0)
    if node.attributes["approximate"] == "tanh":
        cube = node.add("Pow", x, 3)
        inner = node.add("Add", x, node.add("Mul", cube, _GELU_CUBIC))
        odd = node.add("Tanh", node.add("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        odd = node.add("Erf", node.add("Div", x, math.sqrt(2)))
    half = node.add("Mul", x, 0.5)
    node.become("Mul", half, node.add("Add", odd, 1))


@conversion("LayerNormalization", before=17)
@conversion("RMSNormalization", before=23)
def layer_normalization(node: Downgrader) -> None:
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
def group_normalization(node: Downgrader) -> None:
    """ONNX withdrew the earlier version, and its checker refuses it."""
    x = node.required(0)
    shape, groups = node.add("Shape", x), node.value(x.element_type, (None,) * 3)
    node.add("Reshape", x, [0, node.attributes["num_groups"], -1], into=groups)
    unit = node.add("Reshape", _normalized(node, groups, range(-1, 0), centre=True), shape)
    channels = node.add("Reshape", unit, [0, 0, -1])
    scale, bias = (node.add("Reshape", node.required(i), [-1, 1]) for i in (1, 2))
    node.become("Reshape", node.add("Add", node.add("Mul", channels, scale), bias), shape)


@conversion("ortcore.Attention")
def attention(node: Downgrader) -> None:
    """No other runtime knows this operator, and ONNX's own `Attention` differs from it."""
    q, k, v = map(node.required, range(3))
    if size := node.attributes["head_size"]:
        q, k = _split_heads(node, q, size), _split_heads(node, k, size)
        v = _split_heads(node, v, node.attributes["value_head_size"])
    # Scaling Q first keeps the scores within the range of float16.
    q = node.add("Mul", q, node.attributes["scale"])
    scores = node.add("MatMul", q, node.add("Transpose", k, perm=(0, 1, 3, 2)))
    if (mask := node.input(3)) is not None:
        scores = node.add("Add", scores, mask)
    weights = node.add("Softmax", scores, axis=-1)
    if node.attributes["zero_nan"]:
        weights = node.add("Where", node.add("IsNaN", weights), 0, weights)
    if not size:
        node.become("MatMul", weights, v)
        return
    heads = node.add("Transpose", node.add("MatMul", weights, v), perm=_SWAP_HEADS)
    node.become("Reshape", heads, [0, 0, -1])


@conversion("ortcore.GroupedAttention")
def grouped_attention(node: Downgrader) -> None:
    group = node.attributes.pop("group")
    for index in (1, 2):
        x = node.required(index)
        copies = node.add("Expand", node.add("Unsqueeze", x, [2]), [group, 1, 1])
        shape = node.add("Mul", node.add("Shape", x), [1, group, 1, 1])
        node.inputs[index] = node.add("Reshape", copies, shape, allowzero=1)
    node.become("ortcore.Attention", *node.inputs, **node.attributes)


@conversion("ortcore.RotateHalves")
def rotate_halves(node: Downgrader) -> None:
    x, cosines, sines = node.inputs
    if node.attributes.get("swapped"):
        x = node.add("Transpose", x, perm=_SWAP_HEADS)
    first, second = node.add_many(2, "Split", x, axis=3, num_outputs=2)
    rotated = node.add("Concat", node.add("Neg", second), first, axis=3)
    node.become("Add", node.add("Mul", x, cosines), node.add("Mul", rotated, sines))


def _split_heads(node: Downgrader, x: Value, size: int) -> Value:
    width = x.shape[-1] if x.shape else None
    heads = width // size if isinstance(width, int) and width else -1
    split = node.add("Reshape", x, [0, 0, heads, size])
    return node.add("Transpose", split, perm=_SWAP_HEADS)


def _normalized(node: Downgrader, x: Value, axes: range, *, centre: bool) -> Value:
    """Divide x by its root mean square over `axes`, computing in the node's `stash_type`."""
    own = node.element_type()
    stash = own if own is ElementType.DOUBLE else ElementType(node.attributes["stash_type"])
    x, reduced = node.cast(x, stash), node.constant(axes)
    if centre:
        mean = node.add("ReduceMean", x, reduced)
        x = node.add("Sub", x, mean, into=node.value(stash, x.shape))
    square = node.add("Pow", x, 2, into=node.value(stash, x.shape))
    variance = node.add("Add", node.add("ReduceMean", square, reduced), node.attributes["epsilon"])
    return node.cast(node.add("Div", x, node.add("Sqrt", variance)), own)
