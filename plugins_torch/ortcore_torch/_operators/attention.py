"""The attention node that the standard rewrites fuse."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ortcore_providers import ArrayOperation, ArrayTable, AttentionSizes
from ortcore_torch._operators.common import Function, at_full_precision

OPERATORS = ArrayTable()


def split_heads(x: Any, head_size: int) -> Any:
    """[batch, tokens, heads * head_size] -> [batch, heads, tokens, head_size]"""
    return x.unflatten(2, (x.shape[2] // head_size, head_size)).transpose(1, 2)


def _arranger(op: ArrayOperation, position: int, wanted: tuple[int, ...]) -> Function:
    """Return the function that gives Q, K or V the shape `wanted`, which the fast kernels need."""
    batch, heads, tokens, size = wanted
    if not op.attributes["head_size"]:
        return (lambda x: x) if op.shape_of(position) == wanted else lambda x: x.expand(wanted)
    if op.shape_of(position) == (batch, tokens, heads * size):
        return lambda x: x.reshape(batch, tokens, heads, size).transpose(1, 2)
    return lambda x: split_heads(x, size).expand(wanted)


def _nan_for_dead_rows(q: Any, k: Any, mask: Any) -> Any:
    """Return NaN for each row that can have no finite score, and 0 for the others.

    PyTorch gives zeros for a row of -inf, where Softmax gives NaN. Sums show infinities.
    """
    wide = torch.promote_types(q.dtype, torch.float32)
    total = q.sum(3, True, dtype=wide).add_(k.sum(3, True, dtype=wide).abs_().amin(2, True))
    total.mul_(0)
    return total if mask is None else total.add_(mask.amax(3, True).mul_(0))


@OPERATORS.operator("ortcore.Attention")
def attention(op: ArrayOperation) -> Function:
    sizes: AttentionSizes = op.geometry
    scale, zero_nan, is_joined = (op.attributes[n] for n in ("scale", "zero_nan", "head_size"))
    shape = op.shape
    if not sizes.keys:
        return lambda q, *_: q.new_zeros(shape)
    queries = _arranger(op, 0, (*sizes[:3], sizes.head_size))
    keys = _arranger(op, 1, (*sizes[:2], sizes.keys, sizes.head_size))
    values = _arranger(op, 2, (*sizes[:2], sizes.keys, sizes.value_head_size))
    given = op.shape_of(3) if op.node.input(3) else ()
    mask_shape = (1,) * (4 - len(given)) + given

    def compute(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        q, k, v = queries(q), keys(k), values(v)
        if mask is not None and given != mask_shape:
            mask = mask.reshape(mask_shape)
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        if zero_nan:  # Weights of 0 still carry a NaN or an infinity of V.
            y = torch.where(y.isnan(), (v * 0).sum(2, keepdim=True), y)
        else:
            y.add_(_nan_for_dead_rows(q, k, mask))
        return y.transpose(1, 2).reshape(shape) if is_joined else y

    return at_full_precision(op, compute)
