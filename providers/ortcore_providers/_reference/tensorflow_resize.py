"""Resize by tf_half_pixel_for_nn, which onnx.reference lacks, and to the nearest element."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.families.resize import sample

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def run(node: Node, x: Array, *operands: Array | None) -> Array:
    y = x
    for axis, (scale, positions) in enumerate(sample(node, x.shape, *operands)[1]):
        if node.attributes["mode"] == "nearest":
            sources = _ROUNDINGS[node.attributes["nearest_mode"]](positions)
            y = y.take(sources.astype(np.int64), axis, mode="clip")
        elif scale != 1:
            rows = np.moveaxis(y.astype(np.float64), axis, -1)
            y = np.moveaxis(_interpolate(node, rows, scale, positions), -1, axis)
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y


def _interpolate(node: Node, rows: Array, scale: float, positions: Array) -> Any:
    settings = node.attributes
    stretch = max(1 / scale, 1) if settings["antialias"] else 1
    radius = {"linear": 1, "cubic": 2}[settings["mode"]]
    reach = int(np.ceil(radius * stretch))
    sources = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d, a = np.abs(sources - positions[:, None]) / stretch, settings["cubic_coeff_a"]
    cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = np.where(d < radius, 1 - d if radius == 1 else cubic, 0)
    if settings["exclude_outside"]:
        weights *= (sources >= 0) & (sources < rows.shape[-1])
    return (rows.take(sources, -1, mode="clip") * weights).sum(-1) / weights.sum(-1)
