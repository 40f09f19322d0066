"""ConvTranspose. onnx.reference fails on most groups, and on an output_shape that crops."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node


def run(node: Node, x: Array, w: Array, bias: Array | None = None) -> Array:
    """Add each kernel element's share into an uncropped result, in float64, and then crop it."""
    settings, rank, groups = node.attributes, x.ndim - 2, node.attributes["group"]
    strides = settings.get("strides") or (1,) * rank
    dilations = settings.get("dilations") or (1,) * rank
    extra = settings.get("output_padding") or (0,) * rank
    axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, extra, strict=True))
    full = [(n - 1) * stride + (k - 1) * dilation + 1 + e for n, k, stride, dilation, e in axes]
    crops = _crops(node, full, [n * stride for n, _, stride, _, _ in axes])

    grouped = x.astype(np.float64).reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    kernels = w.astype(np.float64).reshape(groups, x.shape[1] // groups, *w.shape[1:])
    sizes = [max(size, crop.stop) for size, crop in zip(full, crops, strict=True)]
    y = np.zeros((len(x), groups, w.shape[1], *sizes))
    for offsets in np.ndindex(w.shape[2:]):
        targets: list[Any] = [
            slice(offset * dilation, offset * dilation + (n - 1) * stride + 1, stride)
            for offset, (n, _, stride, dilation, _) in zip(offsets, axes, strict=True)
        ]
        y[..., *targets] += np.einsum("bgc...,gcm->bgm...", grouped, kernels[..., *offsets])
    result: Array = y.reshape(len(x), groups * w.shape[1], *sizes)[..., *crops]
    return result if bias is None else result + bias.astype(np.float64).reshape(-1, *[1] * rank)


def _crops(node: Node, full: list[int], same: list[int]) -> list[Any]:
    """Return the slice of each axis that is kept. It may reach past the end."""
    rank, mode = len(full), node.attributes["auto_pad"]
    wanted = node.attributes.get("output_shape", ())[-rank:]
    if not wanted and mode in ("SAME_UPPER", "SAME_LOWER"):
        wanted = list(map(min, same, full))
    if wanted:
        excess = [max(0, size - length) for size, length in zip(full, wanted, strict=True)]
        starts = [(total + (mode != "SAME_UPPER")) // 2 for total in excess]
    else:
        pads = node.attributes.get("pads") or (0,) * 2 * rank
        starts = list(pads[:rank])
        wanted = [size - a - b for size, a, b in zip(full, starts, pads[rank:], strict=True)]
    if min(*starts, *wanted) < 0:
        raise ValueError(f"the pads {starts} or the output size {list(wanted)} is negative")
    return [slice(start, start + length) for start, length in zip(starts, wanted, strict=True)]
