"""Operators that pick elements, or mark positions."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._composites import add_lowering, composite
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, numpy_kernel, operator
from ortcore_cpu._types import BOOL, INTEGERS, MOVABLE, NUMBERS, STRING
from ortcore_providers import Array, ElementType, Node

native("TopK", types=NUMBERS, widen=True)
native("Compress", types=MOVABLE)
composite("ReverseSequence", types=MOVABLE)(add_lowering)


@operator("NonZero", types=NUMBERS | BOOL, widen=True)
def non_zero_numbers(node: Node, emit: Emitter) -> None:
    emit.step(node.op_type, [emit.cast(node.reads[0], ElementType.BOOL)], node.outputs)


@numpy_kernel("NonZero", types=STRING | {ElementType.COMPLEX64, ElementType.COMPLEX128})
def non_zero(x: Array) -> Array:
    marked = np.asarray(x != ("" if x.dtype == object else 0))
    return np.argwhere(marked).T


@numpy_kernel("Unique")
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    source = x.reshape(-1) if axis is None else x
    # Ranks stand in for the elements, since NumPy cannot compare slices of every type.
    sortable = source.astype(np.float32) if source.dtype.kind == "V" else source
    ranks = np.unique(sortable, return_inverse=True)[1].reshape(source.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis or 0)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    chosen = first[order]
    return source.take(chosen, axis or 0), chosen, np.argsort(order)[inverse.ravel()], counts[order]


@operator("OneHot", types=MOVABLE, typed_input=2)
def one_hot(node: Node, emit: Emitter) -> None:
    indices, depth, values = node.reads
    wide = ElementType.INT64 if indices.element_type in INTEGERS else ElementType.DOUBLE
    inputs = [emit.cast(indices, wide), emit.cast(depth, ElementType.INT64), values]
    emit.step(node.op_type, inputs, node.outputs, node.attributes)


@numpy_kernel("Hardmax", widen=True, types=NUMBERS)
def hardmax(x: Array, *, axis: int) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@operator("EyeLike")
def eye_like(node: Node, emit: Emitter) -> None:
    marks = emit.temporary(ElementType.BOOL)
    emit.step(node.op_type, node.inputs, [marks], node.attributes)
    emit.lower(Node("Cast", (marks,), node.outputs, {"to": node.writes[0].element_type}))


@numpy_kernel("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    target = ElementType(to)
    return x.view(np.uint8) != 0 if target is ElementType.BOOL else x.view(target.dtype)
