"""Operators on boxes and windows of an image."""

from __future__ import annotations

import importlib.util
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cpu._composites import add_lowering, composite
from ortcore_cpu._table import native, numpy_kernel
from ortcore_cpu._types import FLOAT32, FLOATS, NUMBERS
from ortcore_providers import Array, Node

native("NonMaxSuppression", types=FLOAT32)
native("RoiAlign", types=FLOATS, widen=True)
composite("Col2Im", types=NUMBERS)(add_lowering)


@numpy_kernel("MaxRoiPool", types=FLOATS, widen=True)
def roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float) -> Array:
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2:
        raise ValueError(
            "it takes [N, C, H, W], regions of [R, 5], and a pooled_shape of two sizes"
        )
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)

    def cells(start: float, end: float, count: int) -> list[slice]:
        first, last = (int(each + math.copysign(0.5, each)) for each in (start, end))
        step = np.float32(max(last - first + 1, 1)) / count
        return [
            slice(max(first + math.floor(i * step), 0), max(first + math.ceil((i + 1) * step), 0))
            for i in range(count)
        ]

    for (batch, *box), target in zip(rois, y, strict=True):
        if not 0 <= batch < len(x):
            raise IndexError(f"batch index {batch} is out of range for {len(x)} images")
        left, top, right, bottom = (edge * spatial_scale for edge in box)
        for i, rows in enumerate(cells(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(cells(left, right, pooled_shape[1])):
                if (cell := x[int(batch), :, rows, columns]).size:
                    target[:, i, j] = cell.max((1, 2))
    return y


@numpy_kernel("MaxUnpool")
def unpool(
    x: Array,
    indices: Array,
    shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    rank = len(kernel_shape)
    if x.ndim != rank + 2 or indices.shape != x.shape:
        raise ValueError(f"it takes values and indices of one shape, with {rank + 2} axes")
    padding = np.reshape(pads or (0,) * 2 * rank, (2, rank)).sum(0)
    sizes = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - padding
    y = np.zeros((*x.shape[:2], *sizes) if shape is None else shape, x.dtype)
    if indices.size and indices.min() < 0:
        raise IndexError(f"index {indices.min()} is negative")
    y.reshape(-1)[indices] = x
    return y


def _needs_pillow(node: Node) -> str | None:
    return None if importlib.util.find_spec("PIL") else "it needs Pillow: pip install pillow"


@numpy_kernel("ImageDecoder", guard=_needs_pillow)
def decode(stream: Array, *, pixel_format: str) -> Any:
    from PIL import Image

    if pixel_format not in ("RGB", "BGR", "Grayscale"):
        raise ValueError(f"pixel_format is {pixel_format!r}, but must be RGB, BGR or Grayscale")
    # Only the formats that ONNX lists: some of Pillow's others run programs.
    formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "WEBP", "PNG", "PPM")
    with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
        if pixel_format == "Grayscale":
            return np.asarray(image.convert("L"))[..., None]
        return np.asarray(image.convert("RGB"))[..., :: 1 if pixel_format == "RGB" else -1]
