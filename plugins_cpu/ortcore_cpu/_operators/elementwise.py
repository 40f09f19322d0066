"""Operators that compute each element from those at the same place, with broadcasting."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import ANY, BOOL, FLOATS, INTEGERS, MOVABLE, NUMBERS, SIGNED, STRING
from ortcore_providers import ElementType, Node

native("Add", "Sub", "Mul", "Div", "Mod", "PRelu", "Clip", types=NUMBERS, widen=True)
native("Less", "LessOrEqual", "Abs", "Sign", types=NUMBERS, widen=True)
native("Equal", types=NUMBERS | BOOL, widen=True)
native("And", "Or", "Xor", "Not", types=BOOL)
native("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", types=INTEGERS)
native("Where", types=MOVABLE, typed_input=1)
native("Neg", "Relu", types=FLOATS | SIGNED, widen=True)
native(
    *("Sqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p", "Erf", "Ceil", "Floor", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
    *("Asinh", "Acosh", "Atanh", "Sigmoid", "Softplus", "Softsign", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Swish"),
    types=FLOATS,
    widen=True,
)


@operator("Greater", "GreaterOrEqual", types=NUMBERS, widen=True)
def greater(node: Node, emit: Emitter) -> None:
    emit.step(node.op_type.replace("Greater", "Less"), node.inputs[::-1], node.outputs)


@operator("Equal", types=STRING)
def equal_strings(node: Node, emit: Emitter) -> None:
    emit.step("EqualStrings", node.inputs, node.outputs)


@operator("Sum", "Mean", types=FLOATS, widen=True)
@operator("Min", "Max", types=NUMBERS, widen=True)
def variadic(node: Node, emit: Emitter) -> None:
    name = node.op_type if node.op_type in ("Min", "Max") else "Add"
    element_type = node.writes[0].element_type or ElementType.FLOAT
    total, *others = node.inputs
    steps = [(name, other) for other in others]
    if node.op_type == "Mean":
        steps.append(("Div", emit.constant(np.array(len(node.inputs), element_type.dtype))))
    if not steps:
        emit.step("Identity", [total], node.outputs, view=True)
    for count, (name, other) in enumerate(steps, 1):
        result = node.writes[0] if count == len(steps) else emit.temporary(element_type)
        emit.step(name, [total, other], [result])
        total = result


@operator("Pow", types=FLOATS | {ElementType.INT32, ElementType.INT64}, widen=True)
def power(node: Node, emit: Emitter) -> None:
    base, exponent = node.inputs
    assert base is not None
    assert exponent is not None
    if base.element_type in INTEGERS and exponent.element_type in INTEGERS - {ElementType.UINT64}:
        exponent = emit.cast(exponent, ElementType.INT64)
    elif not base.element_type is exponent.element_type is ElementType.FLOAT:
        exponent = emit.cast(exponent, ElementType.DOUBLE)
    emit.step("Pow", [base, exponent], node.outputs)


@operator("Selu", types=FLOATS, widen=True)
def selu(node: Node, emit: Emitter) -> None:
    attributes = {"alpha": node.attributes["alpha"], "beta": node.attributes["gamma"]}
    emit.step("Selu", node.inputs, node.outputs, attributes)


@operator("Shrink", types=NUMBERS, widen=True)
def shrink(node: Node, emit: Emitter) -> None:
    attributes = {"alpha": node.attributes["lambd"], "beta": node.attributes["bias"]}
    emit.step("Shrink", node.inputs, node.outputs, attributes)


@operator("Mish", types=FLOATS, widen=True)
def mish(node: Node, emit: Emitter) -> None:
    softplus, gate = (emit.temporary(node.writes[0].element_type) for _ in range(2))
    emit.step("Softplus", node.inputs, [softplus])
    emit.step("Tanh", [softplus], [gate])
    emit.step("Mul", [gate, *node.inputs], node.outputs)


def _known_approximation(node: Node) -> str | None:
    given = node.attributes.get("approximate", "none")
    return None if given in ("none", "tanh") else f"approximate is {given!r}, not none or tanh"


@operator("Gelu", types=FLOATS, widen=True, guard=_known_approximation)
def gelu(node: Node, emit: Emitter) -> None:
    name = "GeluTanh" if node.attributes.get("approximate") == "tanh" else "GeluErf"
    emit.step(name, node.inputs, node.outputs)


@operator("IsNaN", "IsInf", types=ANY - STRING - {ElementType.COMPLEX64, ElementType.COMPLEX128})
def classify(node: Node, emit: Emitter) -> None:
    x = node.reads[0]
    if x.element_type not in FLOATS:
        x = emit.cast(x, ElementType.FLOAT)
    wanted = {"detect_nan": 1} if node.op_type == "IsNaN" else node.attributes
    emit.step("Classify", [x], node.outputs, wanted)
