"""Operators that move, select or generate elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_providers import (
    Array,
    Axis,
    AxisPadding,
    AxisSamples,
    Diagonal,
    Node,
    SliceRanges,
    SplitPoints,
)
from ortcore_providers._simulated.launch import EVERYTHING, NUMBERS, STORED, Op, operation

operation("Transpose", dtypes=STORED)(lambda op, x: x.transpose(op.geometry))
operation("Concat", dtypes=STORED)(lambda op, *parts: np.concatenate(parts, op.geometry))
operation("Expand", dtypes=STORED)(lambda op, x: x)
operation("Tile", dtypes=EVERYTHING)(lambda op, x: np.tile(x, op.geometry))
operation("ConstantOfShape", dtypes=EVERYTHING)(lambda op: op.geometry)
operation("Range", dtypes=NUMBERS)(
    lambda op: op.geometry.start + op.geometry.delta * np.arange(*op.shape)
)


@operation("Split", dtypes=EVERYTHING)
def split(op: Op[SplitPoints], x: Array) -> list[Array | None]:
    axis, starts = op.geometry
    return [
        None if shape is None else x.take(np.arange(start, start + shape[axis]), axis)
        for start, shape in zip(starts, op.shapes, strict=True)
    ]


@operation("Slice", dtypes=STORED)
def slice_(op: Op[SliceRanges], x: Array) -> Any:
    return x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in op.geometry)]


@operation("Gather", dtypes=STORED)
def gather(op: Op[Axis], x: Array, indices: Array) -> Any:
    return x.take(indices, op.geometry)


@operation("GatherElements", dtypes=EVERYTHING)
def gather_elements(op: Op[Axis], x: Array, indices: Array) -> Any:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[op.geometry] = indices
    return x[tuple(index)]


_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _unknown_reduction(node: Node) -> str | None:
    name = node.attributes["reduction"]
    return None if name in ("none", "mean", *_COMBINE) else f"the reduction {name!r} is unknown"


@operation("ScatterElements", dtypes=EVERYTHING, decline=_unknown_reduction)
def scatter_elements(op: Op[Axis], x: Array, indices: Array, updates: Array) -> Any:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[op.geometry], y = indices, x.copy()
    if op.attributes["reduction"] == "mean":
        counts, sums = np.ones(x.shape, int), x.astype(float if x.dtype.kind == "f" else object)
        np.add.at(counts, tuple(index), 1)
        np.add.at(sums, tuple(index), updates.astype(sums.dtype))
        return sums / counts if x.dtype.kind == "f" else sums // counts
    if combine := _COMBINE.get(op.attributes["reduction"]):
        combine.at(y, tuple(index), updates)
    else:
        y[tuple(index)] = updates
    return y


@operation("TensorScatter", dtypes=EVERYTHING, in_place={0: 0})
def scatter_tokens(
    op: Op, y: Array, cache: Array, update: Array, starts: Array | None = None
) -> None:
    axis, count, capacity = op.geometry, update.shape[op.geometry], y.shape[op.geometry]
    firsts = [0] * len(y) if starts is None else starts.tolist()
    for first in firsts:
        if op.attributes["mode"] != "circular" and not 0 <= first <= capacity - count:
            raise IndexError(f"{count} tokens from position {first} do not fit in {capacity}")
    if not np.may_share_memory(y, cache):
        y[...] = cache
    for item, first in enumerate(firsts):
        rows = (first % capacity + np.arange(count)) % capacity
        y[item][(slice(None),) * (axis - 1) + (rows,)] = update[item]


@operation("Trilu", dtypes=EVERYTHING)
def trilu(op: Op[Diagonal], x: Array) -> Any:
    return (np.triu if op.attributes["upper"] else np.tril)(x, op.geometry)


@operation("Pad", dtypes=EVERYTHING)
def pad(op: Op[tuple[AxisPadding, ...]], x: Array, value: Array | None = None) -> Any:
    if op.attributes["mode"] == "constant":
        result = np.full(op.shape, 0 if value is None else value.reshape(()), x.dtype)
        source, target = [], []
        for (before, _), old, new in zip(op.geometry, x.shape, op.shape, strict=True):
            start, count = max(before, 0), max(min(old + before, new) - max(before, 0), 0)
            source.append(slice(start - before, start - before + count))
            target.append(slice(start, start + count))
        result[tuple(target)] = x[tuple(source)]
        return result
    for axis, (before, after) in enumerate(op.geometry):
        kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        x = x.take(np.pad(kept, (max(before, 0), max(after, 0)), op.attributes["mode"]), axis)
    return x


_NEAREST: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _unusual_resize(node: Node) -> str | None:
    attributes = node.attributes
    if attributes["mode"] not in ("nearest", "linear") or attributes["antialias"]:
        return "the Resize kernel has only the nearest and linear modes, without antialiasing"
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return "the Resize kernel does not crop"
    if attributes["nearest_mode"] not in _NEAREST:
        return f"nearest_mode {attributes['nearest_mode']!r} is unknown"
    return None


@operation("Resize", decline=_unusual_resize)
def resize(op: Op[tuple[AxisSamples, ...]], x: Array) -> Any:
    for axis, (scale, coordinates) in enumerate(op.geometry):
        if scale == 1:
            continue
        inside = coordinates.clip(0, x.shape[axis] - 1)
        if op.attributes["mode"] == "nearest":
            x = x.take(_NEAREST[op.attributes["nearest_mode"]](inside).astype(np.intp), axis)
        else:
            low, high = (x.take(end(inside).astype(np.intp), axis) for end in (np.floor, np.ceil))
            weight = (inside % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
            x = np.where(weight > 0, low * (1 - weight) + high * weight, low)
    return x
