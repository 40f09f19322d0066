"""Conversions for which onnx.reference gives NumPy's answer rather than ONNX's."""

from __future__ import annotations

import math

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node


def to_text(node: Node, x: Array, like: Array | None = None) -> Array:
    """Cast to strings. ONNX fixes no number of digits; these are onnxruntime's eight."""
    if x.dtype == object:
        return x
    if "float" in x.dtype.name:
        texts = [_float_text(number) for number in x.astype(np.float64).ravel().tolist()]
    else:
        texts = [str(int(number)) for number in x.flat]
    return np.array(texts, object).reshape(x.shape)


def _float_text(number: float) -> str:
    if math.isinf(number):
        return "INF" if number > 0 else "-INF"
    return "NaN" if math.isnan(number) else f"{number:.8g}"


def round_to_float16(node: Node, x: Array) -> Array:
    """Round, but keep a value that would become zero or infinite."""
    rounded = x.astype(np.float16).astype(np.float32)
    return np.where(np.isinf(rounded) | (rounded == 0), x.astype(np.float32), rounded)


def quantize(node: Node, x: Array, scale: Array, zero_point: Array | None = None) -> Array:
    """QuantizeLinear to integers. onnx.reference wraps a quotient beyond int32 to the wrong end."""
    axis, block = node.attributes["axis"], node.attributes["block_size"]

    def spread(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return np.asarray(parameter.take(np.arange(x.shape[axis]) // block, axis))
        shape = [1] * x.ndim
        shape[axis] = x.shape[axis]
        return parameter.reshape(shape)

    precision = node.attributes["precision"]
    dtype = ElementType(precision).dtype if precision else scale.dtype
    if ElementType.of(dtype) in (ElementType.INT32, ElementType.FLOAT8E8M0):
        dtype = np.dtype(np.float64)  # Neither can hold a quotient.
    steps = np.rint((x.astype(dtype) / spread(scale).astype(dtype)).astype(np.float64))
    if zero_point is not None:
        steps = steps + spread(zero_point).astype(np.float64)
    target = ElementType.of(node.writes[0].element_type)
    lowest = 0 if target.name.startswith("U") else -(2 ** (target.bits - 1))
    return np.asarray(np.fmin(np.fmax(steps, lowest), lowest + 2**target.bits - 1), np.int32)
