"""Operators that pick elements, or mark positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_cpu._table import native, numpy_kernel
from ortcore_cpu._types import NUMBERS
from ortcore_providers import Array, ElementType

native("TopK", types=NUMBERS, widen=True)


@numpy_kernel("NonZero")
def non_zero(x: Array) -> Array:
    marked = np.asarray(x != ("" if x.dtype == object else 0))
    return np.argwhere(marked).T


@numpy_kernel("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    source = x.reshape(-1) if axis is None else x
    return np.compress(condition.reshape(-1)[: source.shape[axis or 0]], source, axis or 0)


@numpy_kernel("Unique")
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    source = x.reshape(-1) if axis is None else x
    # Ranks stand in for the elements, since NumPy cannot compare slices of every type.
    sortable = source.astype(np.float32) if source.dtype.kind == "V" else source
    ranks = np.unique(sortable, return_inverse=True)[1].reshape(source.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis or 0)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    chosen = first[order]
    return source.take(chosen, axis or 0), chosen, np.argsort(order)[inverse.ravel()], counts[order]


@numpy_kernel("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Any:
    if (classes := int(depth.item())) <= 0 or values.shape != (2,):
        raise ValueError(f"it takes a positive depth, not {classes}, and the two values [off, on]")
    positions = indices.astype(np.int64)
    positions = np.where(positions < 0, positions + classes, positions)
    hot = np.moveaxis(positions[..., None] == np.arange(classes), -1, axis)
    return values[hot.astype(np.intp)]


@numpy_kernel("Hardmax", widen=True, types=NUMBERS)
def hardmax(x: Array, *, axis: int) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@numpy_kernel("EyeLike")
def eye_like(x: Array, *, k: int, dtype: int | None = None) -> Array:
    if x.ndim != 2:
        raise ValueError("the input must have two axes")
    return np.eye(x.shape[0], x.shape[1], k, np.uint8)


@numpy_kernel("ReverseSequence")
def reverse(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Any:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError("batch_axis and time_axis must be the input's axes 0 and 1")
    batches = x.swapaxes(0, batch_axis)
    count, steps = batches.shape[:2]
    if lengths.shape != (count,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"it takes {count} lengths from 0 to {steps}, not {lengths.tolist()}")
    times, ends = np.arange(steps), lengths[:, None]
    sources = np.where(times < ends, ends - 1 - times, times)
    return batches[np.arange(count)[:, None], sources].swapaxes(0, batch_axis)


@numpy_kernel("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    target = ElementType(to)
    return x.view(np.uint8) != 0 if target is ElementType.BOOL else x.view(target.dtype)
