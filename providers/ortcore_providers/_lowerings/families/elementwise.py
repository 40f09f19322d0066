"""Arithmetic, comparisons, logic and the elementary functions."""

from __future__ import annotations

import functools
import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, LoweringBuilder
from ortcore_providers._lowerings.family import Family

FAMILY = Family()

# From here on, x * x + 1 rounds to x * x even in float64, and soon overflows float32.
_LARGE = 1e8


@FAMILY.lowers("Neg")
def negate(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Mul", build.required(0), -1)


@FAMILY.lowers("Reciprocal")
def reciprocal(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Div", 1, build.required(0))


@FAMILY.lowers("Sum Mean", widen=True)
def total(node: Node, build: LoweringBuilder) -> Value:
    result = functools.reduce(functools.partial(build.add, "Add"), filter(None, build.inputs))
    return result if node.op_type == "Sum" else build.add("Div", result, len(node.inputs))


@FAMILY.lowers("Clip")
def clip(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    for index, operator in ((1, "Max"), (2, "Min")):
        if bound := build.input(index):
            x = build.add(operator, x, build.reshape(bound, []))
    return x


@FAMILY.lowers("CastLike")
def cast_like(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Cast", build.required(0), to=int(build.element_type(1)), **node.attributes)


def _with_sign(build: LoweringBuilder, magnitude: Value | float, x: Value) -> Value:
    """Give `magnitude` the sign of `x`. A zero or a NaN in `x` stays as it is."""
    if not isinstance(magnitude, Value):
        magnitude = build.scalar(magnitude, x.element_type)
    below = build.add("Where", build.add("Less", x, 0), build.add("Mul", magnitude, -1), x)
    return build.add("Where", build.add("Less", 0, x), magnitude, below)


@FAMILY.lowers("Sign")
def sign(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Add", _with_sign(build, 1, build.required(0)), 0)  # -0 + 0 is 0.


@FAMILY.lowers("Ceil")
def ceil(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Neg", build.add("Floor", build.add("Neg", build.required(0))))


@FAMILY.lowers("Round")
def round_to_even(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    size = build.add("Abs", x)
    whole = build.add("Floor", size)
    fraction, half = build.add("Sub", size, whole), build.add("Mul", whole, 0.5)
    is_odd = build.add("Less", build.add("Floor", half), half)
    odd_tie = build.add("And", build.add("Equal", fraction, 0.5), is_odd)
    up = build.add("Or", build.add("Less", 0.5, fraction), odd_tie)
    return _with_sign(build, build.add("Where", up, build.add("Add", whole, 1), whole), x)


@FAMILY.lowers("Greater")
def greater(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Less", build.required(1), build.required(0))


@FAMILY.lowers("GreaterOrEqual LessOrEqual")
def or_equal(node: Node, build: LoweringBuilder) -> Value:
    a, b = build.inputs if node.op_type == "LessOrEqual" else build.inputs[::-1]
    return build.add("Or", build.add("Less", a, b), build.add("Equal", a, b))


def _comparable(build: LoweringBuilder) -> Value:
    """Return the input, as float32 if it is an 8-bit float."""
    x = build.required(0)
    return x if x.element_type in FLOATS else build.cast(x, ElementType.FLOAT)


@FAMILY.lowers("IsNaN")
def is_nan(node: Node, build: LoweringBuilder) -> Value:
    x = _comparable(build)
    return build.add("Not", build.add("Equal", x, x))


@FAMILY.lowers("IsInf")
def is_infinite(node: Node, build: LoweringBuilder) -> Value:
    x = _comparable(build)
    positive, negative = node.attributes["detect_positive"], node.attributes["detect_negative"]
    if not positive and not negative:
        return build.add("Less", x, -math.inf)
    x = build.add("Abs", x) if positive and negative else x
    return build.add("Equal", x, math.inf if positive else -math.inf)


@FAMILY.lowers("Xor")
def exclusive_or(node: Node, build: LoweringBuilder) -> Value:
    both = build.add("And", *build.inputs)
    return build.add("And", build.add("Or", *build.inputs), build.add("Not", both))


@FAMILY.lowers("BitwiseOr")
def bitwise_or(node: Node, build: LoweringBuilder) -> Value:
    one, both = (build.add(name, *build.inputs) for name in ("BitwiseXor", "BitwiseAnd"))
    return build.add("BitwiseXor", one, both)


@FAMILY.lowers("BitwiseNot")
def bitwise_not(node: Node, build: LoweringBuilder) -> Value:
    return build.add("BitwiseXor", build.required(0), -1)


@FAMILY.lowers("Expm1", widen=True)
def expm1(node: Node, build: LoweringBuilder) -> Value:
    """tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    x = build.required(0)
    slope = build.add("Tanh", build.add("Mul", x, 0.5))
    return build.add("Mul", slope, build.add("Add", build.add("Exp", x), 1))


@FAMILY.lowers("Log1p", widen=True)
def log1p(node: Node, build: LoweringBuilder) -> Value:
    """log(u) for u = 1 + x, scaled by x / (u - 1) to undo the rounding of u."""
    x = build.required(0)
    u = build.add("Add", x, 1)
    plain = build.add("Log", u)
    corrected = build.add("Mul", plain, build.add("Div", x, build.add("Sub", u, 1)))
    small = build.add("Where", build.add("Equal", u, 1), x, corrected)
    return build.add("Where", build.add("Less", x, 1), small, plain)


@FAMILY.lowers("Tan", widen=True)
def tan(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return build.add("Div", build.add("Sin", x), build.add("Cos", x))


@FAMILY.lowers("Asin", widen=True)
def asin(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    square = build.add("Mul", build.add("Sub", 1, x), build.add("Add", 1, x))
    return build.add("Atan", build.add("Div", x, build.add("Sqrt", square)))


@FAMILY.lowers("Acos", widen=True)
def acos(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    ratio = build.add("Div", build.add("Sub", 1, x), build.add("Add", 1, x))
    return build.add("Mul", build.add("Atan", build.add("Sqrt", ratio)), 2)


@FAMILY.lowers("Cosh Sinh", widen=True)
def hyperbolic(node: Node, build: LoweringBuilder) -> Value:
    """exp(|x|) is taken in two halves, since it overflows before cosh(x) does."""
    x = build.required(0)
    root = build.add("Exp", build.add("Mul", build.add("Abs", x), 0.5))
    rising = build.add("Mul", build.add("Mul", root, 0.5), root)
    cosh = build.add("Add", rising, build.add("Div", 0.25, rising))
    return cosh if node.op_type == "Cosh" else build.add("Mul", build.add("Tanh", x), cosh)


def _log1p_or_log_of_twice(build: LoweringBuilder, excess: Value, x: Value) -> Value:
    far = build.add("Add", build.add("Log", x), math.log(2))
    return build.add("Where", build.add("Less", _LARGE, x), far, build.add("Log1p", excess))


@FAMILY.lowers("Asinh", widen=True)
def asinh(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    size, square = build.add("Abs", x), build.add("Mul", x, x)
    root = build.add("Sqrt", build.add("Add", square, 1))
    excess = build.add("Add", size, build.add("Div", square, build.add("Add", root, 1)))
    return _with_sign(build, _log1p_or_log_of_twice(build, excess, size), x)


@FAMILY.lowers("Acosh", widen=True)
def acosh(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    below, above = build.add("Sub", x, 1), build.add("Add", x, 1)
    root = build.add("Mul", build.add("Sqrt", below), build.add("Sqrt", above))
    return _log1p_or_log_of_twice(build, build.add("Add", below, root), x)


@FAMILY.lowers("Atanh", widen=True)
def atanh(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    logarithms = build.add("Log1p", x), build.add("Log1p", build.add("Neg", x))
    return build.add("Mul", build.add("Sub", *logarithms), 0.5)
