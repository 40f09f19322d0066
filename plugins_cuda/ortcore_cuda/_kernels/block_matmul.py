"""MatMulNBits with 4 bits. The weights stay packed, and other forms are left to its lowering."""

from __future__ import annotations

import functools
import math
from typing import Any

from ortcore_cuda._kernels.elementwise import epilogue
from ortcore_cuda._kernels.launch import (
    C_TYPES,
    FLOATS,
    WARP,
    Launch,
    Shape,
    Step,
    alignment_of,
    planned,
)
from ortcore_cuda._kernels.matmul import Matmul
from ortcore_cuda._kernels.movement import copy
from ortcore_providers import Call, ElementType, Node, Tensor

_UINT8 = ElementType.UINT8
_MAX_MATVEC_ROWS = 8
_MATVEC_ALIGNMENT = 16


def _sizes(node: Node) -> tuple[int, int, int]:
    depth, columns, size = (node.attributes.get(name, 0) for name in ("K", "N", "block_size"))
    return depth, columns, size


def _other_form(node: Node) -> str | None:
    depth, columns, size = _sizes(node)
    if min(depth, columns) < 1 or size < 16 or size & (size - 1):
        return f"K is {depth}, N is {columns} and block_size is {size}"
    a, packed, scales, zeros, order, bias = (
        value and value.element_type for value in map(node.input, range(6))
    )
    if node.attributes.get("bits", 4) != 4 or node.attributes.get("weight_prepacked") or order:
        return "the MatMulNBits kernel takes 4 bits, in the standard order"
    if a not in FLOATS or (packed, scales) != (_UINT8, a):
        return "the MatMulNBits kernel takes uint8 weights, and scales of the input's float type"
    if zeros not in (None, _UINT8, a) or bias not in (None, a):
        return "the zero points or the bias do not have the input's type"
    return None


def _rule(node: Node, a: Shape, *others: Shape | None) -> Any:
    depth, columns, size = _sizes(node)
    if a[-1:] != (depth,):
        raise ValueError(f"K is {depth}, which must be the size of the input's last axis")
    blocks, zeros = -(-depth // size), node.input(3)
    per_column = {
        "weights": blocks * size // 2,
        "scales": blocks,
        "zero points": -(-blocks // 2) if zeros and zeros.element_type is _UINT8 else blocks,
        "g_idx": 0,
        "bias": 1,
    }
    for (name, count), shape in zip(per_column.items(), others, strict=False):
        if shape is not None and math.prod(shape) != columns * count:
            raise ValueError(f"the {name} must have {columns * count} elements")
    return [(*a[:-1], columns)], None


def _weight_words(node: Node) -> list[int]:
    depth, _, size = _sizes(node)
    return [depth, -(-depth // size), size.bit_length() - 1]


def _matvec(call: Call, rows: int) -> Step:
    columns = call.output.shape[-1]
    kernel = f"BlockMatvec<{C_TYPES[call.output.element_type]}, {1 << (rows - 1).bit_length()}>"
    words = [*_weight_words(call.node), rows, columns]
    launch = Launch(call, "block_matmul", kernel, 7, words, columns * WARP)
    return lambda call, a, weights, bias, y: launch(call, a, bias, y, *weights)


def _dequantized(call: Call, rows: int) -> Step:
    """Dequantise as many columns at a time as fit in the workspace, and give them to cuBLASLt."""
    (depth, columns, _), kind = _sizes(call.node), call.output.element_type
    fitting = call.backend.max_workspace_nbytes // (depth * kind.dtype.itemsize)
    most = min(max(fitting // 8, 1) * 8, columns)  # Tensor cores want multiples of 8.
    kernel, slices = f"Dequantize<{C_TYPES[kind]}>", []
    matmul = functools.cache(lambda n: Matmul(call, m=rows, k=depth, n=n, transpose_b=True))
    for first in range(0, columns, most):
        count = min(most, columns - first)
        words = [*_weight_words(call.node), first, count]
        dequantize = Launch(call, "block_matmul", kernel, 5, words, count * WARP)
        place = None
        if most < columns:
            place = copy(call, (rows, count), (count, 1), (columns, 1), (0, first))
        slices.append((dequantize, matmul(count), place))
    add = epilogue(call, call.output.shape, [(columns,)]) if call.node.input(5) else None

    def step(call: Call, a: Tensor, weights: Any, bias: Tensor | None, y: Tensor) -> None:
        floats = call.context.empty(kind, (most, depth))
        part = call.context.empty(kind, (rows, most)) if most < columns else y
        for dequantize, multiply, place in slices:
            dequantize(call, floats, *weights)
            multiply(call, a, floats, part)
            if place is not None:
                place(call, part, y)
        if add is not None:
            add(call, y, bias, y)

    return step


@planned("com.microsoft.MatMulNBits", dtypes=(*FLOATS, _UINT8), decline=_other_form, rule=_rule)
def block_matmul(call: Call, a: Tensor, *_: Tensor | None) -> Step:
    rows, depth = math.prod(a.shape[:-1]), a.shape[-1]
    is_small = rows <= _MAX_MATVEC_ROWS and depth % 8 == 0

    def step(call: Call, a: Tensor, packed: Tensor, scales: Tensor, *others: Any) -> None:
        zeros, _, bias = [*others[:-1], None, None, None][:3]
        are_packed = zeros is not None and zeros.element_type is _UINT8
        weights = packed, scales, *((zeros, None) if are_packed else (None, zeros))
        alignment = alignment_of([a.address, packed.address], _MATVEC_ALIGNMENT)
        plan = _matvec if is_small and alignment == _MATVEC_ALIGNMENT else _dequantized
        if plan not in call.cache:
            call.cache[plan] = plan(call, rows)
        call.cache[plan](call, a, weights, bias, call.output)

    return step
