"""The com.microsoft operators over windows of their input that have no standard counterpart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortcore_cpu._table import numpy_kernel
from ortcore_cpu._types import FLOAT32, FLOATS
from ortcore_providers import Array, ElementType


def _coordinates(start: Any, end: Any, count: int, length: int) -> tuple[Array, Array]:
    """Return where a box's samples lie along one axis, and which of them are inside the image."""
    if count == 1:
        points = np.array([(start + end) / 2 * (length - 1)])
    else:
        step = (end - start) * (length - 1) / (count - 1)
        points = start * (length - 1) + np.arange(count, dtype=start.dtype) * step
        points[-1] = end * (length - 1)  # Rounding must not push an edge out of the image.
    inside = (points >= 0) & (points <= length - 1)
    return points[inside], inside


def _sampled(image: Array, points: Array, axis: int, mode: str) -> Any:
    below = np.floor(points)
    if mode == "nearest":
        return image.take((below + (points - below >= 0.5)).astype(np.intp), axis)
    low, high = (image.take(index.astype(np.intp), axis) for index in (below, np.ceil(points)))
    return low + (high - low) * (points - below).reshape(-1, *[1] * (image.ndim - axis - 1))


@numpy_kernel("com.microsoft.CropAndResize", types=FLOATS, widen=True)
def crop_and_resize(
    x: Array,
    boxes: Array,
    items: Array,
    crop_size: Array,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0,
) -> Array:
    """As in TensorFlow: each box is [y1, x1, y2, x2], where 0 and 1 are the outermost pixels."""
    if (mode := mode.lower()) not in ("bilinear", "nearest"):
        raise ValueError(f"mode is {mode!r}, but must be bilinear or nearest")
    if x.ndim != 4 or items.ndim != 1 or boxes.shape != (len(items), 4):
        raise ValueError("it takes X of [N, C, H, W], rois of [R, 4] and batch_indices of [R]")
    if crop_size.shape != (2,) or crop_size.min() < 1:
        raise ValueError(f"crop_size is {crop_size.tolist()}, but must be two positive sizes")
    height, width = crop_size.tolist()
    y = np.full((len(boxes), x.shape[1], height, width), extrapolation_value, x.dtype)
    for crop, item, (top, left, bottom, right) in zip(y, items, boxes, strict=True):
        if not 0 <= item < len(x):
            raise ValueError(f"batch index {item} is out of range for a batch of {len(x)}")
        rows, rows_inside = _coordinates(top, bottom, height, x.shape[2])
        columns, columns_inside = _coordinates(left, right, width, x.shape[3])
        samples = _sampled(_sampled(x[item], rows, 1, mode), columns, 2, mode)
        crop[:, *np.ix_(rows_inside, columns_inside)] = samples
    return y


@numpy_kernel("com.microsoft.MaxpoolWithMask", types=FLOAT32)
def max_pool_with_mask(
    x: Array,
    mask: Array,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **_: Any,
) -> Any:
    """Each row of a window ends at its first masked element. An empty one gives the lowest float.

    As in onnxruntime, the first element of an image of two or more axes is never masked.
    """
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if x.ndim != rank + 2 or mask.shape[2:] != x.shape[2:]:
        raise ValueError(f"X and the mask must have {rank + 2} axes, and the same spatial sizes")
    if len(strides) != rank or len(pads) != 2 * rank or min(*kernel_shape, *strides) < 1:
        raise ValueError(f"it takes {rank} positive sizes and strides, and {2 * rank} pads")
    margins = [(0, 0), (0, 0)]
    for axis, (kernel, stride) in enumerate(zip(kernel_shape, strides, strict=True)):
        if auto_pad.startswith("SAME"):
            total = max(kernel - 1 - (x.shape[axis + 2] - 1) % stride, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            margins.append((before, total - before))
        else:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            # As in MaxPool, a window is kept if it overhangs the whole input by under a stride.
            overhang = kernel - (before + x.shape[axis + 2] + after)
            margins.append((before, after + (overhang if 0 < overhang < stride else 0)))

    def windows(array: Array, padding: Any) -> Any:
        padded = np.pad(array, margins, constant_values=padding)
        every: Any = sliding_window_view
        view = every(padded, kernel_shape, tuple(range(2, x.ndim)))
        return view[:, :, *(slice(None, None, stride) for stride in strides)]

    kept = mask != 0
    if rank > 1:
        kept[:, :, *[slice(1)] * rank] = True
    lowest = np.finfo(np.float32).min
    counted = np.logical_and.accumulate(windows(kept, True), -1)
    return np.fmax.reduce(windows(x, lowest), tuple(range(-rank, 0)), where=counted, initial=lowest)


@numpy_kernel("com.microsoft.WordConvEmbedding", types={ElementType.INT32})
def embed_words(words: Array, filters: Array, bias: Array, table: Array, **_: int) -> Any:
    """Convolve each word's character embeddings, and take the largest tanh of each filter.

    Character 0 is padding, and a word that starts with it gives zeros.
    """
    if words.ndim != 2 or table.ndim != 2 or filters.shape[1::2] != (1, table.shape[1]):
        raise ValueError(
            "it takes words of [S, L], filters of [M, 1, width, E] and embeddings of [V, E]"
        )
    if words.size and not 0 <= words.min() <= words.max() < len(table):
        raise ValueError(f"each character must be from 0 to {len(table) - 1}")
    width = filters.shape[2]
    windows = sliding_window_view(table[words], width, 1)
    features = np.tanh(np.tensordot(windows, filters[:, 0], ((3, 2), (1, 2))) + bias)
    last_starts = np.maximum((words > 0).sum(1) - width, 0)
    counted = np.arange(features.shape[1]) <= last_starts[:, None]
    return np.where(words[:, :1] > 0, features.max(1, where=counted[..., None], initial=-1), 0)
