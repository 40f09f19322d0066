"""MatMulNBits, whose weights stay compressed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import unpack_values
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Array, ElementType, Node, Value


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Reads MatMulNBits's operands as arrays with one row for each column of the result."""

    depth: int
    columns: int
    bits: int
    size: int

    @classmethod
    def of(cls, node: Node) -> _Blocks:
        given = node.attributes
        return cls(
            given.get("K", -1), given.get("N", -1), given.get("bits", 4), given.get("block_size", 0)
        )

    @property
    def count(self) -> int:
        return -(-self.depth // self.size)

    @property
    def row_nbytes(self) -> int:
        return self.count * self.size * self.bits // 8

    def words(self, b: Array) -> Array:
        return np.ascontiguousarray(b).reshape(self.columns, self.row_nbytes).view("<u4")

    def floats(self, values: Array) -> Array:
        """Read scales or zero points as float32. uint8 ones are packed like the weights."""
        if values.dtype == np.uint8:
            rows = values.reshape(self.columns, -(-self.count * self.bits // 8))
            values = unpack_values(rows, self.bits)[:, : self.count]
        return values.astype(np.float32).reshape(self.columns, self.count)


def _is_empty(b: Value) -> bool:
    """As in onnxruntime, a B with no elements is a matrix of zeros, whatever K and N are."""
    return 0 in (b.shape or ())


def _guard(node: Node) -> str | None:
    blocks = _Blocks.of(node)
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


def _in_panels(
    value: Value,
    read: Callable[[Array], Array],
    blocks: _Blocks,
    length: int,
    element_type: ElementType,
    emit: Emitter,
) -> Value:
    """Lay out the `length` elements that `read` gives each column, as `BlockPanel` has them."""
    width = _native.call_helper("panel_width", [], {})

    def arrange(array: Array) -> Array:
        if array.size == 0:
            return np.empty(0, element_type.dtype)
        rows = np.pad(read(array), [(0, -blocks.columns % width), (0, 0)])
        return rows.reshape(-1, width, length).swapaxes(1, 2)

    if value.constant is None or value.constant.size == 0:
        result = emit.temporary(element_type)
        emit.numpy(arrange, [value], [result])
        return result

    def pack(sources: Sequence[Array], target: Array) -> None:
        target.view(element_type.dtype).reshape(-1, length, width)[...] = arrange(sources[0])

    layout = f"{element_type} of {blocks} in panels of {width}"
    nbytes = 4 * length * -(-blocks.columns // width) * width
    return emit.packed([value], layout, nbytes, pack, element_type)


@operator("com.microsoft.MatMulNBits", types=FLOAT32, widen=True, guard=_guard)
def multiply_blocks(node: Node, emit: Emitter) -> None:
    blocks = _Blocks.of(node)
    a, b, scales, zeros, order, bias = map(node.input, range(6))
    assert b is not None
    attributes = {**node.attributes, "bits": blocks.bits}
    if _is_empty(b):
        emit.step("BlockMatMul", [a, b, b, None, bias], node.outputs, attributes)
        return
    if order is not None:
        _multiply_reordered(node, blocks, emit)
        return
    words = _in_panels(b, blocks.words, blocks, blocks.row_nbytes // 4, ElementType.UINT32, emit)
    floats = [
        value and _in_panels(value, blocks.floats, blocks, blocks.count, ElementType.FLOAT, emit)
        for value in (scales, zeros)
    ]
    emit.step("BlockMatMul", [a, words, *floats, bias], node.outputs, attributes)


def _multiply_reordered(node: Node, blocks: _Blocks, emit: Emitter) -> None:
    """Multiply with `g_idx`, which gives the block of each index along K."""

    def kernel(
        a: Array, b: Array, scales: Array, zeros: Array | None, order: Array, bias: Array | None
    ) -> Array:
        order = order.reshape(-1)[: blocks.depth]
        if order.size < blocks.depth or order.min() < 0 or order.max() >= blocks.count:
            raise ValueError(f"g_idx must hold {blocks.depth} numbers below {blocks.count}")
        quantized = unpack_values(blocks.words(b).view(np.uint8), blocks.bits)[:, : blocks.depth]
        middle = np.float32(2 ** (blocks.bits - 1))
        steps = quantized - (middle if zeros is None else blocks.floats(zeros)[:, order])
        y = a @ (steps * blocks.floats(scales)[:, order]).T
        return np.asarray(y if bias is None else y + bias)

    emit.numpy(kernel, [node.input(index) for index in range(6)], node.outputs)
