"""Conv and ConvTranspose, and what fuses with them.

A float32 convolution with constant weights becomes the node `ortcore_cpu.Conv`:

    y = activation(convolve(x, weights) + bias + residual)

Its inputs are x, the weights, the bias and the residual.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32, FLOATS
from ortcore_providers import Array, ElementType, Epilogue, Node, RewriteContext, Value, rewrite

_CONV = "ortcore_cpu.Conv"
_RESIDUAL = 3
_LAYOUT_VERSION = 3  # Keys cached filters. Raise it whenever math/filters.cpp changes the layout.
# Winograd's filters are 1.8 times as large as the plain ones, and are kept beside them. So they are
# made only up to this many pairs of channels, which is 16 MiB for a layer.
_MAX_WINOGRAD_PAIRS = 512 * 512


@operator("Conv", "ConvTranspose", types=FLOATS, widen=True)
def lower_convolution(node: Node, emit: Emitter) -> None:
    if packed := _as_packed(node):
        emit.lower(packed)
    else:
        transposed = int(node.op_type == "ConvTranspose")
        emit.step("Conv", node.inputs, node.outputs, {**node.attributes, "transposed": transposed})


@operator(_CONV, types=FLOAT32)
def lower_packed(node: Node, emit: Emitter) -> None:
    x, weights, bias, residual = node.inputs
    assert weights is not None
    attributes = {
        **node.attributes,
        "winograd": int(emit.context.optimize and _suits_winograd(node)),
    }
    settings = {key: attributes[key] for key in ("packed_shape", "group", "transposed", "winograd")}
    inputs = [x, _packed_filters(weights, settings, emit), bias, residual]
    emit.step("Conv", inputs, node.outputs, attributes)


def _packed_filters(weights: Value, settings: dict[str, Any], emit: Emitter) -> Value:
    """`settings` are those of the helper `pack_filters`, and name all that the layout needs."""
    threads = emit.context.threads

    def pack(sources: Sequence[Array], target: Array) -> None:
        filters = np.require(sources[0], requirements=["C", "ALIGNED"])
        _native.call_helper("pack_filters", [filters, target], {**settings, "threads": threads})

    layout = f"filters v{_LAYOUT_VERSION} for {_native.instruction_set()} {settings}"
    nbytes = _native.call_helper("pack_filters", [], settings)
    return emit.packed([weights], layout, nbytes, pack, ElementType.FLOAT)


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
    return bool(min(inputs, outputs) >= 16 and inputs * outputs <= _MAX_WINOGRAD_PAIRS)


def _as_packed(node: Node) -> Node | None:
    weights, groups = node.input(1), node.attributes["group"]
    if weights is None or weights.constant is None or weights.element_type is not ElementType.FLOAT:
        return None
    shape = weights.constant.shape
    if not 3 <= len(shape) <= 5 or 0 in shape or groups < 1 or shape[0] % groups:
        return None
    transposed = int(node.op_type == "ConvTranspose")
    attributes = {**node.attributes, "transposed": transposed, "packed_shape": shape}
    inputs = tuple(map(node.input, range(4)))
    return Node("Conv", inputs, node.outputs, attributes, "ortcore_cpu")


@rewrite("Conv", "ConvTranspose")
def pack_convolution(node: Node, context: RewriteContext) -> Node | None:
    """A float32 convolution with constant weights -> `ortcore_cpu.Conv`."""
    return _as_packed(node)


def _addend_input(conv: Node, addend: Value, context: RewriteContext) -> int | None:
    """An addend becomes the residual, unless it is known to broadcast."""
    ours, theirs = context.shape(conv.outputs[0]), context.shape(addend)
    if theirs is not None and len(theirs) != len(conv.attributes["packed_shape"]):
        return None
    sizes = zip((ours or ())[1:], (theirs or ())[1:], strict=False)
    return None if any((a == 1) != (b == 1) for a, b in sizes) else _RESIDUAL


EPILOGUE = Epilogue([_CONV], ACTIVATIONS, activation_attributes, _addend_input)
