"""Operators that move, select or generate elements, over the array API standard."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._kernels.arrays.library import EVERYTHING, FLOATS, NUMBERS
from ortcore_providers._kernels.arrays.table import ArrayOperation, ArrayTable, Function
from ortcore_providers._kernels.strides import strides_of

OPERATORS = ArrayTable(EVERYTHING)


def along(axis: int, part: slice) -> tuple[Any, ...]:
    """Return the index that takes a part of one axis."""
    return *[slice(None)] * axis, part, ...


@OPERATORS.operator("Transpose")
def transpose(op: ArrayOperation) -> Function:
    permute, axes = op.xp.permute_dims, op.geometry
    return lambda x: permute(x, axes)


@OPERATORS.operator("Expand")
def expand(op: ArrayOperation) -> Function:
    broadcast, shape = op.xp.broadcast_to, op.shape
    return lambda x: broadcast(x, shape)


@OPERATORS.operator("Concat")
def concat(op: ArrayOperation) -> Function:
    """An empty part is left out, since its other sizes need not fit."""
    join, axis = op.xp.concat, op.geometry
    kept = [index for index in range(len(op.node.inputs)) if op.shape_of(index)[axis]]
    return lambda *parts: join([parts[index] for index in kept], axis=axis)


@OPERATORS.operator("Slice")
def slice_(op: ArrayOperation) -> Function:
    """PyTorch has no negative steps, so those are taken forwards and then flipped."""
    flip, backwards = op.xp.flip, tuple(i for i, r in enumerate(op.geometry) if r.step < 0)
    forwards = [taken[::-1] if taken.step < 0 else taken for taken in op.geometry]
    index = (*[slice(taken[0], taken[-1] + 1, taken.step) for taken in forwards], ...)
    return (lambda x: flip(x[index], axis=backwards)) if backwards else operator.itemgetter(index)


@OPERATORS.operator("Split")
def split(op: ArrayOperation) -> Function:
    axis, starts = op.geometry
    parts = [
        value and along(axis, slice(start, start + op.shape_of(value)[axis]))
        for start, value in zip(starts, op.node.outputs, strict=True)
    ]
    if not any(parts[1:]):
        return operator.itemgetter(parts[0])
    return lambda x: [part and x[part] for part in parts]


@OPERATORS.operator("Range", dtypes=NUMBERS)
def range_(op: ArrayOperation) -> Function:
    start, delta = op.geometry
    steps = np.arange(*op.shape, dtype=np.float64 if op.element_type in FLOATS else np.int64)
    result = op.constant((start + steps * delta).astype(op.element_type.dtype))
    return lambda: result


def _gather(op: ArrayOperation) -> Function:
    xp, axis, shape = op.xp, op.geometry, op.shape
    return lambda x, indices: xp.reshape(xp.take(x, xp.reshape(indices, (-1,)), axis=axis), shape)


def _gather_elements(op: ArrayOperation) -> Function:
    xp, axis = op.xp, op.geometry
    part = tuple(slice(None if i == axis else size) for i, size in enumerate(op.shape))
    return lambda x, indices: xp.take_along_axis(x[part], indices, axis=axis)


def _other_reduction(node: Node) -> str | None:
    name = node.attributes.get("reduction", "none")
    return None if name in ("none", "add", "mul", "max", "min") else f"it has no reduction {name!r}"


def _combiner(op: ArrayOperation) -> Function | None:
    xp, name = op.xp, op.attributes["reduction"]
    if name == "none":
        return None
    if op.element_type is ElementType.BOOL:
        return operator.or_ if name in ("add", "max") else operator.and_
    functions = {"add": operator.add, "mul": operator.mul, "max": xp.maximum, "min": xp.minimum}
    function: Function = functions[name]
    return function


def _scatter_elements(op: ArrayOperation) -> Function:
    """The standard cannot scatter, so sort the updates by target, and let each element look.

    The updates of one target are then neighbours, and a scan reduces them into the last one.
    """
    xp, axis, shape, given = op.xp, op.geometry, op.shape, op.shape_of(1)
    if 0 in given:
        return lambda x, *_: x
    size, strides, combine = math.prod(shape), strides_of(shape), _combiner(op)
    index_type = op.index_type(max(size, math.prod(given)))
    dtype, device = op.library.dtypes[index_type], op.library.device
    offsets = [
        op.constant((grid * strides[i]).astype(index_type.dtype))
        for i, grid in enumerate(np.indices(given, sparse=True))
        if i != axis
    ]
    steps = [1 << power for power in range((given[axis] - 1).bit_length())]

    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        targets = xp.reshape(sum(offsets, indices * strides[axis]), (-1,))
        order = xp.argsort(targets, stable=True)
        targets, values = xp.take(targets, order), xp.take(xp.reshape(updates, (-1,)), order)
        for step in steps if combine else ():
            same, later = targets[step:] == targets[:-step], values[step:]
            merged = xp.where(same, combine and combine(values[:-step], later), later)
            values = xp.concat([values[:step], merged])
        everywhere = xp.arange(size, dtype=dtype, device=device)
        last = xp.clip(xp.searchsorted(targets, everywhere, side="right") - 1, min=0)
        old, new = xp.reshape(x, (-1,)), xp.take(values, last)
        is_updated = xp.take(targets, last) == everywhere
        return xp.reshape(xp.where(is_updated, combine(old, new) if combine else new, old), shape)

    return scatter


_INDEXING = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "ScatterElements": _scatter_elements,
}


@OPERATORS.operator(*_INDEXING, decline=_other_reduction)
def with_device_indices(op: ArrayOperation) -> Function:
    return op.with_checked_indices(_INDEXING[op.node.op_type](op))


@OPERATORS.operator(*_INDEXING, decline=_other_reduction, host=[1])
def with_host_indices(op: ArrayOperation) -> Function:
    """A device that lacks the indices' type gets them in its own, once their range is checked."""
    function = with_device_indices(op)
    return lambda x, *others: function(x, None, *others)
