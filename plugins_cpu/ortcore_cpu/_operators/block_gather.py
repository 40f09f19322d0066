"""GatherBlockQuantized, which dequantises only what it gathers."""

from __future__ import annotations

import functools

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import unpack_values
from ortcore_cpu._table import operator
from ortcore_providers import (
    Array,
    Constant,
    ElementType,
    Node,
    Tensor,
    TensorType,
    Value,
)


def _gather(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    paired: ElementType | None = None,
) -> Array:
    """uint8 data packs values of `bits` bits along its last axis. Zero defaults to mid-range.

    With `paired`, `data` is instead the bytes of a tensor of that four-bit type.
    """
    gathered, blocked = (range(data.ndim)[axis] for axis in (gather_axis, quantize_axis))
    is_packed, shape = data.dtype == np.uint8 and not paired, list(data.shape)
    shape[-1] *= 2 if paired else 1
    if block_size < 1 or bits not in (2, 4, 8):
        raise ValueError(f"it cannot take {bits} bits in blocks of {block_size}")
    if is_packed and bits < 8:
        if blocked != data.ndim - 1 or gathered == blocked:
            raise ValueError("packed bytes must be quantised along the last axis, and not gathered")
        shape[-1] *= 8 // bits
    length = shape[blocked]
    shape[blocked] = -(-length // block_size)
    stored = [*shape[:-1], -(-shape[-1] * bits // 8)] if is_packed else shape
    if list(scales.shape) != shape or (zeros is not None and list(zeros.shape) != stored):
        raise ValueError(f"the scales must have the shape {shape}, and the zero points {stored}")

    def pick(array: Array, positions: Array) -> Array:
        taken = array.take(positions.reshape(-1), gathered)
        if paired and array is data:
            taken = unpack_values(taken, 4).view(paired.dtype)
        return (unpack_values(taken, bits) if taken.dtype == np.uint8 else taken).astype(np.float32)

    def parameter(array: Array) -> Array:
        if gathered == blocked:
            return pick(array, indices % length // block_size)
        return np.asarray(pick(array, indices).take(np.arange(length) // block_size, blocked))

    steps = pick(data, indices)
    steps -= is_packed * 2 ** (bits - 1) if zeros is None else parameter(zeros)
    y = steps * parameter(scales)
    return np.reshape(y, (*y.shape[:gathered], *indices.shape, *y.shape[gathered + 1 :]))


@operator(
    "com.microsoft.GatherBlockQuantized",
    types={ElementType.UINT8, ElementType.UINT4, ElementType.INT4},
    numpy=True,
)
def gather_blocks(node: Node, emit: Emitter) -> None:
    data, attributes = node.reads[0], dict(node.attributes)
    table, axis = data.constant, attributes.get("gather_axis", 0)
    # NumPy has a byte for each four-bit element, so it would unpack the whole table at every run.
    has_whole_rows = table and table.shape[1:] and table.shape[-1] % 2 == 0
    if (
        table
        and table.element_type.bits == 4
        and has_whole_rows
        and axis not in (-1, len(table.shape) - 1)
    ):
        byte, shape = ElementType.UINT8, (*table.shape[:-1], table.shape[-1] // 2)
        pairs = Constant(byte, shape, lambda: Tensor(table.read().buffer, byte, shape))
        data, attributes["paired"] = (
            Value(data.name, TensorType(byte, shape), pairs),
            table.element_type,
        )
    emit.numpy(functools.partial(_gather, **attributes), [data, *node.inputs[1:]], node.outputs)
