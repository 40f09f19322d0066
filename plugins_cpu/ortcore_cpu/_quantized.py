"""Quantisation in NumPy, for every type and granularity, and helpers for quantised operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._types import largest_float
from ortcore_providers import Array, ElementType, Node, Value

BYTES = frozenset({ElementType.INT8, ElementType.UINT8})


def broadcast_parameter(
    parameter: Array, shape: Sequence[int], axis: int, block_size: int
) -> Array:
    """Return a scale or zero point in a form that broadcasts to a tensor of `shape`."""
    if block_size < 0:
        raise ValueError(f"block_size is {block_size} where 0 or more was expected")
    if parameter.size == 1:
        return parameter.reshape(())
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(shape)}")
    axis %= len(shape)
    length = shape[axis]
    expected = [*shape[:axis], -(-length // block_size), *shape[axis + 1 :]] if block_size else None
    if list(parameter.shape) != (expected := expected or [length]):
        raise ValueError(
            f"a scale or zero point has the shape {list(parameter.shape)} "
            f"where {expected} was expected"
        )
    if block_size:
        return np.asarray(parameter.take(np.arange(length) // block_size, axis))
    return parameter.reshape([length] + [1] * (len(shape) - axis - 1))


def saturated(steps: Array, zero: Array | None, target: ElementType, saturate: int = 1) -> Array:
    """Round quotients to `target`, with the zero point added. NaN becomes the lowest integer."""
    steps = np.asarray(steps, np.float64)
    offset = -0.0 if zero is None else zero.astype(np.float64)
    if "INT" in target.name:
        low = 0 if target.name.startswith("U") else -(2 ** (target.bits - 1))
        values = np.fmin(np.fmax(np.rint(steps) + offset, low), low + 2**target.bits - 1)
        return np.asarray(values, np.int32).astype(target.dtype)
    steps = steps + offset
    if saturate or target.bits < 8:
        largest = largest_float(target)
        steps = np.clip(steps, -largest, largest)
    return np.asarray(steps).astype(target.dtype)


def dequantized(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0
) -> Array:
    """Return `(x - zero) * scale` in float32."""
    steps = x.astype(np.int64 if x.dtype == np.int32 else np.float32)
    if zero is not None:
        steps = steps - broadcast_parameter(zero.astype(steps.dtype), x.shape, axis, block_size)
    factors = broadcast_parameter(scale.astype(np.float32), x.shape, axis, block_size)
    return np.asarray(steps.astype(np.float32, copy=False) * factors)


def unpack_values(packed: Array, bits: int) -> Array:
    """Split each byte into values of `bits` bits, the lowest first, along the last axis."""
    values = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return values.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def as_float(value: Value | None, emit: Emitter) -> Value | None:
    return value and emit.cast(value, ElementType.FLOAT)


def apply(
    emit: Emitter,
    op_type: str,
    inputs: Sequence[Value | None],
    result: Value | ElementType | None,
    attributes: Mapping[str, Any] | None = None,
) -> Value:
    """Lower a default-domain operator that writes `result`, or a new value of that type."""
    output = result if isinstance(result, Value) else emit.temporary(result)
    emit.lower(Node(op_type, tuple(inputs), (output,), attributes or {}))
    return output
