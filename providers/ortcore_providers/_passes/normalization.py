"""Layer and RMS normalisation. The norm is fused first, and then absorbs its scale and bias.

A fused node's scale and bias are constants with exactly the shape of the normalised axes.
"""

from __future__ import annotations

import math
from operator import methodcaller

import numpy as np

from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._operators.symbolic import static
from ortcore_providers._passes.driver import Replacement, RewriteContext, rewrite
from ortcore_providers._passes.matching import operand_orders

# The operators compute their statistics in float32, so float64 would lose precision.
_TYPES = (ElementType.FLOAT, ElementType.FLOAT16, ElementType.BFLOAT16)
_MAX_ONES = 1 << 20  # A scale of ones has to be stored, whatever size the model declares.


@rewrite("Div", "Mul")
def fuse_normalization(node: Node, context: RewriteContext) -> Replacement:
    """d / Sqrt(Mean(d * d) + e) -> RMSNormalization(d), or layer norm if d = x - Mean(x)."""
    for d, other in operand_orders(node):
        if node.op_type == "Div":
            variance = _under_root(other, context)
        else:
            variance = _under_inverse_root(other, context)
        if (found := _mean_square(variance, d, context)) is not None:
            break
    else:
        return None
    mean, epsilon = found
    count = _trailing_axes(mean, context)
    if count is None:
        return "the mean is not over the last axes with keepdims"
    if context.readers(d) == 2 and (centring := _centring(d, count, context)):
        x, centre = centring
        if context.readers(centre) == 1:
            return _unscaled_norm("LayerNormalization", x, node.writes[0], count, epsilon, context)
    return _unscaled_norm("RMSNormalization", d, node.writes[0], count, epsilon, context)


@rewrite("Add")
def fuse_tensorflow_layer_norm(node: Node, context: RewriteContext) -> Replacement:
    """x * k + (b - Mean(x) * k), where k = w / Sqrt(variance + e) -> LayerNormalization(x) * w + b.

    `absorb_scale_or_bias` then absorbs w and b.
    """
    for scaled, shift in operand_orders(node):
        multiply = context.private_producer(scaled, "Mul")
        difference = context.private_producer(shift, "Sub")
        offset = difference and context.private_producer(difference.inputs[1], "Mul")
        if multiply is None or difference is None or offset is None:
            continue
        for x, k in operand_orders(multiply):
            centre = next((other for other, own in operand_orders(offset) if own is k), None)
            factor = context.producer(k, "Mul") if context.readers(k) == 2 else None
            for inverse, w in (
                operand_orders(factor) if factor and context.readers(centre) == 2 else ()
            ):
                found = _mean_square(_under_inverse_root(inverse, context), None, context)
                count = found and _trailing_axes(found[0], context)
                square = found and context.producer(found[0].inputs[0])
                if not found or not count or not square or context.readers(square.reads[0]) != 1:
                    continue
                if _centring(square.reads[0], count, context) != (x, centre):
                    continue
                unit, weighted = context.new_value(x), context.new_value(x)
                norm = _unscaled_norm("LayerNormalization", x, unit, count, found[1], context)
                if isinstance(norm, Declined):
                    return norm
                bias = Node("Add", (weighted, difference.inputs[0]), node.outputs)
                return [norm, Node("Mul", (unit, w), (weighted,)), bias]
    return None


def _unscaled_norm(
    op_type: str, x: Value, y: Value, count: int, epsilon: float, context: RewriteContext
) -> Node | Declined:
    """Make a normalisation of the last `count` axes, with a scale of ones."""
    shape = static((context.shape(x) or (None,))[-count:])
    if shape is None or not 0 < math.prod(shape) <= _MAX_ONES:
        return "the normalised axes have no known, moderate size"
    if x.element_type is None or x.element_type not in _TYPES:
        return f"the element type is {x.element_type}"
    ones = context.new_constant(f"{x.name}.ones", np.ones(shape, x.element_type.dtype))
    attributes = {"axis": -count, "epsilon": epsilon, "stash_type": 1}
    return Node(op_type, (x, ones), (y,), attributes)


