"""Convolutions and pools."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ortcore_providers import ArrayOperation, ArrayTable, Node, Window
from ortcore_torch._operators.common import Function, at_full_precision

OPERATORS = ArrayTable()


def unusual_convolution(node: Node) -> str | None:
    ranks = [len(value.shape) - 2 for value in node.reads[:2] if value.shape is not None]
    rank = max(ranks, default=len(node.attributes.get("kernel_shape", ())))
    return None if 1 <= rank <= 3 else "it takes only what is known to have 1 to 3 spatial axes"


def _padding(op: ArrayOperation, native: bool = True) -> tuple[list[int], tuple[int, ...]]:
    """Return the amounts for `functional.pad`, if any, and the padding that is left to the kernel.

    PyTorch's kernels pad both ends alike. They can do it if that gives the same windows.
    """
    window: Window = op.geometry
    amounts: list[int] = []
    for axis, (size, count) in enumerate(zip(op.shape_of(0)[2:], op.shape[2:], strict=True)):
        before, stride = window.before[axis], window.strides[axis]
        span = (window.kernel[axis] - 1) * window.dilations[axis] + 1
        amounts[:0] = before, (count - 1) * stride + span - size - before
        native = native and size > 0 and (size + 2 * before - span) // stride + 1 == count
    return ([], window.before) if native else (amounts, (0,) * len(window.before))


def _padded(x: Any, amounts: list[int], value: float = 0.0) -> Any:
    """Negative amounts crop, and unlike in `functional.pad`, may reach into the other padding."""
    x = functional.pad(x, [max(each, 0) for each in amounts], value=value)
    return functional.pad(x, [min(each, 0) for each in amounts]) if min(amounts) < 0 else x


def convolve(
    x: Any, w: Any, bias: Any, padding: Any, strides: Any, dilations: Any, groups: int
) -> Any:
    zeros = [0] * len(padding)
    return torch.convolution(x, w, bias, strides, padding, dilations, False, zeros, groups)


def _bias_alone(op: ArrayOperation) -> Function:
    """Return the convolution of an input that has no elements."""
    shape = op.shape
    return lambda x, w, bias=None: _with_bias(x.new_zeros(shape), bias)


def _with_bias(y: Any, bias: Any) -> Any:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolution(op: ArrayOperation, kernel: Function) -> Function:
    """`kernel` is like `convolve`, and is given two or three spatial axes."""
    if 0 in op.shape_of(0):
        return _bias_alone(op)
    window, groups, (amounts, padding) = op.geometry, op.attributes["group"], _padding(op)
    strides, dilations, is_line = window.strides, window.dilations, len(padding) == 1
    if is_line:
        padding, strides, dilations = (0, *padding), (1, *strides), (1, *dilations)

    def compute(x: Any, w: Any, bias: Any = None) -> Any:
        x = _padded(x, amounts) if amounts else x
        x, w = (x.unsqueeze(2), w.unsqueeze(2)) if is_line else (x, w)
        y = kernel(x, w, bias, padding, strides, dilations, groups)
        return y.squeeze(2) if is_line else y

    return compute


@OPERATORS.operator("Conv", decline=unusual_convolution)
def conv(op: ArrayOperation) -> Function:
    return at_full_precision(op, convolution(op, convolve), "conv")


def convolve_transposed(x: Any, w: Any, strides: Any, dilations: Any, groups: int) -> Any:
    zeros = [0] * len(strides)
    return torch.convolution(x, w, None, strides, zeros, dilations, True, zeros, groups)


def transposed_convolution(op: ArrayOperation, kernel: Function) -> Function:
    """Compute all that the input reaches, and then crop it or pad it.

    `kernel` is like `convolve_transposed`, and is given two or three spatial axes.
    """
    if 0 in op.shape_of(0):
        return _bias_alone(op)
    window, groups = op.geometry, op.attributes["group"]
    strides, dilations, is_line = window.strides, window.dilations, len(window.kernel) == 1
    amounts: list[int] = []
    for axis, (size, count) in enumerate(zip(op.shape_of(0)[2:], op.shape[2:], strict=True)):
        full = (size - 1) * strides[axis] + (window.kernel[axis] - 1) * dilations[axis] + 1
        amounts[:0] = -window.before[axis], count + window.before[axis] - full
    if is_line:
        strides, dilations = (1, *strides), (1, *dilations)

    def compute(x: Any, w: Any, bias: Any = None) -> Any:
        x, w = (x.unsqueeze(2), w.unsqueeze(2)) if is_line else (x, w)
        y = kernel(x, w, strides, dilations, groups)
        y = y.squeeze(2) if is_line else y
        return _with_bias(_padded(y, amounts) if any(amounts) else y, bias)

    return compute


@OPERATORS.operator("ConvTranspose", decline=unusual_convolution)
def conv_transpose(op: ArrayOperation) -> Function:
    return at_full_precision(op, transposed_convolution(op, convolve_transposed), "conv")


def _unusual_pool(node: Node) -> str | None:
    given, is_average = node.attributes, node.op_type == "AveragePool"
    if len(given["kernel_shape"]) > (2 if is_average else 3):
        return "it has too many spatial axes"
    if is_average and set(given.get("dilations") or [1]) != {1}:
        return "PyTorch's average pool has no dilations"
    if given["ceil_mode"] and given.get("count_include_pad"):
        return "runtimes disagree on the divisor under both ceil_mode and count_include_pad"
    return None


def _pool_padding(op: ArrayOperation) -> tuple[list[int], tuple[int, ...]]:
    window = op.geometry
    return _padding(op, all(2 * a <= k for a, k in zip(window.before, window.kernel, strict=True)))


@OPERATORS.operator("MaxPool", decline=_unusual_pool)
def max_pool(op: ArrayOperation) -> Function:
    window, (amounts, padding) = op.geometry, _pool_padding(op)
    pool = getattr(torch, f"max_pool{len(padding)}d")
    settings = window.kernel, window.strides, padding, window.dilations
    return lambda x: pool(_padded(x, amounts, -np.inf) if amounts else x, *settings)


@OPERATORS.operator("AveragePool", decline=_unusual_pool)
def average_pool(op: ArrayOperation) -> Function:
    window, (amounts, padding) = op.geometry, _pool_padding(op)
    counts_padding = bool(op.attributes["count_include_pad"])
    pool = getattr(functional, f"avg_pool{len(padding)}d")
    settings = window.kernel, window.strides, padding, False, counts_padding
    if not amounts:
        return lambda x: pool(x, *settings)

    shares = []  # For each axis, the part of each window that counts.
    for axis, (size, count) in enumerate(zip(op.shape_of(0)[2:], op.shape[2:], strict=True)):
        starts = np.arange(count) * window.strides[axis] - window.before[axis]
        taps = starts[:, None] + np.arange(window.kernel[axis])
        shares.append((counts_padding | (taps >= 0) & (taps < size)).mean(1))
    share = op.constant(functools.reduce(np.multiply.outer, shares).astype(op.element_type.dtype))
    return lambda x: pool(_padded(x, amounts), *settings).div_(share)
