"""MatMulNBits, whose weights stay compressed."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.block_linear import Blocks
from ortcore_cpu._quantized import unpack_values
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    Array,
    ElementType,
    Node,
    RewriteContext,
    Value,
    rewrite,
)

_INT8_ACCURACY_LEVEL = 4  # The levels below allow nothing that is faster than float32 here.


def _blocks_of(node: Node) -> Blocks:
    given = node.attributes
    return Blocks(
        given.get("K", -1), given.get("N", -1), given.get("bits", 4), given.get("block_size", 0)
    )


def _is_empty(b: Value) -> bool:
    """As in onnxruntime, a B with no elements is a matrix of zeros, whatever K and N are."""
    return 0 in (b.shape or ())


def _guard(node: Node) -> str | None:
    blocks = _blocks_of(node)
    if blocks.bits not in (2, 4, 8):
        return f"bits is {blocks.bits} where 2, 4 or 8 was expected"
    if blocks.size < 16 or blocks.size & (blocks.size - 1):
        return f"block_size is {blocks.size} where a power of two from 16 was expected"
    if blocks.depth < 0 or blocks.columns < 0:
        return f"K is {blocks.depth} and N is {blocks.columns}, but both must be 0 or more"
    if node.attributes.get("weight_prepacked"):
        return "its weights were packed for another device"
    b, scales, zeros = map(node.input, (1, 2, 3))
    if b is None or b.element_type is not ElementType.UINT8 or scales is None:
        return "it needs uint8 weights and their scales"
    if _is_empty(b):
        return None
    for value in filter(None, (b, scales, zeros)):
        each = blocks.row_nbytes if value is b else blocks.count
        if value is not b and value.element_type is ElementType.UINT8:
            each = -(-each * blocks.bits // 8)
        if value.constant is not None and value.constant.size != blocks.columns * each:
            expected = blocks.columns * each
            return f"{value.name!r} has {value.constant.size} elements, not {expected}"
    return None


def _as_block_linear(node: Node) -> Node:
    a, b, scales, zeros, _, bias = map(node.input, range(6))
    allows_int8 = node.attributes.get("accuracy_level") == _INT8_ACCURACY_LEVEL
    return _blocks_of(node).matmul(
        a, (b, bias, scales, zeros), node.outputs, allows_int8=allows_int8
    )


@rewrite("com.microsoft.MatMulNBits")
def make_block_linear(node: Node, context: RewriteContext) -> Node | None:
    """MatMulNBits with constant weights -> BlockLinear, which can absorb its neighbours."""
    b = node.input(1)
    if b is None or b.constant is None or _is_empty(b) or node.input(4) or _guard(node):
        return None
    return _as_block_linear(node)


@operator("com.microsoft.MatMulNBits", types=FLOAT32, widen=True, guard=_guard)
def multiply_blocks(node: Node, emit: Emitter) -> None:
    b, order = node.input(1), node.input(4)
    if b is None or order is None or _is_empty(b):
        emit.lower(_as_block_linear(node))
    else:
        _multiply_reordered(node, _blocks_of(node), emit)


def _multiply_reordered(node: Node, blocks: Blocks, emit: Emitter) -> None:
    """Multiply with `g_idx`, which gives the block of each index along K."""

    def kernel(
        a: Array, b: Array, scales: Array, zeros: Array | None, order: Array, bias: Array | None
    ) -> Array:
        order = order.reshape(-1)[: blocks.depth]
        if order.size < blocks.depth or order.min() < 0 or order.max() >= blocks.count:
            raise ValueError(f"g_idx must hold {blocks.depth} numbers below {blocks.count}")
        rows = b.reshape(blocks.columns, blocks.row_nbytes)
        quantized = unpack_values(rows, blocks.bits)[:, : blocks.depth]
        middle = np.float32(2 ** (blocks.bits - 1))
        steps = quantized - (middle if zeros is None else blocks.floats(zeros)[:, order])
        y = a @ (steps * blocks.floats(scales)[:, order]).T
        return np.asarray(y if bias is None else y + bias)

    emit.numpy(kernel, [node.input(index) for index in range(6)], node.outputs)
