"""Operators that compute each element of their output from the same element of their inputs."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Evaluation, Family, Resolved, require
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, broadcast

FAMILY = Family()
_BOOL = [ElementType.BOOL]


def _same_width(node: Node) -> None:
    source, target = node.reads[0].element_type, ElementType(node.attributes["to"])
    require(source and source.bits == target.bits, f"{source} and {target} differ in width")


@FAMILY.rule(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    ortcore.RoundToFloat16"""
)
@FAMILY.rule("IsInf IsNaN RegexFullMatch", types=_BOOL, fixed_outputs=[0])
@FAMILY.rule("Cast", types=["to"])
@FAMILY.rule("BitCast", types=["to"], validate=_same_width)
@FAMILY.rule("CastLike", types=[1])
@FAMILY.rule("ortcore.ConvertFloats", types=lambda node: [value.type for value in node.writes])
def unary(node: Node, x: Shape, *_: Shape) -> Resolved:
    return [x], None


@FAMILY.rule("Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub")
@FAMILY.rule("StringConcat Sum Xor")
@FAMILY.rule("Equal Greater GreaterOrEqual Less LessOrEqual", types=_BOOL, fixed_outputs=[0])
@FAMILY.rule("Where", types=[1], fixed_inputs=[0])
@FAMILY.rule("PRelu")  # The slope may enlarge the input, as in onnxruntime.
def elementwise(node: Node, *operands: Shape) -> Resolved:
    return [broadcast(*operands)], None


@FAMILY.kernel_rule("PRelu")
def standard_prelu(node: Node, x: Shape, slope: Shape) -> Resolved:
    check.broadcasts_to(slope, x, "the slope")
    return [x], None


@FAMILY.rule("GeGLU SwiGLU")
def gated(node: Node, gate: Shape, value: Shape) -> Resolved:
    if gate is not UNKNOWN:
        check.shape(value, gate, "B")
    return [value if gate is UNKNOWN else gate], None


@FAMILY.rule("Clip")
def clip(node: Node, x: Shape, low: Shape | None = None, high: Shape | None = None) -> Resolved:
    check.one_element(low, "min")
    check.one_element(high, "max")
    return [x], None


@FAMILY.rule("Dropout", types=[0, *_BOOL])
def dropout(node: Node, x: Shape, *settings: Shape | None) -> Resolved:
    for setting in settings:
        check.one_element(setting, "each of ratio and training_mode")
    return [x, x], None


FAMILY.evaluates("Where", only_moves=True)(lambda op, test, x, y: np.where(test, x, y))
FAMILY.evaluates("CastLike")(lambda op, x, like: x.astype(like.dtype, copy=False))


@FAMILY.evaluates("Cast")
def _cast(op: Evaluation, x: Array) -> Array:
    return x.astype(ElementType(op.node.attributes["to"]).dtype, copy=False)


@FAMILY.evaluates("Div Mod")
def _divide(op: Evaluation, a: Array, b: Array) -> Any:
    if b.dtype.kind != "f" and not b.all():
        raise ZeroDivisionError("integer division by zero")
    if op.node.op_type == "Mod":
        return np.fmod(a, b) if op.node.attributes["fmod"] else np.mod(a, b)
    # ONNX rounds an integer quotient towards zero, but NumPy rounds it down.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@FAMILY.evaluates("Pow")
def _power(op: Evaluation, x: Array, y: Array) -> Any:
    if "f" in (x.dtype.kind, y.dtype.kind):
        return np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    exponent = np.where(y < 0, y & 1, y).astype(np.uint64)
    result = np.power(x.astype(np.uint64), exponent).astype(x.dtype)
    return np.where((y < 0) & (np.abs(x) != 1), x.dtype.type(0), result)


@FAMILY.evaluates("Clip")
def _clip(op: Evaluation, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@FAMILY.evaluates("Cos Exp Log Sin Tanh")
def _in_float64(op: Evaluation, x: Array) -> Any:
    """Round once, so that the result does not depend on which of NumPy's kernels this CPU gets."""
    return getattr(np, op.node.op_type.lower())(x, dtype=np.float64).astype(x.dtype)


_UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}


@FAMILY.evaluates(" ".join(_UFUNCS))
def _apply(op: Evaluation, *operands: Array) -> Any:
    ufunc = _UFUNCS[op.node.op_type]
    return ufunc(*operands) if ufunc.nin == 1 else functools.reduce(ufunc, operands)
