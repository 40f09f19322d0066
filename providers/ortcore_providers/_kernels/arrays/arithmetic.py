"""Elementwise operators and MatMul, over the array API standard."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._kernels.arrays.library import (
    EVERYTHING,
    FLOATS,
    HALVES,
    INTEGERS,
    NUMBERS,
    SIGNED,
)
from ortcore_providers._kernels.arrays.table import ArrayOperation, ArrayTable, Function

OPERATORS = ArrayTable()
_BOOL = (ElementType.BOOL,)


def _direct(dtypes: Sequence[ElementType], **functions: str | Function) -> None:
    """Register functions of the namespace by name. Python's operators skip a wrapper's cost."""

    def build(op: ArrayOperation) -> Function:
        given = functions[op.node.op_type]
        function: Function = getattr(op.xp, given) if isinstance(given, str) else given
        if len(op.node.inputs) == 2 or op.node.op_type not in ("Max", "Min", "Sum"):
            return function
        return lambda *arrays: functools.reduce(function, arrays)

    OPERATORS.operator(*functions, dtypes=dtypes)(build)


_direct(FLOATS, Sin="sin", Cos="cos", Tan="tan", Asin="asin", Acos="acos", Atan="atan")
_direct(FLOATS, Sinh="sinh", Cosh="cosh", Tanh="tanh", Asinh="asinh", Acosh="acosh", Atanh="atanh")
_direct(FLOATS, Exp="exp", Expm1="expm1", Log="log", Log1p="log1p", Sqrt="sqrt", IsNaN="isnan")
_direct(FLOATS, Floor="floor", Ceil="ceil", Round="round", Sum=operator.add)
_direct(NUMBERS, Abs=operator.abs, Neg=operator.neg, Max="maximum", Min="minimum")
_direct(NUMBERS, Add=operator.add, Sub=operator.sub, Mul=operator.mul, MatMul=operator.matmul)
_direct(NUMBERS, Less=operator.lt, LessOrEqual=operator.le)
_direct(NUMBERS, Greater=operator.gt, GreaterOrEqual=operator.ge)
_direct(EVERYTHING, Equal=operator.eq, Where="where")
_direct(_BOOL, And=operator.and_, Or=operator.or_, Xor=operator.xor, Not=operator.invert)
_direct(INTEGERS, BitwiseAnd=operator.and_, BitwiseOr=operator.or_, BitwiseXor=operator.xor)
_direct(INTEGERS, BitwiseNot=operator.invert)


def widened(op: ArrayOperation, function: Function) -> Function:
    """Return `function`, computing in float32 if the output is a 16-bit float."""
    if op.element_type not in HALVES:
        return function
    astype, wide, dtype = op.xp.astype, op.xp.float32, op.dtype
    return lambda *arrays: astype(function(*[astype(x, wide) for x in arrays]), dtype)


@OPERATORS.operator("Cast", dtypes=EVERYTHING)
def cast(op: ArrayOperation) -> Function:
    astype, dtype = op.xp.astype, op.dtype
    return lambda x: astype(x, dtype, copy=False)


@OPERATORS.operator("Div")
def divide_floats(op: ArrayOperation) -> Function:
    if op.shape_of(1) == op.shape:
        return operator.truediv
    # JAX multiplies by the reciprocal of a divisor that it broadcasts itself, which rounds twice.
    broadcast_to, shape = op.xp.broadcast_to, op.shape
    return lambda a, b: a / broadcast_to(b, shape)


@OPERATORS.operator("Mod")
def float_remainder(op: ArrayOperation) -> Function:
    xp = op.xp
    if not op.attributes["fmod"]:
        return widened(op, xp.remainder)
    return widened(op, lambda a, b: xp.copysign(xp.remainder(abs(a), abs(b)), a))


def _check_divisors(nonzero: Array) -> None:
    if not nonzero.all():
        raise ValueError("integer division by zero")


@OPERATORS.operator("Div", "Mod", dtypes=INTEGERS)
def divide_integers(op: ArrayOperation) -> Function:
    xp, is_signed = op.xp, op.element_type in SIGNED
    is_div = op.node.op_type == "Div"
    truncates = is_signed and (is_div or op.attributes["fmod"])
    one = op.constant(np.ones((), op.element_type.dtype))

    def divide(a: Any, b: Any) -> Any:
        # A processor traps on a divisor of 0, and on the least integer over -1.
        safe = xp.where((b == 0) | (b == -1) if is_signed else b == 0, one, b)
        result = a // safe if is_div else a % safe
        if truncates:  # The standard rounds the quotient down, and ONNX towards zero.
            low = (a % safe != 0) & ((a < 0) != (safe < 0))
            result = xp.where(low, result + one if is_div else result - safe, result)
        return xp.where(b == -1, -result, result) if is_signed and is_div else result

    if (divisors := op.known(1)) is not None:
        _check_divisors(divisors)
        return divide
    op.verify(_check_divisors)
    return lambda a, b: (divide(a, b), xp.all(b != 0))


def _power_types(node: Node) -> list[ElementType]:
    base, exponent = (value.element_type for value in node.inputs if value)
    return [ElementType.DOUBLE] if base in INTEGERS and exponent in FLOATS else []


@OPERATORS.operator("Pow", dtypes=NUMBERS, needs=_power_types)
def power(op: ArrayOperation) -> Function:
    xp, dtype, dtypes = op.xp, op.dtype, op.library.dtypes
    base, exponent = (value.element_type for value in op.node.inputs if value)
    if base in INTEGERS and exponent in INTEGERS:
        return _integer_power(op, exponent)
    if base is exponent:
        return operator.pow
    wide = dtypes.get(ElementType.DOUBLE, xp.float32)
    return lambda x, y: xp.astype(xp.astype(x, wide) ** xp.astype(y, wide), dtype)


def _integer_power(op: ArrayOperation, exponent: ElementType) -> Function:
    """Square and multiply. Libraries refuse negative exponents, or read only their low bits."""
    xp, known = op.xp, op.known(1)
    bits = exponent.bits if known is None else max(int(known.max()), 1).bit_length()
    zero, one = (op.constant(np.array(n, op.element_type.dtype)) for n in (0, 1))

    def integer_power(x: Any, y: Any) -> Any:
        result, square = one, x
        for bit in range(bits):
            result = xp.where((y >> bit) & 1 != 0, result * square, result)
            square = square * square
        return xp.where((y < 0) & (abs(x) != 1), zero, result)

    return integer_power


@OPERATORS.operator("BitShift", dtypes=INTEGERS)
def shift(op: ArrayOperation) -> Function:
    """An amount that is negative, or the width or more, shifts every bit out."""
    xp, bits = op.xp, op.element_type.bits
    move = operator.lshift if op.attributes["direction"] == "LEFT" else operator.rshift
    last = op.constant(np.array(bits - 1, op.element_type.dtype))

    def bit_shift(x: Any, amount: Any) -> Any:
        fits = (amount >= 0) & (amount < bits)
        y = move(x, xp.where(fits, amount, last))
        return xp.where(fits, y, move(y, 1))

    return bit_shift


@functools.cache
def _erf_polynomials(is_double: bool) -> tuple[list[float], list[float]]:
    """Return P and Q, highest power first.

    Up to 1, erf(x) = x P(x^2), which is its Taylor series. From 1 to 6, beyond which it rounds to
    1, erf(x) = 1 - exp(-x^2) Q(2.4 / x - 1.4), where Q interpolates at Chebyshev points.
    """
    terms = range(19 if is_double else 11)
    near = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in terms]
    scaled = np.vectorize(lambda t: math.erfc(x := 2.4 / (t + 1.4)) * math.exp(x * x))
    chebyshev = np.polynomial.chebyshev
    far = chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 23 if is_double else 9))
    return near[::-1], far.tolist()[::-1]


def _horner(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda total, each: total * x + each, coefficients)


@OPERATORS.operator("Erf")
def erf(op: ArrayOperation) -> Function:
    """The standard has no erf."""
    xp, (near, far) = op.xp, _erf_polynomials(op.element_type is ElementType.DOUBLE)

    def compute(x: Any) -> Any:
        t = xp.clip(abs(x), 1.0, 6.0)
        large = xp.copysign(1.0 - xp.exp(-t * t) * _horner(far, 2.4 / t - 1.4), x)
        return xp.where(abs(x) > 1.0, large, x * _horner(near, x * x))

    return widened(op, compute)
