"""Conv and ConvTranspose, and what fuses with them.

One in float32 with constant weights becomes the node `ortcore_cpu.Conv`:

    y = activation(folds(convolve(x, weights) + bias) + residual)

Its inputs are x, the weights, the bias, the residual, and then the constants of its `folds`.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ortcore_cpu._activations import ACTIVATIONS, activation_attributes
from ortcore_cpu._filters import Fold, folded_bias, packed_weights, stays_in_range
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import fuse, operator
from ortcore_cpu._types import FLOAT32, FLOATS
from ortcore_providers import ElementType, Node, RewriteContext, Value, rewrite

CONV = "ortcore_cpu.Conv"
_WIDEST_PAD = 2**16
_MOST_FOLDS = 8  # Keeps the rewriting of a long chain linear.
# Winograd's filters are 1.8 times as large as the plain ones, and are kept beside them. So they are
# made only up to this many pairs of channels, which is 16 MiB for a layer.
_MOST_WINOGRAD_PAIRS = 512 * 512


@operator("Conv", "ConvTranspose", types=FLOATS, widen=True)
def lower_convolution(node: Node, emit: Emitter) -> None:
    if packed := _as_packed(node):
        emit.lower(packed)
    else:
        transposed = int(node.op_type == "ConvTranspose")
        emit.step("Conv", node.inputs, node.outputs, {**node.attributes, "transposed": transposed})


@operator(CONV, types=FLOAT32)
def lower_packed(node: Node, emit: Emitter) -> None:
    x, weights, bias, residual = map(node.input, range(4))
    assert weights is not None
    attributes = dict(node.attributes)
    folds = attributes.pop("folds")
    attributes["winograd"] = int(emit.context.optimize and _suits_winograd(node))
    settings = {key: attributes[key] for key in ("packed_shape", "group", "transposed", "winograd")}
    if folds:
        bias = folded_bias(bias, folds, _channels(node), emit)
    inputs = [x, packed_weights(weights, folds, settings, emit), bias, residual]
    emit.step("Conv", inputs, node.outputs, attributes)


def _suits_winograd(conv: Node) -> bool:
    """Whether to pack the filters for Winograd's method too.

    The native step still convolves directly if a tap is masked, or if the image is tiny.
    """
    attributes = conv.attributes
    outputs, inputs, *kernel = attributes["packed_shape"]
    steps = {1, *attributes.get("strides", ()), *attributes.get("dilations", ())}
    if kernel != [3, 3] or steps != {1} or attributes["group"] != 1 or attributes["transposed"]:
        return False
    # With fewer channels, the transforms would cost more than they save.
    return bool(min(inputs, outputs) >= 16 and inputs * outputs <= _MOST_WINOGRAD_PAIRS)


def _as_packed(node: Node) -> Node | None:
    weights, groups = node.input(1), node.attributes["group"]
    if weights is None or weights.constant is None or weights.element_type is not ElementType.FLOAT:
        return None
    shape = weights.constant.shape
    if not 3 <= len(shape) <= 5 or 0 in shape or groups < 1 or shape[0] % groups:
        return None
    transposed = int(node.op_type == "ConvTranspose")
    attributes = {**node.attributes, "transposed": transposed, "packed_shape": shape, "folds": ()}
    inputs = tuple(map(node.input, range(4)))
    return Node("Conv", inputs, node.outputs, attributes, "ortcore_cpu")


def _channels(conv: Node) -> int:
    shape, groups = conv.attributes["packed_shape"], conv.attributes["group"]
    return int(shape[1] * groups if conv.attributes["transposed"] else shape[0])


def _open(value: Value | None, context: RewriteContext) -> Node | None:
    """Return the convolution that writes `value`, for one reader, with no activation yet."""
    conv = context.private_producer(value, CONV)
    return None if conv is None or "activation" in conv.attributes else conv


def _extended(conv: Node, last: Node, **attributes: Any) -> Node:
    """Return `conv` with more attributes, writing what `last` wrote."""
    return dataclasses.replace(
        conv, outputs=last.outputs, attributes={**conv.attributes, **attributes}
    )


def _is_vector(value: Value | None, length: int) -> bool:
    return value is not None and value.constant is not None and value.constant.shape == (length,)


def _is_per_channel(value: Value | None, conv: Node) -> bool:
    rank = len(conv.attributes["packed_shape"])
    if value is None or value.constant is None or len(value.constant.shape) > rank:
        return False
    shape = (1,) * (rank - len(value.constant.shape)) + value.constant.shape
    return shape[1] in (1, _channels(conv)) and math.prod(shape) == shape[1]


def _folded(conv: Node, last: Node, fold: Fold) -> Node | None:
    folds, bias = conv.attributes["folds"], conv.input(2)
    if conv.input(3) is not None or len(folds) == _MOST_FOLDS:
        return None
    if bias is not None and not _is_vector(bias, _channels(conv)):
        return None
    if not stays_in_range(conv.reads[1], bias, (*folds, fold)):
        return None
    inputs = conv.inputs + fold.constants
    return dataclasses.replace(_extended(conv, last, folds=(*folds, fold)), inputs=inputs)


@rewrite("Conv", "ConvTranspose")
def pack_convolution(node: Node, context: RewriteContext) -> Node | None:
    return _as_packed(node)


@rewrite(CONV)
def absorb_padding(conv: Node, context: RewriteContext) -> Node | None:
    """Conv(Pad(x)) -> Conv(x) with more pads, if the Pad puts zeros around the spatial axes."""
    pad, attributes = context.producer(conv.inputs[0], "Pad"), conv.attributes
    if pad is None or pad.attributes["mode"] != "constant" or pad.input(3) is not None:
        return None
    if attributes["transposed"] or attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    if (fill := pad.input(2)) is not None and context.scalar(fill, pad.inputs[0]) != 0:
        return None
    rank, given = len(attributes["packed_shape"]), context.contents(pad.input(1)) or ()
    widths = [width for width in given if isinstance(width, int) and 0 <= width < _WIDEST_PAD]
    old = attributes.get("pads") or (0,) * (2 * rank - 4)
    if attributes["auto_pad"] == "VALID" and any(old):
        return None
    if not len(widths) == len(given) == len(old) + 4 == 2 * rank or min(old) < 0:
        return None
    if any(widths[:2] + widths[rank : rank + 2]):
        return None
    pads = tuple(a + b for a, b in zip(old, widths[2:rank] + widths[rank + 2 :], strict=True))
    return dataclasses.replace(
        _extended(conv, conv, pads=pads, auto_pad="NOTSET"),
        inputs=(pad.inputs[0], *conv.inputs[1:]),
    )


@rewrite("BatchNormalization")
def fold_batch_normalization(node: Node, context: RewriteContext) -> Node | None:
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w', b')."""
    conv = _open(node.inputs[0], context)
    if conv is None or node.attributes["training_mode"] or len(node.outputs) > 1:
        return None
    constants = tuple(v for v in node.inputs[1:] if v and _is_vector(v, _channels(conv)))
    if len(constants) != 4:
        return None
    return _folded(conv, node, Fold(node.op_type, constants, node.attributes["epsilon"]))


