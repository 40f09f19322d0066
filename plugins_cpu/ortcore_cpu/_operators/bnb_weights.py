"""MatMulBnb4, whose weights are bitsandbytes' 4-bit floats."""

from __future__ import annotations

import math

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.block_linear import Blocks
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Array, DerivedConstant, ElementType, Node

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# Quantiles of the normal distribution, scaled to end at -1 and 1.
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_LEVELS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)  # By `quant_type`, and then by 4-bit value.


@operator("com.microsoft.MatMulBnb4", types=FLOAT32, widen=True)
def lower(node: Node, emit: Emitter) -> None:
    a, *stored = filter(None, node.inputs[:3])
    rows, columns, block, kind = (
        node.attributes[k] for k in ("N", "K", "block_size", "quant_type")
    )
    transposed, count = node.attributes.get("transB", 1), rows * columns
    sizes = -(-count // 2), -(-count // block)

    def widen(packed: Array, scales: Array) -> Array:
        if packed.size < sizes[0] or scales.size < sizes[1]:
            raise ValueError(f"B and absmax must have at least {sizes[0]} and {sizes[1]} elements")
        pairs = _LEVELS[kind][np.stack(np.divmod(np.arange(256), 16), -1)]  # The high half first.
        with np.errstate(all="ignore"):
            flat = pairs[packed].ravel()[:count] * scales.repeat(min(block, count))[:count]
        matrix = flat.reshape(rows, columns)
        return np.ascontiguousarray(matrix.T if transposed else matrix, np.float32)

    constants = [value.constant for value in stored if value.constant is not None]
    if len(constants) == 2 and constants[0].size >= sizes[0] and constants[1].size >= sizes[1]:
        if transposed and math.gcd(columns, block) % 16 == 0:
            emit.lower(_as_block_linear(node))
            return
        shape = (columns, rows) if transposed else (rows, columns)
        weights = DerivedConstant(ElementType.FLOAT, shape, widen, stored).named(stored[0].name)
    else:
        weights = emit.temporary(ElementType.FLOAT)
        emit.numpy(widen, stored, [weights])
    emit.lower(Node("MatMul", (a, weights), node.outputs))


def _as_block_linear(node: Node) -> Node:
    """Keep constant weights compressed. Stored blocks may span rows, so they are subdivided."""
    a, packed, absmax = filter(None, node.inputs[:3])
    depth, columns, stored_size = (node.attributes[key] for key in ("K", "N", "block_size"))
    blocks = Blocks(depth, columns, 4, math.gcd(depth, stored_size))
    nbytes, count = columns * blocks.row_nbytes, columns * blocks.count

    def low_half_first(pairs: Array) -> Array:
        pairs = pairs.ravel()[:nbytes]
        return np.asarray(pairs << 4 | pairs >> 4)

    def scale_each_block(scales: Array) -> Array:
        return np.asarray(np.take(scales, np.arange(count) // (stored_size // blocks.size)))

    weights = DerivedConstant(
        ElementType.UINT8, [nbytes], low_half_first, [packed], "with the low halves first"
    ).named(packed.name)
    scales = DerivedConstant(
        ElementType.FLOAT, [count], scale_each_block, [absmax], f"{blocks} from {stored_size}"
    ).named(absmax.name)
    levels = tuple(_LEVELS[node.attributes["quant_type"]].tolist())
    return blocks.matmul(a, (weights, None, scales, None), node.outputs, levels=levels)
