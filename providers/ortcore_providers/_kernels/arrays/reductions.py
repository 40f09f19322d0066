"""Reductions, cumulative sums and sorting, over the array API standard."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._kernels.arrays.arithmetic import widened
from ortcore_providers._kernels.arrays.library import EVERYTHING, FLOATS, NUMBERS
from ortcore_providers._kernels.arrays.movement import along
from ortcore_providers._kernels.arrays.table import ArrayOperation, ArrayTable, Function

OPERATORS = ArrayTable(NUMBERS)


@OPERATORS.operator("ReduceSum", "ReduceProd")
def accumulate(op: ArrayOperation) -> Function:
    axes, keep = op.geometry, bool(op.attributes["keepdims"])
    if not axes:
        return lambda x: x
    reduce = op.xp.sum if op.node.op_type == "ReduceSum" else op.xp.prod
    return widened(op, lambda x: reduce(x, axis=axes, dtype=x.dtype, keepdims=keep))


@OPERATORS.operator("ReduceMax", "ReduceMin", dtypes=EVERYTHING)
def extreme(op: ArrayOperation) -> Function:
    xp, axes, keep = op.xp, op.geometry, bool(op.attributes["keepdims"])
    is_max, is_bool = op.node.op_type == "ReduceMax", op.element_type is ElementType.BOOL
    if not axes:
        return lambda x: x
    if 0 in op.shape_of(0) and not is_bool:
        dtype = op.element_type.dtype
        ends: tuple[Any, Any] = (np.inf, -np.inf)
        if op.element_type not in FLOATS:
            ends = np.iinfo(dtype).max, np.iinfo(dtype).min
        identity = xp.broadcast_to(op.constant(np.array(ends[is_max], dtype)), op.shape)
        return lambda x: identity
    reduce = ((xp.min, xp.max), (xp.all, xp.any))[is_bool][is_max]
    if op.element_type not in FLOATS:
        return lambda x: reduce(x, axis=axes, keepdims=keep)
    nan = op.constant(np.array(np.nan, op.element_type.dtype))

    def keeping_nan(x: Any) -> Any:
        """JAX's own maximum and minimum drop a NaN in a long axis."""
        has_nan = xp.any(xp.isnan(x), axis=axes, keepdims=keep)
        return xp.where(has_nan, nan, reduce(x, axis=axes, keepdims=keep))

    return keeping_nan


@OPERATORS.operator("ArgMax", "ArgMin")
def position(op: ArrayOperation) -> Function:
    xp, axis, keep, dtype = op.xp, op.geometry, bool(op.attributes["keepdims"]), op.dtype
    find, last = xp.argmax if op.node.op_type == "ArgMax" else xp.argmin, op.shape_of(0)[axis] - 1

    def first(x: Any) -> Any:
        return xp.astype(find(x, axis=axis, keepdims=keep), dtype, copy=False)

    if op.attributes["select_last_index"]:
        return lambda x: last - first(xp.flip(x, axis=axis))
    return first


@OPERATORS.operator("CumSum")
def cumulative_sum(op: ArrayOperation) -> Function:
    xp, axis = op.xp, op.geometry
    reverse, exclusive = bool(op.attributes["reverse"]), bool(op.attributes["exclusive"])
    kept = along(axis, slice(0, op.shape[axis]))

    def compute(x: Any) -> Any:
        x = xp.flip(x, axis=axis) if reverse else x
        y = xp.cumulative_sum(x, axis=axis, dtype=x.dtype, include_initial=exclusive)[kept]
        return xp.flip(y, axis=axis) if reverse else y

    return widened(op, compute)


@OPERATORS.operator("TopK")
def top_k(op: ArrayOperation) -> Function:
    xp, axis, largest = op.xp, op.geometry, bool(op.attributes["largest"])
    kept = along(axis, slice(0, op.shape[axis]))

    def compute(x: Any) -> tuple[Any, Any]:
        order = xp.argsort(x, axis=axis, descending=largest, stable=True)[kept]
        return xp.take_along_axis(x, order, axis=axis), xp.astype(order, xp.int64, copy=False)

    return compute
