"""Resize: the output's shape, and where each of its elements falls in the input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import AxisSamples
from ortcore_providers._operators.rule import Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import UNKNOWN, Disputed, Shape, Size, Symbol, static

FAMILY = Family()
# Coordinates are tabulated on the host, before the device has had its chance to refuse the size.
_MAX_SIZE = 1 << 27


@FAMILY.rule("Resize", resolved=[1, 2, 3])
def resize(
    node: Node,
    x: Shape,
    roi: Array | None = None,
    scales: Array | None = None,
    wanted: Array | None = None,
) -> Resolved:
    """The geometry is the scale of each resized axis, from which `sample` goes on."""
    axes = check.axes(node.attributes.get("axes") or range(len(x)), len(x))
    targets = _targets(node, [x[axis] for axis in axes], scales, wanted)
    shape, factors = list(x), {}
    for axis, (scale, size) in zip(axes, targets, strict=True):
        factors[axis], shape[axis] = scale, size
    return [tuple(shape)], factors


def _targets(node: Node, old: list[Any], scales: Array | None, wanted: Array | None) -> Shape:
    """Return the scale and the new size of each resized axis."""
    unknown = tuple((None, Symbol()) for _ in old)
    new = () if wanted is None or wanted is UNKNOWN else check.sizes(wanted, "sizes")
    if not new and (scales is UNKNOWN or wanted is UNKNOWN):
        return unknown
    factors = [] if scales is None or scales is UNKNOWN else scales.ravel().tolist()
    require(bool(factors) != bool(new), "exactly one of scales and sizes must be given")
    require(len(factors or new) == len(old), f"scales or sizes must have {len(old)} numbers")
    if factors:
        if isinstance(factors[0], Symbol):
            return unknown
        require_at_run(all(0 < f < math.inf for f in factors), f"scales {factors} must be positive")
        return tuple((f, _scaled(node, size, f)) for f, size in zip(factors, old, strict=True))
    policy = node.attributes["keep_aspect_ratio_policy"]
    require(policy in ("stretch", "not_larger", "not_smaller"), f"the policy {policy!r} is unknown")
    if static([*old, *new]) is None:
        return tuple((None, size) for size in new) if policy == "stretch" else unknown
    factors = [after / before if before else 1.0 for before, after in zip(old, new, strict=True)]
    if policy == "stretch":
        return tuple(zip(factors, new, strict=True))
    scale = min(factors) if policy == "not_larger" else max(factors)
    return tuple((scale, _rounded(scale * size)) for size in old)


def _scaled(node: Node, size: Size, scale: float) -> Size:
    # ONNX scales the cropped size, and onnxruntime the whole one.
    crops = node.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if isinstance(size, Symbol):
        return size if scale == 1 and not crops else Symbol()
    # It is in float32, as the scales are. In float64, 10 * float32(0.7) would round down to 6.
    require_at_run(size * scale < 2**63, f"a size of {size} cannot be scaled by {scale}")
    single = int(np.float32(size) * np.float32(scale))
    return single if single == int(size * scale) and not crops else Disputed(single)


def _rounded(size: float) -> int:
    """Round half up. Near a tie, the result depends on the precision that a runtime works in."""
    result = math.floor(size + 0.5)
    return Disputed(result) if abs(size % 1 - 0.5) < size * 1e-6 else result


@FAMILY.kernel_rule("Resize")
def sample(node: Node, x: Shape, roi: Array | None = None, *others: Array | None) -> Resolved:
    (shape,), scales = resize(node, x, roi, *others)
    mode, count = node.attributes["coordinate_transformation_mode"], len(scales)
    bounds = [0.0] * count + [1.0] * count
    if mode == "tf_crop_and_resize":
        bounds = [] if roi is None else roi.ravel().tolist()
        is_valid = len(bounds) == 2 * count and all(map(math.isfinite, bounds))
        require_at_run(is_valid, f"roi must be {2 * count} finite numbers")
    samples = {}
    for index, (axis, scale) in enumerate(scales.items()):
        require_at_run(x[axis] or not shape[axis], f"axis {axis} has no elements to sample")
        require_at_run(shape[axis] <= _MAX_SIZE, f"axis {axis} would have {shape[axis]} elements")
        start, end = bounds[index::count]
        coordinates = _coordinates(mode, x[axis], shape[axis], scale, start, end)
        # They are rounded, so that an exact tie between two neighbours stays a tie.
        samples[axis] = AxisSamples(scale, coordinates.round(9))
    return [shape], tuple(
        samples.get(axis) or AxisSamples(1.0, np.arange(size, dtype=np.float64))
        for axis, size in enumerate(x)
    )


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
