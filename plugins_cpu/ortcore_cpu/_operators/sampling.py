"""GridSample and DeformConv, which interpolate between an image's pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import FLOATS, NUMBERS
from ortcore_providers import Array, ElementType, Node

Taps = list[tuple[Array, Array]]
"""Along one axis: the pixels that each point reads, with their weights."""

_FAR = 2.0**40  # Outside any image, yet safe to turn into an index.


def _taps(points: Array) -> Taps:
    points = np.nan_to_num(points, nan=-_FAR).clip(-_FAR, _FAR)
    below = np.floor(points).astype(np.int64)
    return [(below, 1 - (points - below)), (below + 1, points - below)]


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


@operator("GridSample", types=NUMBERS, widen=True)
def grid_sample(node: Node, emit: Emitter) -> None:
    """Integers are sampled in float64, and truncated."""
    given = node.reads[0].element_type
    working = ElementType.FLOAT if given is ElementType.FLOAT else ElementType.DOUBLE
    y = node.writes[0] if given is working else emit.temporary(working)
    inputs = [x and emit.cast(x, working) for x in node.inputs]
    emit.step(node.op_type, inputs, [y], node.attributes)
    if given is not working:
        emit.step("Cast", [y], node.outputs, {"to": given})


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
    starts = _window_positions(x.shape[2:], kernel, strides, pads, dilations)
    taps, sizes = math.prod(kernel), starts.shape[2:]
    if offset.shape != (len(x), offset_group * taps * rank, *sizes):
        raise ValueError(f"offset must be {[len(x), offset_group * taps * rank, *sizes]}")
    shifts = offset.reshape(len(x), offset_group, taps, rank, *sizes).swapaxes(2, 3)
    columns = np.empty((len(x), offset_group, x.shape[1] // offset_group, taps, *sizes), x.dtype)
    images = x.reshape(*columns.shape[:3], *x.shape[2:])
    for index in np.ndindex(columns.shape[:2]):
        axes = [_taps(points) for points in starts + shifts[index]]
        columns[index] = _interpolate(images[index], axes)
    if mask is not None:
        columns *= mask.reshape(len(x), offset_group, 1, taps, *sizes)
    filters = w.reshape(group, len(w) // group, -1)
    y = filters @ columns.reshape(len(x), group, filters.shape[2], math.prod(sizes))
    y = y.reshape(len(x), len(w), *sizes)
    return y if bias is None else y + bias.reshape(len(w), *[1] * rank)


def _window_positions(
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
