"""Cubic GridSample with border padding. onnx.reference clamps the point instead of its 4 taps."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node

_A = -0.75  # The cubic convolution kernel's parameter, as in PyTorch and onnxruntime.


def run(node: Node, x: Array, grid: Array) -> Array:
    if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ValueError("the grid needs the input's rank and batch, and one number per axis")
    axes = []
    for size, unit in zip(
        x.shape[2:], np.moveaxis(grid.astype(np.float64), -1, 0)[::-1], strict=True
    ):
        if node.attributes["align_corners"]:
            point = (unit + 1) / 2 * (size - 1)
        else:
            point = ((unit + 1) * size - 1) / 2
        taps = [np.floor(point) + offset for offset in (-1, 0, 1, 2)]
        axes.append(
            [(np.fmin(np.fmax(t, 0), size - 1).astype(int), _weight(point - t)) for t in taps]
        )
    batch = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
    channels_last = np.moveaxis(x.astype(np.float64), 1, -1)
    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for corner in itertools.product(*axes):
        positions, weights = zip(*corner, strict=True)
        y += channels_last[batch, *positions] * np.prod(weights, 0)[..., None]
    return np.moveaxis(y, -1, 1)


def _weight(distance: Array) -> Any:
    d = np.abs(distance)
    return np.where(d <= 1, ((_A + 2) * d - (_A + 3)) * d * d + 1, _A * (((d - 5) * d + 8) * d - 4))
