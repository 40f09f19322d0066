"""Elementwise operators and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ortcore_providers import Array, Axis, ElementType, Node, ReducedAxes, shape_rule
from ortcore_providers._simulated.launch import (
    EVERYTHING,
    FLOATS,
    INTEGERS,
    NARROW,
    NUMBERS,
    STORED,
    Op,
    operation,
)


def _each(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function that NumPy lacks."""
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _fold(ufunc: np.ufunc, op: Op, *operands: Array) -> Any:
    return ufunc(*operands) if ufunc.nin == 1 else functools.reduce(ufunc, operands)


def _ufuncs(dtypes: Any, **ufuncs: np.ufunc) -> None:
    for name, ufunc in ufuncs.items():
        operation(name, dtypes=dtypes)(functools.partial(_fold, ufunc))


_ufuncs(FLOATS, Ceil=np.ceil, Floor=np.floor, Round=np.rint, Reciprocal=np.reciprocal, Sum=np.add)
_ufuncs(FLOATS, Cos=np.cos, Sin=np.sin, Tanh=np.tanh, Exp=np.exp, Log=np.log, Sqrt=np.sqrt)
_ufuncs(FLOATS, Atan=np.arctan, IsNaN=np.isnan)
_ufuncs(INTEGERS, BitwiseAnd=np.bitwise_and, BitwiseXor=np.bitwise_xor)
_ufuncs(NUMBERS, Abs=np.abs, Neg=np.negative, Sign=np.sign, Max=np.maximum, Min=np.minimum)
_ufuncs(NUMBERS, Add=np.add, Sub=np.subtract, Mul=np.multiply, Greater=np.greater, Less=np.less)
_ufuncs(NUMBERS, GreaterOrEqual=np.greater_equal, LessOrEqual=np.less_equal)
_ufuncs(EVERYTHING, Equal=np.equal)
_ufuncs([bool], And=np.logical_and, Or=np.logical_or, Xor=np.logical_xor, Not=np.logical_not)

operation("CastLike", dtypes=EVERYTHING)(lambda op, x, like: x)
operation("Where", dtypes=EVERYTHING)(lambda op, condition, x, y: np.where(condition, x, y))
operation("Mean")(lambda op, *xs: functools.reduce(np.add, xs) / len(xs))
operation("Erf")(lambda op, x: _each(math.erf, x))
operation("Relu", dtypes=NUMBERS)(lambda op, x: np.maximum(x, 0))
operation("LeakyRelu")(lambda op, x: np.where(x < 0, op.attributes["alpha"] * x, x))
operation("PRelu", rule=shape_rule("Mul"))(lambda op, x, slope: np.where(x < 0, slope * x, x))
operation("Elu")(lambda op, x: np.where(x < 0, op.attributes["alpha"] * np.expm1(x), x))
operation("Sigmoid")(lambda op, x: _sigmoid(x))
operation("Swish")(lambda op, x: x * _sigmoid(op.attributes["alpha"] * x))
operation("Softplus")(lambda op, x: np.logaddexp(0, x))
operation("HardSwish")(lambda op, x: x * np.clip(x / 6 + 0.5, 0, 1))


def _rounds_to_powers(node: Node) -> str | None:
    rounds = node.writes[0].element_type is ElementType.FLOAT8E8M0
    return "the Cast kernel does not round to float8_e8m0fnu" if rounds else None


@operation("Cast", dtypes=STORED, decline=_rounds_to_powers)
def cast(op: Op, x: Array) -> Any:
    target = ElementType(op.attributes["to"])
    if ElementType.of(x.dtype) in NARROW:
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if target not in NARROW:
        return x
    if "int" in str(target):
        return x.astype(np.int64)
    largest = float(ml_dtypes.finfo(target.dtype).max)  # type: ignore[no-untyped-call]
    saturates = op.attributes["saturate"] or target.bits < 8
    return np.clip(x.astype(np.float64), -largest, largest) if saturates else x


@operation("HardSigmoid")
def hard_sigmoid(op: Op, x: Array) -> Any:
    return np.clip(op.attributes["alpha"] * x + op.attributes["beta"], 0, 1)


