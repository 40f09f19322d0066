"""Matmuls, convolutions, pools and normalisations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortcore_providers import Array, Axis, Node, Window
from ortcore_providers._simulated.launch import NUMBERS, Op, operation

operation("MatMul", dtypes=NUMBERS)(lambda op, a, b: np.matmul(a, b))


@operation("Gemm")
def gemm(op: Op, a: Array, b: Array, c: Array | None = None) -> Any:
    attributes = op.attributes
    a = a.mT if attributes["transA"] and a.ndim > 1 else a
    product = a @ (b.T if attributes["transB"] else b)
    product *= attributes["alpha"]
    return product if c is None or not attributes["beta"] else product + attributes["beta"] * c


def _padded(x: Array, window: Window, value: float) -> Array:
    amounts = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    return np.pad(x, amounts, constant_values=value)


def _taps(op: Op[Window], padded: Array, beyond: float) -> Iterator[Array]:
    """For each position in the window, yield the input that every output reads there."""
    window = op.geometry
    slices, overhang = [], [(0, 0), (0, 0)]
    for size, count, kernel, stride, dilation in zip(
        padded.shape[2:], op.shape[2:], window.kernel, window.strides, window.dilations, strict=True
    ):
        length = (count - 1) * stride + 1
        slices.append([slice(j * dilation, j * dilation + length, stride) for j in range(kernel)])
        overhang.append((0, max((kernel - 1) * dilation + length - size, 0)))
    if any(after for _, after in overhang):
        padded = np.pad(padded, overhang, constant_values=beyond)
    for index in itertools.product(*slices):
        yield padded[(slice(None), slice(None), *index)]


def _per_channel(parameter: Array, x: Array) -> Array:
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


@operation("Conv")
def conv(op: Op[Window], x: Array, w: Array, bias: Array | None = None) -> Any:
    groups, (batch, filters) = op.attributes["group"], op.shape[:2]
    depth = w[0].size
    patches = np.stack(list(_taps(op, _padded(x, op.geometry, 0), 0)), axis=2)
    columns = patches.reshape(batch, groups, depth, math.prod(op.shape[2:]))
    y = (w.reshape(groups, filters // groups, depth) @ columns).reshape(op.shape)
    return y if bias is None else y + _per_channel(bias, y)


@operation("MaxPool")
def max_pool(op: Op[Window], x: Array) -> Any:
    return functools.reduce(np.maximum, _taps(op, _padded(x, op.geometry, -np.inf), -np.inf))


def _disputed_divisor(node: Node) -> str | None:
    # ONNX's own tests count what lies beyond the padding; onnxruntime and PyTorch do not.
    if node.attributes["ceil_mode"] and node.attributes["count_include_pad"]:
        return "runtimes disagree on the divisor under both ceil_mode and count_include_pad"
    return None


@operation("AveragePool", decline=_disputed_divisor)
def average_pool(op: Op[Window], x: Array) -> Any:
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    counted = _padded(ones, op.geometry, 1 if op.attributes["count_include_pad"] else 0)
    return sum(_taps(op, _padded(x, op.geometry, 0), 0)) / sum(_taps(op, counted, 0))


@operation("Softmax")
def softmax(op: Op[Axis], x: Array) -> Any:
    exponentials = np.exp(x - x.max(op.geometry, keepdims=True))
    return exponentials / exponentials.sum(op.geometry, keepdims=True)


@operation("LogSoftmax")
def log_softmax(op: Op[Axis], x: Array) -> Any:
    shifted = x - x.max(op.geometry, keepdims=True)
    # With one largest term left out of the sum, log1p keeps the digits of a result near zero.
    largest = shifted == 0
    others = np.where(largest, 0, np.exp(shifted)).sum(op.geometry, keepdims=True)
    return shifted - np.log1p(others + (largest.sum(op.geometry, keepdims=True) - 1))


def _mean(x: Array, first_axis: int) -> Any:
    axes = tuple(range(first_axis, x.ndim))
    return x.sum(axes, np.float64, keepdims=True) / math.prod(x.shape[first_axis:])


def _standardise(op: Op, x: Array, first_axis: int) -> tuple[Array, Array, Array]:
    """Return the standardised values, their mean and their inverse deviation."""
    mean = _mean(x, first_axis)
    centred = x - mean
    inverse = 1 / np.sqrt(_mean(centred * centred, first_axis) + op.attributes["epsilon"])
    return centred * inverse, mean, inverse


@operation("LayerNormalization", optional_outputs=True)
def layer_norm(op: Op[Axis], x: Array, scale: Array, bias: Array | None = None) -> list[Array]:
    y, mean, inverse = _standardise(op, x, op.geometry)
    return [y * scale if bias is None else y * scale + bias, mean, inverse]


@operation("RMSNormalization")
def rms_norm(op: Op[Axis], x: Array, scale: Array) -> Any:
    power = _mean(np.square(x, dtype=np.float64), op.geometry)
    return x / np.sqrt(power + op.attributes["epsilon"]) * scale


@operation("InstanceNormalization", "GroupNormalization")
def group_norm(op: Op, x: Array, scale: Array, bias: Array) -> Any:
    grouped = x.reshape(x.shape[0], op.attributes.get("num_groups", x.shape[1]), -1)
    y = _standardise(op, grouped, 2)[0].reshape(x.shape)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def _training(node: Node) -> str | None:
    return "the kernel has no training mode" if node.attributes["training_mode"] else None


@operation("BatchNormalization", decline=_training)
def batch_norm(op: Op, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Any:
    factor = scale / np.sqrt(variance + op.attributes["epsilon"])
    return (x - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x)
