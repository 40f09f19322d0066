"""Convolutions and pools."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.rules.base import Resolved, Shape, require, rule


@dataclass(frozen=True, slots=True)
class Window:
    """How a convolution or pool slides, by spatial axis, with `auto_pad` and defaults resolved.

    Output `i` reads inputs `i * stride - before + j * dilation`, for `j` in `range(kernel)`; in
    ConvTranspose, input `i` writes those outputs. Under `ceil_mode`, the last window may reach
    beyond `after`.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


def _attribute(node: Node, name: str, count: int, least: int) -> Shape:
    values = tuple(node.attributes.get(name) or (least,) * count)
    require(
        len(values) == count and min(values) >= least,
        f"{name} {list(values)} must be {count} numbers, each at least {least}",
    )
    return values


def _slide(node: Node, x: Shape, kernel: Shape, transposed: bool = False) -> tuple[Shape, Window]:
    """Return the output's spatial sizes, and the window."""
    rank, mode = len(x) - 2, node.attributes["auto_pad"] or "NOTSET"
    require(
        len(kernel) == rank > 0 and min(kernel) > 0,
        f"a kernel of shape {list(kernel)} does not suit an input of rank {len(x)}",
    )
    require(
        mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {mode!r} is unknown"
    )
    strides = _attribute(node, "strides", rank, 1)
    dilations = _attribute(node, "dilations", rank, 1)
    pads = _attribute(node, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * (2 * rank)
    fit = _scatter if transposed else _gather
    axes = [
        fit(node, i, x[2:], (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i::rank], mode)
        for i in range(rank)
    ]
    sizes, before, after = zip(*axes, strict=True)
    return sizes, Window(kernel, strides, dilations, before, after)


def _share(total: int, mode: str) -> tuple[int, int]:
    before = max(total, 0) // 2 if mode == "SAME_UPPER" else (max(total, 0) + 1) // 2
    return before, total - before


def _gather(
    node: Node, axis: int, spatial: Shape, span: int, stride: int, pads: Shape, mode: str
) -> tuple[int, int, int]:
    size, (before, after) = spatial[axis], pads
    if mode.startswith("SAME"):
        count = -(-size // stride)
        return count, *_share(max((count - 1) * stride + span - size, 0), mode)
    room = size + before + after - span
    count = room // stride + 1
    is_pool = node.op_type.endswith("Pool")
    # A pool keeps a window that overhangs the whole input by under a stride, as in onnxruntime.
    if node.attributes.get("ceil_mode") or (is_pool and room < 0):
        count = -(-room // stride) + 1
        if count > 0 and (count - 1) * stride >= size + before:
            count -= 1
    require(
        count >= (0 if is_pool else 1) or not size,
        f"a window of {span} does not fit in axis {axis + 2}",
    )
    return max(count, 0), before, after


def _scatter(
    node: Node, axis: int, spatial: Shape, span: int, stride: int, pads: Shape, mode: str
) -> tuple[int, int, int]:
    size, rank = spatial[axis], len(spatial)
    full = (size - 1) * stride + span + _attribute(node, "output_padding", rank, 0)[axis]
    if wanted := node.attributes.get("output_shape"):
        require(len(wanted) in (rank, rank + 2), f"output_shape must have {rank} sizes")
        pads = _share(full - wanted[axis - rank], mode)
    elif mode.startswith("SAME"):
        pads = _share(full - size * stride, mode)
    require(full > sum(pads), f"the output would have no elements along axis {axis + 2}")
    return full - sum(pads), pads[0], pads[1]


@rule("Conv ConvTranspose")
def conv(node: Node, x: Shape, w: Shape, bias: Shape | None = None) -> Resolved:
    groups, transposed = node.attributes["group"], node.op_type == "ConvTranspose"
    require(len(x) == len(w) >= 3, "the input and the weight must have one rank, of at least 3")
    require(groups > 0 and w[0] % groups == 0, f"{w[0]} filters cannot form {groups} groups")
    taken, made = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    require(x[1] == taken, f"the input has {x[1]} channels, but the weight takes {taken}")
    require(bias in (None, (made,)), f"the bias must have shape [{made}]")
    declared = tuple(node.attributes.get("kernel_shape") or w[2:])
    require(declared == w[2:], f"kernel_shape {list(declared)} is not the weight's")
    sizes, window = _slide(node, x, w[2:], transposed)
    return [(x[0], made, *sizes)], window


@rule("AveragePool LpPool MaxPool", required_outputs=1, fixed_outputs=[1])
def pool(node: Node, x: Shape) -> Resolved:
    sizes, window = _slide(node, x, tuple(node.attributes["kernel_shape"]))
    axes = zip(x[2:], window.before, window.after, window.kernel, window.dilations, strict=True)
    # Taps that lie beyond the padding in every window are cut off, so that none counts them.
    kernel = tuple(min(k, max(-(-(a + size + b) // d), 1)) for size, a, b, k, d in axes)
    return [x[:2] + sizes] * 2, replace(window, kernel=kernel)


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(node: Node, x: Shape) -> Resolved:
    """Geometry: the reduced axes, as for a reduction."""
    require(len(x) >= 2, "the input must have at least two axes")
    return [x[:2] + (1,) * (len(x) - 2)], tuple(range(2, len(x)))