def _unknown_approximation(node: Node) -> str | None:
    name = node.attributes["approximate"]
    return None if name in ("none", "tanh") else f"the approximation {name!r} is unknown"


@operation("Gelu", decline=_unknown_approximation)
def gelu(op: Op, x: Array) -> Any:
    if op.attributes["approximate"] == "tanh":
        return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return x / 2 * _each(math.erfc, x / -math.sqrt(2))


@operation("Div", dtypes=NUMBERS)
def divide(op: Op, a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ZeroDivisionError("integer division by zero")
    # ONNX rounds an integer quotient towards zero; NumPy rounds it down.
    return (a - np.fmod(a, b)) // b


@operation("Mod", dtypes=NUMBERS)
def modulo(op: Op, a: Array, b: Array) -> Any:
    if a.dtype.kind != "f" and not b.all():
        raise ZeroDivisionError("integer division by zero")
    return np.fmod(a, b) if op.attributes["fmod"] else np.mod(a, b)


@operation("Pow", dtypes=NUMBERS)
def power(op: Op, x: Array, y: Array) -> Any:
    if "f" in (x.dtype.kind, y.dtype.kind):
        return np.power(x, y)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    result = np.power(x.astype(np.uint64), np.where(y < 0, y & 1, y).astype(np.uint64))
    return np.where((y < 0) & (np.abs(x) != 1), 0, result)


@operation("BitShift", dtypes=INTEGERS)
def shift(op: Op, x: Array, y: Array) -> Any:
    return x << y if op.attributes["direction"] == "LEFT" else x >> y


@operation("Clip", dtypes=NUMBERS)
def clip(op: Op, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


def _total(op: Op[ReducedAxes], x: Array) -> Any:
    return x.sum(op.geometry, np.float64 if x.dtype.kind == "f" else x.dtype).reshape(op.shape)


operation("ReduceSum", dtypes=NUMBERS)(_total)
operation("ReduceL1")(lambda op, x: _total(op, np.abs(x)))
operation("ReduceL2")(lambda op, x: np.sqrt(_total(op, np.square(x, dtype=np.float64))))
operation("ReduceSumSquare")(lambda op, x: _total(op, np.square(x)))
operation("ReduceProd", dtypes=NUMBERS)(lambda op, x: x.prod(op.geometry).reshape(op.shape))
operation("ReduceMin")(lambda op, x: x.min(op.geometry, initial=np.inf).reshape(op.shape))


@operation("ReduceMax", dtypes=EVERYTHING)
@operation("GlobalMaxPool")
def reduce_max(op: Op[ReducedAxes], x: Array) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else x.dtype.kind == "f" and -np.inf
    return x.max(op.geometry, initial=lowest).reshape(op.shape)


@operation("ReduceMean", "GlobalAveragePool")
def reduce_mean(op: Op[ReducedAxes], x: Array) -> Any:
    return _total(op, x) / math.prod(x.shape[axis] for axis in op.geometry)


def _arg_reduce(find: Callable[[Array, int], Any], op: Op[Axis], x: Array) -> Any:
    axis = op.geometry
    if op.attributes["select_last_index"]:
        return np.reshape(x.shape[axis] - 1 - find(np.flip(x, axis), axis), op.shape)
    return np.reshape(find(x, axis), op.shape)


operation("ArgMax", dtypes=NUMBERS)(lambda op, x: _arg_reduce(np.argmax, op, x))
operation("ArgMin", dtypes=NUMBERS)(lambda op, x: _arg_reduce(np.argmin, op, x))


@operation("TopK", dtypes=NUMBERS)
def top_k(op: Op[Axis], x: Array) -> list[Array]:
    axis = op.geometry
    if op.attributes["largest"]:  # Of equal elements, the first still comes first.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    indices = order.take(np.arange(next(filter(None, op.shapes))[axis]), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@operation("CumSum", dtypes=NUMBERS)
def cumulative_sum(op: Op[Axis], x: Array) -> Any:
    order = slice(None, None, -1 if op.attributes["reverse"] else 1)
    sums = np.moveaxis(x, op.geometry, 0)[order].cumsum(0, x.dtype)
    if op.attributes["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, op.geometry)
