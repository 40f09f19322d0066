"""Operators that reduce axes, or choose elements along one."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Evaluation, Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Shape,
    may_reach,
    replaced,
    static,
    symbols,
)

FAMILY = Family()
_INT64 = ElementType.INT64


def _reduced(node: Node, x: Shape, axes: tuple[int, ...]) -> Shape:
    if node.attributes["keepdims"]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


def _axis_or_scalar(axis: int, x: Shape) -> int:
    """A scalar may be reduced along axis 0 or -1, as in PyTorch and onnxruntime."""
    return check.axis(axis, len(x) or 1)


@FAMILY.rule("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean", resolved=[1])
@FAMILY.rule("ReduceMin ReduceProd ReduceSum ReduceSumSquare", resolved=[1])
def reduce(node: Node, x: Shape, axes: Array | None = None) -> Resolved:
    given, keeps = [] if axes is None else check.integers(axes, "axes"), node.attributes["keepdims"]
    if given is UNKNOWN or static(given) is None:
        return [symbols(len(x)) if keeps else UNKNOWN], None
    if not given and not node.attributes["noop_with_empty_axes"]:
        if x is UNKNOWN and not keeps:
            return [()], None
        given = list(range(len(x)))
    chosen = tuple(sorted({_axis_or_scalar(axis, x) for axis in given}))[: len(x)]
    return [_reduced(node, x, chosen)], chosen


@FAMILY.rule("ArgMax ArgMin", types=[_INT64], fixed_outputs=[0])
def arg_reduce(node: Node, x: Shape) -> Resolved:
    axis = _axis_or_scalar(node.attributes["axis"], x)
    return [_reduced(node, x, (axis,))], axis


@FAMILY.kernel_rule("ArgMax ArgMin")
def standard_arg_reduce(node: Node, x: Shape) -> Resolved:
    axis = check.axis(node.attributes["axis"], len(x))
    require_at_run(x[axis], f"axis {axis} has no elements to choose from")
    return arg_reduce(node, x)


@FAMILY.rule("TopK", types=[0, _INT64], resolved=[1], fixed_outputs=[1])
def top_k(node: Node, x: Shape, k: Array) -> Resolved:
    axis, count = check.axis(node.attributes["axis"], len(x)), check.scalar(k, "K")
    fits = may_reach(count, 0) and may_reach(x[axis], count)
    require(fits, f"K is {count}, but axis {axis} has {x[axis]} elements")
    return [replaced(x, axis, count)] * 2, axis


_UFUNCS: dict[str, np.ufunc] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
    "ReduceProd": np.multiply,
    "ReduceSum": np.add,
}


@FAMILY.evaluates(" ".join(_UFUNCS))
def _reduce(op: Evaluation, x: Array, *_: Array) -> Any:
    if not op.geometry:
        return x
    ufunc = _UFUNCS[op.node.op_type]
    initial: Any = ufunc.identity
    if initial is None:
        ends: tuple[Any, Any] = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        initial = ends[ufunc is np.minimum]
    wide = np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype
    return ufunc.reduce(x, op.geometry, wide, initial=initial).astype(x.dtype).reshape(op.shapes[0])
