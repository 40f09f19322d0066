"""Convolutions and pools."""

from __future__ import annotations

import dataclasses

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import Window
from ortcore_providers._operators.rule import Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import (
    Disputed,
    Shape,
    may_divide,
    may_equal,
    may_reach,
    static,
    symbols,
)

FAMILY = Family()
_PADDING_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _attribute(node: Node, name: str, count: int, least: int) -> Shape:
    values = tuple(node.attributes.get(name) or (least,) * count)
    require(
        len(values) == count and min(values) >= least,
        f"{name} {list(values)} must be {count} numbers, each at least {least}",
    )
    return values


def _slide(node: Node, x: Shape, kernel: Shape, transposed: bool = False) -> tuple[Shape, Window]:
    """Return the output's spatial sizes, and the window."""
    rank, mode = len(x) - 2, node.attributes.get("auto_pad") or "NOTSET"
    require(
        len(kernel) == rank > 0 and all(may_reach(size, 1) for size in kernel),
        f"a kernel of shape {list(kernel)} does not suit an input of rank {len(x)}",
    )
    require_at_run(mode in _PADDING_MODES, f"auto_pad {mode!r} is unknown")
    strides = _attribute(node, "strides", rank, 1)
    dilations = _attribute(node, "dilations", rank, 1)
    pads = _attribute(node, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * (2 * rank)
    fit = _scatter if transposed else _gather
    axes = [
        fit(node, i, x[2:], (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i::rank], mode)
        if static([x[2 + i], kernel[i]])
        else symbols(3)
        for i in range(rank)
    ]
    sizes, before, after = zip(*axes, strict=True)
    return sizes, Window(kernel, strides, dilations, before, after)


def _share(total: int, mode: str) -> tuple[int, int]:
    """Divide the padding of one axis between its two ends."""
    before = max(total, 0) // 2 if mode == "SAME_UPPER" else (max(total, 0) + 1) // 2
    return before, total - before


def _gather(
    node: Node, axis: int, spatial: Shape, span: int, stride: int, pads: Shape, mode: str
) -> Shape:
    """Return the output's size along one axis of a convolution or pool, and the padding."""
    size, (before, after) = spatial[axis], pads
    is_pool = node.op_type.endswith("Pool")
    if mode.startswith("SAME"):
        count = -(-size // stride)
        # onnxruntime's pools leave the dilations out of this padding.
        if is_pool and set(node.attributes.get("dilations") or (1,)) != {1}:
            count = Disputed(count)
        return count, *_share(max((count - 1) * stride + span - size, 0), mode)
    room = size + before + after - span
    count = room // stride + 1
    # A pool keeps a window that overhangs the whole input by under a stride, as in onnxruntime.
    if node.attributes.get("ceil_mode") or (is_pool and room < 0):
        count = -(-room // stride) + 1
        if count > 0 and (count - 1) * stride >= size + before:
            count -= 1
    require_at_run(
        count >= (0 if is_pool else 1) or not size,
        f"a window of {span} does not fit in axis {axis + 2}",
    )
    return Disputed(max(count, 0)) if room < 0 or not size else count, before, after


def _scatter(
    node: Node, axis: int, spatial: Shape, span: int, stride: int, pads: Shape, mode: str
) -> Shape:
    """Return the output's size along one axis of a transposed convolution, and the padding."""
    size, rank = spatial[axis], len(spatial)
    full = (size - 1) * stride + span + _attribute(node, "output_padding", rank, 0)[axis]
    if wanted := node.attributes.get("output_shape"):
        require_at_run(len(wanted) in (rank, rank + 2), f"output_shape must have {rank} sizes")
        pads = _share(full - wanted[axis - rank], mode)
    elif mode.startswith("SAME"):
        pads = _share(full - size * stride, mode)
    count = full - sum(pads)
    require_at_run(count > 0, f"the output would have no elements along axis {axis + 2}")
    # Under SAME, ONNX's own inference adds `output_padding` to this.
    return Disputed(count) if mode.startswith("SAME") else count, *pads


@FAMILY.rule("Conv ConvTranspose")
def conv(node: Node, x: Shape, w: Shape, bias: Shape | None = None) -> Resolved:
    groups, transposed = node.attributes.get("group", 1), node.op_type == "ConvTranspose"
    require(len(x) == len(w) >= 3, "the input and the weight must have one rank, of at least 3")
    require(groups > 0, f"the channels cannot form {groups} groups")
    require_at_run(may_divide(groups, w[0]), f"{w[0]} filters cannot form {groups} groups")
    taken, made = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    fits = may_equal(x[1], taken)
    require_at_run(fits, f"the input has {x[1]} channels, but the weight takes {taken}")
    check.shape(bias, (made,), "the bias", at_run=True)
    kernel = tuple(node.attributes.get("kernel_shape") or w[2:])
    sizes, window = _slide(node, x, kernel, transposed)
    fits = all(map(may_equal, kernel, w[2:]))
    require_at_run(fits, f"kernel_shape {list(kernel)} is not the weight's")
    return [(x[0], made, *sizes)], window


@FAMILY.rule("ConvInteger", types=[ElementType.INT32], partial=True)
@FAMILY.rule("QLinearConv", types=[7], partial=True)
def integer_conv(node: Node, *operands: Shape) -> Resolved:
    return conv(node, operands[0], operands[1 if node.op_type == "ConvInteger" else 3])


@FAMILY.rule("DeformConv", partial=True)
def deformable_conv(node: Node, x: Shape, w: Shape, *_: Shape | None) -> Resolved:
    return conv(node, x, w)


@FAMILY.rule("CausalConvWithState")
def causal_conv(
    node: Node, x: Shape, w: Shape, bias: Shape | None = None, past: Shape | None = None
) -> Resolved:
    x, taps = check.rank(x, 3, "the input"), check.rank(w, 3, "the weight")[2]
    dilation = node.attributes["dilation"]
    require(dilation > 0 and may_reach(taps, 1), "the dilation and the kernel must be at least 1")
    state = (*x[:2], (taps - 1) * dilation)
    check.shape(w, (x[1], 1, taps), "the weight")
    check.shape(bias, x[1:2], "the bias")
    check.shape(past, state, "past_state")
    return [x, state], None


@FAMILY.rule(
    "AveragePool LpPool MaxPool",
    types=[0, ElementType.INT64],
    required_outputs=1,
    fixed_outputs=[1],
)
def pool(node: Node, x: Shape) -> Resolved:
    kernel = tuple(node.attributes["kernel_shape"])
    sizes, window = _slide(node, x, kernel)
    if static(x[2:]):
        axes = zip(x[2:], window.before, window.after, kernel, window.dilations, strict=True)
        # Taps that lie beyond the padding in every window are cut off, so that none counts them.
        kernel = tuple(min(k, max(-(-(a + size + b) // d), 1)) for size, a, b, k, d in axes)
    return [x[:2] + sizes] * 2, dataclasses.replace(window, kernel=kernel)


@FAMILY.rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(node: Node, x: Shape) -> Resolved:
    require_at_run(len(x) >= 2, "the input must have at least two axes")
    return [x[:2] + (1,) * (len(x) - 2)], tuple(range(2, len(x)))


@FAMILY.rule("MaxUnpool", host=[2], partial=True)
def unpool(node: Node, x: Shape, indices: Shape, shape: Array | None = None) -> Resolved:
    if shape is not None:
        return [check.sizes(shape, "output_shape", len(x))], None
    return [x[:2] + _slide(node, x, node.attributes["kernel_shape"], transposed=True)[0]], None
