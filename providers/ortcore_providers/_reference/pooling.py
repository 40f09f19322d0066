"""Pooling, a whole tensor at a time. onnx.reference ignores some settings, and is very slow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node


class _Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int


class _Tap(NamedTuple):
    """One element of the kernel, in every window."""

    values: Array
    positions: tuple[Array, ...]
    in_input: Array
    in_padded_input: Array


def max_pool(node: Node, x: Array) -> tuple[Array, Array]:
    shape = _output_shape(node, x)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    best, indices = np.full(shape, lowest, x.dtype), np.full(shape, -1, np.int64)
    order: Literal["C", "F"] = "F" if node.attributes["storage_order"] else "C"
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    for tap in _taps(node, x):
        offsets = np.ravel_multi_index(tap.positions, x.shape[2:], order=order)
        better = tap.in_input & ((tap.values > best) | (indices < 0) | (tap.values != tap.values))
        best = np.where(better, tap.values, best)
        indices = np.where(better, planes * math.prod(x.shape[2:]) + offsets, indices)
    return best, indices


def average_pool(node: Node, x: Array) -> Array:
    total = np.zeros(_output_shape(node, x))
    count = np.zeros(total.shape[2:])
    for tap in _taps(node, x):
        total += np.where(tap.in_input, tap.values.astype(np.float64), 0)
        count += tap.in_padded_input if node.attributes["count_include_pad"] else tap.in_input
    return total / np.maximum(count, 1)


def lp_pool(node: Node, x: Array) -> Array:
    total, p = np.zeros(_output_shape(node, x)), node.attributes["p"]
    for tap in _taps(node, x):
        total += np.where(tap.in_input, np.abs(tap.values.astype(np.float64)) ** p, 0)
    return np.asarray(total ** (1 / p))


def _output_shape(node: Node, x: Array) -> tuple[int, ...]:
    return (*x.shape[:2], *(axis.windows for axis in _axes(node, x)))


def _axes(node: Node, x: Array) -> Iterator[_Axis]:
    rank, settings = x.ndim - 2, node.attributes
    pads, mode = settings.get("pads") or (0,) * 2 * rank, settings["auto_pad"]
    for size, kernel, stride, dilation, before, after in zip(
        x.shape[2:],
        settings["kernel_shape"],
        settings.get("strides") or (1,) * rank,
        settings.get("dilations") or (1,) * rank,
        pads[:rank],
        pads[rank:],
        strict=True,
    ):
        if min(kernel, stride, dilation) < 1 or min(before, after) < 0:
            raise ValueError("a kernel, stride or dilation is below 1, or a pad is negative")
        extent = (kernel - 1) * dilation + 1
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            padding = max(0, (size - 1) // stride * stride + extent - size)
            before = (padding + (mode == "SAME_LOWER")) // 2
            after = padding - before
        elif mode == "VALID":
            before = after = 0
        room = size + before + after - extent
        # A window that overhangs the whole input by less than a stride is kept, as in onnxruntime.
        rounds_up = settings["ceil_mode"] or (room < 0 and size > 0)
        windows = (-(-room // stride) if rounds_up else room // stride) + 1
        if settings["ceil_mode"] and (windows - 1) * stride >= size + before:
            windows -= 1  # No window may start in the padding at the end.
        if windows < 0:
            raise ValueError(f"a window of {extent} does not fit a size of {size}")
        yield _Axis(size, kernel, stride, dilation, before, after, windows)


def _taps(node: Node, x: Array) -> Iterator[_Tap]:
    axes = list(_axes(node, x))
    if not x.size:
        return
    starts = np.ix_(*(np.arange(axis.windows) * axis.stride - axis.before for axis in axes))
    for offsets in itertools.product(*(range(axis.kernel) for axis in axes)):
        in_input, in_padded_input, positions = np.array(True), np.array(True), []
        for axis, start, offset in zip(axes, starts, offsets, strict=True):
            position = start + offset * axis.dilation
            in_input = in_input & (position >= 0) & (position < axis.size)
            in_padded_input = in_padded_input & (position < axis.size + axis.after)
            positions.append(position.clip(0, axis.size - 1))
        index: Any = (slice(None), slice(None), *positions)
        yield _Tap(x[index], tuple(positions), in_input, in_padded_input)
