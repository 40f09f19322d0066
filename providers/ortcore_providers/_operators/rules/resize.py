"""Resize: the output's shape, and where each of its elements falls in the input."""

from __future__ import annotations

import math

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.rules.base import Resolved, Shape, axes_of, require, rule, sizes

# Coordinates are tabulated on the host, before the device has had its chance to refuse the size.
_MAX_SIZE = 1 << 27


@rule("Resize", resolved=[1, 2, 3])
def resize(
    node: Node,
    x: Shape,
    roi: Array | None = None,
    scales: Array | None = None,
    wanted: Array | None = None,
) -> Resolved:
    """Geometry: for every axis, (scale, the input coordinate of each output index)."""
    axes = axes_of(node.attributes.get("axes") or range(len(x)), len(x))
    mode = node.attributes["coordinate_transformation_mode"]
    bounds = [0.0] * len(axes) + [1.0] * len(axes)
    if mode == "tf_crop_and_resize":
        bounds = [] if roi is None else roi.ravel().tolist()
        require(
            len(bounds) == 2 * len(axes) and all(map(math.isfinite, bounds)),
            f"roi must be {2 * len(axes)} finite numbers",
        )
    geometry = {}
    targets = _targets(node, [x[axis] for axis in axes], scales, wanted)
    for index, (axis, (scale, size)) in enumerate(zip(axes, targets, strict=True)):
        require(x[axis] or not size, f"axis {axis} has no elements to sample")
        require(size <= _MAX_SIZE, f"axis {axis} would have {size} elements")
        start, end = bounds[index :: len(axes)]
        # Rounded, so that an exact tie between two neighbours stays one for the nearest modes.
        geometry[axis] = scale, _coordinates(mode, x[axis], size, scale, start, end).round(9)
    samples = tuple(
        geometry.get(axis) or (1.0, np.arange(size, dtype=np.float64))
        for axis, size in enumerate(x)
    )
    return [tuple(len(coordinates) for _, coordinates in samples)], samples


def _targets(
    node: Node, old: list[int], scales: Array | None, wanted: Array | None
) -> list[tuple[float, int]]:
    """Return the scale and the new size of each resized axis."""
    factors = [] if scales is None else scales.ravel().tolist()
    new = () if wanted is None else sizes(wanted, "sizes")
    require(bool(factors) != bool(new), "exactly one of scales and sizes must be given")
    require(len(factors or new) == len(old), f"scales or sizes must have {len(old)} numbers")
    if factors:
        require(all(0 < f < math.inf for f in factors), f"scales {factors} must be positive")
        # In float32, as the scales are: in float64, 10 * float32(0.7) rounds down to 6.
        return [(f, int(np.float32(f) * np.float32(n))) for f, n in zip(factors, old, strict=True)]
    factors = [after / before if before else 1.0 for before, after in zip(old, new, strict=True)]
    policy = node.attributes["keep_aspect_ratio_policy"]
    if policy == "stretch":
        return list(zip(factors, new, strict=True))
    require(policy in ("not_larger", "not_smaller"), f"the policy {policy!r} is unknown")
    scale = min(factors) if policy == "not_larger" else max(factors)
    return [(scale, math.floor(scale * size + 0.5)) for size in old]


def _coordinates(mode: str, old: int, new: int, scale: float, start: float, end: float) -> Array:
    index = np.arange(new, dtype=np.float64)
    if not new:
        return index
    match mode:
        case "half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (index + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5 if new > 1 else index
        case "tf_half_pixel_for_nn":
            return index if scale == 1 else (index + 0.5) / scale
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            if new == 1:
                return index + (start + end) / 2 * (old - 1)
            return start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
    raise ValueError(f"coordinate_transformation_mode {mode!r} is unknown")