@rewrite("Mul", "Add")
def absorb_scale_or_bias(node: Node, context: RewriteContext) -> Replacement:
    """Norm(x, ones) * w -> Norm(x, w), and LayerNormalization(x, w) + b -> one node."""
    operators = ["LayerNormalization"] + ["RMSNormalization"] * (node.op_type == "Mul")
    for y, weight in operand_orders(node):
        norm = context.private_producer(y, *operators)
        if norm is None or norm.writes != (y,) or norm.input(2) or weight.constant is None:
            continue
        x, scale = norm.inputs[:2]
        sizes = context.shape(x)
        if sizes is None or scale is None or scale.constant is None:
            continue
        shape = scale.constant.shape
        if shape != sizes[norm.attributes["axis"] :]:
            continue
        padding = len(weight.constant.shape) - len(shape)
        if weight.constant.shape != (1,) * padding + shape or padding > len(sizes) - len(shape):
            return f"{weight.name!r} does not have the shape of the normalised axes"
        if padding:
            flat = DerivedConstant(
                weight.constant.element_type, shape, methodcaller("reshape", shape), [weight]
            )
            weight = flat.named(context.new_value(weight).name)
        if node.op_type == "Add":
            return Node(norm.op_type, (x, scale, weight), node.outputs, norm.attributes)
        if (scale.constant.numpy() == 1).all():
            return Node(norm.op_type, (x, weight), node.outputs, norm.attributes)
    return None


def _under_root(value: Value | None, context: RewriteContext) -> Value | None:
    """Return v, from sqrt(v)."""
    node = context.private_producer(value, "Sqrt", "Pow")
    if node is None or (node.op_type == "Pow" and _exponent(node, context) != 0.5):
        return None
    return node.inputs[0]


def _under_inverse_root(value: Value, context: RewriteContext) -> Value | None:
    """Return v, from 1 / sqrt(v)."""
    node = context.private_producer(value, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    if node.op_type == "Pow":
        return node.inputs[0] if _exponent(node, context) == -0.5 else None
    if node.op_type == "Div" and context.scalar(node.inputs[0], node.inputs[1]) != 1:
        return None
    return _under_root(node.inputs[-1], context)


def _exponent(power: Node, context: RewriteContext) -> float | None:
    return context.scalar(power.inputs[1], power.inputs[0])


def _mean_square(
    value: Value | None, d: Value | None, context: RewriteContext
) -> tuple[Node, float] | None:
    """Return the ReduceMean and e, from Mean(d * d) + e. If `d` is None, any value will do."""
    add = context.private_producer(value, "Add")
    for variance, addend in operand_orders(add):
        mean = context.private_producer(variance, "ReduceMean")
        square = mean and context.private_producer(mean.inputs[0], "Pow", "Mul")
        if mean is None or square is None or d not in (None, square.inputs[0]):
            continue
        base, other = square.inputs
        squares = other is base if square.op_type == "Mul" else _exponent(square, context) == 2
        if squares and (epsilon := context.scalar(addend, base)) is not None:
            return mean, epsilon
    return None


def _trailing_axes(mean: Node, context: RewriteContext) -> int | None:
    """Count the axes of a mean, if they are the last ones and are kept."""
    axes, shape = static(context.contents(mean.input(1))), context.shape(mean.inputs[0])
    if not axes or shape is None or len(axes) > len(shape) or not mean.attributes["keepdims"]:
        return None
    from_end = sorted(axis - len(shape) if axis >= 0 else axis for axis in axes)
    return len(axes) if from_end == list(range(-len(axes), 0)) else None


def _centring(d: Value, count: int, context: RewriteContext) -> tuple[Value, Value] | None:
    """Return x and its mean, from d = x - Mean(x)."""
    difference = context.producer(d, "Sub")
    for x, centre in operand_orders(difference):
        mean = context.producer(centre, "ReduceMean")
        if mean and mean.inputs[0] is x and _trailing_axes(mean, context) == count:
            return x, centre
    return None
