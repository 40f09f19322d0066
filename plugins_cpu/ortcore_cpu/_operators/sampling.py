"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cpu._table import numpy_kernel
from ortcore_cpu._types import FLOATS, NUMBERS
from ortcore_providers import Array

Taps = list[tuple[Array, Array]]
"""Along one axis: the pixels that each point reads, with their weights."""

_CUBIC_A = -0.75
_FAR = 2.0**40  # Outside any image, yet safe to turn into an index.


def _taps(points: Array, mode: str) -> Taps:
    points = np.nan_to_num(points, nan=-_FAR).clip(-_FAR, _FAR)
    if mode == "nearest":
        return [(np.rint(points).astype(np.int64), np.ones_like(points))]
    below = np.floor(points).astype(np.int64)
    if mode == "linear":
        return [(below, 1 - (points - below)), (below + 1, points - below)]
    if mode != "cubic":
        raise ValueError(f"mode is {mode!r}, but must be nearest, linear or cubic")
    taps = []
    for shift in (-1, 0, 1, 2):
        d = np.abs(points - below - shift)
        near = ((_CUBIC_A + 2) * d - _CUBIC_A - 3) * d * d + 1
        far = (((d - 5) * d + 8) * d - 4) * _CUBIC_A
        taps.append((below + shift, near if shift in (0, 1) else far))
    return taps


def _interpolate(image: Array, axes: Sequence[Taps]) -> Any:
    """Sample [channels, *sizes] at each point. Pixels outside the image count as zero."""
    flat = image.reshape(len(image), -1)
    total: Any = 0
    for corner in itertools.product(*axes):
        places: Any = 0
        weight: Any = 1
        inside: Any = True
        for (index, share), size in zip(corner, image.shape[1:], strict=True):
            inside = inside & (index >= 0) & (index < size)
            places, weight = places * size + index.clip(0, size - 1), weight * share
        total = total + np.where(inside, flat[:, places] * weight, 0)
    return total


def _pad(points: Array, size: int, padding: str, align_corners: int) -> Any:
    if padding == "zeros":
        return points
    if padding == "reflection":
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        folded = np.abs(points - start) % (2 * span) if span else 0 * points
        points = start + np.minimum(folded, 2 * span - folded)
    elif padding != "border":
        raise ValueError(f"padding_mode is {padding!r}, but must be zeros, border or reflection")
    return points.clip(0, size - 1)


@numpy_kernel("GridSample", types=NUMBERS, widen=True)
def grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int
) -> Array:
    sizes = x.shape[2:]
    if not sizes or grid.ndim != x.ndim or grid.shape[:: grid.ndim - 1] != (len(x), len(sizes)):
        raise ValueError("an input of [N, C, r sizes] takes a grid of [N, r sizes, r]")
    y = np.zeros((*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    for image, places, target in zip(x, grid, y, strict=True):
        axes = []
        for axis, size in enumerate(sizes):
            unit = places[..., -1 - axis] + 1
            points = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
            # A cubic's taps are padded one by one; for the others, padding the point is the same.
            if mode != "cubic":
                points = _pad(points, size, padding_mode, align_corners)
            axes.append(
                [
                    (_pad(index, size, padding_mode, align_corners).astype(np.int64), weight)
                    for index, weight in _taps(points, mode)
                ]
            )
        target[...] = _interpolate(image, axes) if image.size else 0
    return y


@numpy_kernel("DeformConv", types=FLOATS, widen=True)
def deformable_convolution(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Array:
    rank, kernel = x.ndim - 2, w.shape[2:]
    starts = window_positions(x.shape[2:], kernel, strides, pads, dilations)
    taps, sizes = math.prod(kernel), starts.shape[2:]
    if offset.shape != (len(x), offset_group * taps * rank, *sizes):
        raise ValueError(f"offset must be {[len(x), offset_group * taps * rank, *sizes]}")
    shifts = offset.reshape(len(x), offset_group, taps, rank, *sizes).swapaxes(2, 3)
    columns = np.empty((len(x), offset_group, x.shape[1] // offset_group, taps, *sizes), x.dtype)
    images = x.reshape(*columns.shape[:3], *x.shape[2:])
    for index in np.ndindex(columns.shape[:2]):
        axes = [_taps(points, "linear") for points in starts + shifts[index]]
        columns[index] = _interpolate(images[index], axes)
    if mask is not None:
        columns *= mask.reshape(len(x), offset_group, 1, taps, *sizes)
    filters = w.reshape(group, len(w) // group, -1)
    y = filters @ columns.reshape(len(x), group, filters.shape[2], math.prod(sizes))
    y = y.reshape(len(x), len(w), *sizes)
    return y if bias is None else y + bias.reshape(len(w), *[1] * rank)


def window_positions(
    image: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Array:
    """Return [axis, tap, *windows]: the pixel that each tap of each sliding window covers."""
    rank = len(image)
    ones = (1,) * rank
    strides, dilations, pads = strides or ones, dilations or ones, pads or (0,) * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(f"the kernel, strides, dilations and pads must be for {rank} axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("the kernel, strides and dilations must be positive, and no pad negative")
    corners = [
        np.arange(-pads[i], image[i] + pads[rank + i] - dilations[i] * (kernel[i] - 1), strides[i])
        for i in range(rank)
    ]
    taps = np.indices(kernel).reshape(rank, -1) * np.array(dilations)[:, None]
    return np.array(np.meshgrid(*corners, indexing="ij"))[:, None] + taps.reshape(rank, -1, *ones)  # type: ignore[no-any-return]


@numpy_kernel("RoiAlign", types=FLOATS, widen=True)
def roi_align(
    x: Array,
    rois: Array,
    batches: Array,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    if x.ndim != 4 or rois.shape != (batches.size, 4) or mode not in ("avg", "max"):
        raise ValueError("it takes [N, C, H, W], [R, 4], [R], and a mode of avg or max")
    if batches.size and batches.min() < 0:
        raise IndexError(f"batch index {batches.min()} is negative")
    centred = coordinate_transformation_mode == "half_pixel"
    cells = output_height, output_width
    y = np.zeros((len(rois), x.shape[1], *cells), x.dtype)
    for box, batch, target in zip(rois * spatial_scale - 0.5 * centred, batches, y, strict=True):
        axes = []
        for start, end, count, size in zip(box[1::-1], box[:1:-1], cells, x.shape[2:], strict=True):
            step = (end - start if centred else max(end - start, 1)) / count
            samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(step), 0)
            points = start + step * (
                np.arange(count)[:, None] + (np.arange(samples) + 0.5) / samples
            )
            near = (points >= -1) & (points <= size)
            axes.append([(i, w * near) for i, w in _taps(points.clip(0, size - 1), "linear")])
        rows = [(i[:, :, None, None], w[:, :, None, None]) for i, w in axes[0]]
        if not (rows[0][0].size and axes[1][0][0].size):
            continue
        if mode == "avg":
            target[...] = _interpolate(x[batch], [rows, axes[1]]).mean((2, 4))
        else:  # ONNX takes the largest of the weighted corners, not of the interpolated values.
            corners = [_interpolate(x[batch], [[a], [b]]) for a in rows for b in axes[1]]
            target[...] = np.max(corners, (0, 3, 5))
    return y