@rewrite("Add", "Sub", "Mul", "Div")
def fold_arithmetic(node: Node, context: RewriteContext) -> Node | None:
    """Conv(x, w, b) + c -> Conv(x, w', b'), where c is a constant by channel; likewise - * /."""
    orders = [node.inputs, node.inputs[::-1]] if node.op_type in ("Add", "Mul") else [node.inputs]
    for result, other in orders:
        conv = _open(result, context)
        if conv is None or other is None or other.constant is None:
            continue
        if not _is_per_channel(other, conv):
            continue
        return _folded(conv, node, Fold(node.op_type, (other,)))
    return None


@rewrite("Add", "Sum")
def absorb_residual(node: Node, context: RewriteContext) -> Node | None:
    """Conv(x) + z -> Conv(x) with z as its residual, unless z is known to broadcast."""
    if len(node.inputs) != 2 or node.inputs[0] is node.inputs[1]:
        return None
    for result, other in (node.inputs, node.inputs[::-1]):
        conv = _open(result, context)
        if conv is None or conv.input(3) is not None:
            continue
        ours, theirs = context.shape(result), context.shape(other)
        if theirs is not None and len(theirs) != len(conv.attributes["packed_shape"]):
            continue
        if any(
            (a == 1) != (b == 1) for a, b in zip((ours or ())[1:], (theirs or ())[1:], strict=False)
        ):
            continue
        inputs = (*conv.inputs[:3], other, *conv.inputs[4:])
        return dataclasses.replace(conv, inputs=inputs, outputs=node.outputs)
    return None


@rewrite(*ACTIVATIONS)
def activate_convolution(node: Node, context: RewriteContext) -> Node | None:
    """f(Conv(x)) -> Conv(x) with the activation f."""
    conv = _open(node.inputs[0], context)
    if conv is None or (activation := activation_attributes(node)) is None:
        return None
    return _extended(conv, node, **activation)


# After the shared rewrites, which make Gelu and Swish of plain arithmetic.
fuse(
    pack_convolution,
    absorb_padding,
    fold_batch_normalization,
    fold_arithmetic,
    absorb_residual,
    activate_convolution,
    stage=20,
)
