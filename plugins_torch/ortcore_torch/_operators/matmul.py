"""Matrix multiplication, with float weights or with weights that stay compressed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ortcore_providers import (
    ArrayOperation,
    ArrayTable,
    ElementType,
    Node,
    RewriteContext,
    rewrite,
)
from ortcore_torch._operators.common import FLOATS, Function, at_full_precision, require

OPERATORS = ArrayTable()
# How many weights are dequantised at a time. On the CPU they should stay in the cache.
_CPU_CHUNK, _GPU_CHUNK = 1 << 19, 1 << 25


@OPERATORS.operator("MatMul")
def matmul(op: ArrayOperation) -> Function:
    return at_full_precision(op, torch.matmul)


@rewrite("Add")
def absorb_bias(add: Node, context: RewriteContext) -> Node | None:
    """MatMul(x, w) + b -> Gemm(x, w, b), for a constant matrix and row. x may have any rank."""
    for product, bias in (add.inputs, add.inputs[::-1]):
        if node := context.private_producer(product, "MatMul"):
            w, b = (value and value.constant for value in (node.inputs[1], bias))
            if w and b and len(w.shape) == 2 and b.shape == w.shape[1:]:
                attributes = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
                return Node("Gemm", (*node.inputs, bias), add.outputs, attributes)
    return None


@OPERATORS.operator("Gemm")
def gemm(op: ArrayOperation) -> Function:
    alpha, beta = op.attributes["alpha"], op.attributes["beta"]
    flip_a = op.attributes["transA"] and len(op.shape_of(0)) > 1
    flip_b, k, shape = op.attributes["transB"], op.geometry.k, op.shape
    rows = math.prod(shape[:-1])
    # addmm takes matrices, so it can add only what is the same for each matrix of a batch.
    fuses = op.node.input(2) is not None and k and (len(op.shape_of(2)) < 2 or len(shape) == 2)

    def compute(a: Any, b: Any, c: Any = None) -> Any:
        a, b = a.mT if flip_a else a, b.t() if flip_b else b
        if fuses:
            return torch.addmm(c, a.reshape(rows, k), b, beta=beta, alpha=alpha).view(shape)
        y = a @ b if alpha == 1 else alpha * (a @ b)
        return y if c is None or not beta else y.add_(c, alpha=beta)

    return at_full_precision(op, compute)


def _sizes(node: Node) -> tuple[int, int, int, int]:
    """Return K, N, the bits of a weight, and the size of a block."""
    given = node.attributes
    return given.get("K", 0), given.get("N", 0), given.get("bits", 4), given.get("block_size", 0)


def _unusual_blocks(node: Node) -> str | None:
    (k, n, bits, size), (a, b, scales, zeros, order, bias) = _sizes(node), map(node.input, range(6))
    if bits not in (2, 4, 8) or size < 16 or size & (size - 1) or min(k, n) <= 0:
        return f"it takes no matrix of {k} by {n} in {bits}-bit blocks of {size}"
    if order or node.attributes.get("weight_prepacked") or not node.attributes.get("transB", 1):
        return "it takes only weights in their plain order"
    if not (a and b and scales) or b.element_type is not ElementType.UINT8 or 0 in (b.shape or ()):
        return "it needs uint8 weights and their scales"
    floats = [scales, bias, None if zeros and zeros.element_type is b.element_type else zeros]
    if a.element_type not in FLOATS or any(v and v.element_type != a.element_type for v in floats):
        return "its scales, zero points and bias must have the input's float type"
    return None


def _block_rule(node: Node, a: Any, *others: Any) -> Any:
    k, n, bits, size = _sizes(node)
    require(a[-1:] == (k,), f"the input's last size must be K, {k}")
    count, zeros = -(-k // size), node.input(3)
    is_packed = zeros is not None and zeros.element_type is ElementType.UINT8
    per_row = count * size * bits // 8, count, -(-count * bits // 8) if is_packed else count, 0, 1
    for index, (shape, each) in enumerate(zip(others, per_row, strict=False), 1):
        fits = shape is None or math.prod(shape) == n * each
        require(fits, f"input {index} must have {n * each} elements")
    return [(*a[:-1], n)], None


@OPERATORS.operator(
    "com.microsoft.MatMulNBits",
    dtypes=[*FLOATS, ElementType.UINT8],
    decline=_unusual_blocks,
    rule=_block_rule,
)
def block_matmul(op: ArrayOperation) -> Function:
    """Dequantise some columns at a time, and multiply by those.

    A byte holds several neighbours along K. They are unpacked into planes, since that vectorises,
    and the input's elements are put in the same order.
    """
    (k, n, bits, size), shape = _sizes(op.node), op.shape
    count, planes, mask = -(-k // size), 8 // bits, (1 << bits) - 1
    chunk = _CPU_CHUNK if op.library.device.type == "cpu" else _GPU_CHUNK
    step = max(chunk // (count * size), 1)
    shifts = op.constant(np.arange(0, 8, bits, dtype=np.uint8))

    def compute(
        a: Any, b: Any, scales: Any, zeros: Any = None, _: Any = None, bias: Any = None
    ) -> Any:
        x = functional.pad(a, (0, count * size - k)) if k % size else a
        x = x.reshape(-1, count * size // planes, planes).mT.reshape(-1, count * size)
        if zeros is not None and zeros.dtype is torch.uint8:
            zeros = ((zeros.reshape(n, -1, 1) >> shifts) & mask).reshape(n, -1)[:, :count]
        zeros = None if zeros is None else zeros.reshape(n, 1, count, 1).to(a.dtype)
        b, scales, parts = b.reshape(n, 1, -1), scales.reshape(n, 1, count, 1), []
        for start in range(0, n, step):
            columns = slice(start, start + step)
            w = (b[columns] >> shifts[:, None]).bitwise_and_(mask).to(a.dtype)
            w = w.view(-1, planes, count, size // planes)
            w.sub_(1 << bits - 1 if zeros is None else zeros[columns]).mul_(scales[columns])
            parts.append(functional.linear(x, w.view(-1, count * size)))
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return (y if bias is None else y.add_(bias.reshape(n))).view(shape)

    return at_full_precision(op, compute)
