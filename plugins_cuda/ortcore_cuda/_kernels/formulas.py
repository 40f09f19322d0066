"""Elementwise operators as C++ expressions.

All the text of a generated kernel comes from this file. A model only selects from it. Its
numbers are passed as arguments, and its names are never used.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ortcore_cuda._kernels.launch import C_TYPES, FLOATS, INTEGERS
from ortcore_providers import Declined, ElementType, Node

_LIBRARY = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Sin Sinh Sqrt Tan Tanh"
_ON_FLOATS = {
    **{name: f"{name.lower()}f({{0}})" for name in _LIBRARY.split()},
    "Abs": "fabsf({0})",
    "Add": "{0} + {1}",
    "Celu": "{0} > 0 ? {0} : {alpha} * expm1f({0} / {alpha})",
    "Div": "{0} / {1}",
    "Elu": "{0} < 0 ? {alpha} * expm1f({0}) : {0}",
    "Gelu": "gelu({0})",
    "GeluTanh": "gelu_tanh({0})",
    "HardSigmoid": "unit_clip({alpha} * {0} + {beta})",
    "HardSwish": "{0} * unit_clip({0} / 6 + 0.5f)",
    "IsNaN": "{0} != {0}",
    "LeakyRelu": "{0} < 0 ? {alpha} * {0} : {0}",
    "Mish": "{0} * tanhf(softplus({0}))",
    "Mod": "signed_rest(fmodf({0}, {1}), {1}, {fmod} != 0)",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Pow": "{1} == 2 ? {0} * {0} : powf({0}, float({1}))",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Reciprocal": "1 / {0}",
    "Round": "rintf({0})",
    "Selu": "{gamma} * ({0} > 0 ? {0} : {alpha} * expm1f({0}))",
    "Sigmoid": "sigmoid({0})",
    "Softplus": "softplus({0})",
    "Softsign": "{0} / (1 + fabsf({0}))",
    "Sub": "{0} - {1}",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "ThresholdedRelu": "{0} > {alpha} ? {0} : 0.0f",
}
# These are the primitives. Other operators are lowered to them.
_DOUBLE_LIBRARY = "Atan Cos Erf Exp Floor Log Sin Sqrt Tanh"
_ON_DOUBLES = {
    **{name: f"{name.lower()}({{0}})" for name in _DOUBLE_LIBRARY.split()},
    **{name: _ON_FLOATS[name] for name in ("Add", "Div", "Mul", "Neg", "Sub")},
    "Abs": "fabs({0})",
    "Mod": "signed_rest(fmod({0}, {1}), {1}, {fmod} != 0)",
    "Pow": "{1} == 2 ? {0} * {0} : pow({0}, double({1}))",
}
# Signed overflow is undefined in C++, so integers wrap as unsigned ones.
_ON_INTEGERS = {
    "Abs": "{0} < 0 ? 0 - u64({0}) : u64({0})",
    "Add": "u64({0}) + u64({1})",
    "BitShift": "shift_right({0}, {1})",
    "BitShiftLeft": "shift_left({0}, {1})",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseNot": "~{0}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "Div": "divide({0}, {1}, reporter)",
    "Mod": "modulo({0}, {1}, {fmod} != 0, reporter)",
    "Mul": "u64({0}) * u64({1})",
    "Neg": "0 - u64({0})",
    "Pow": "integer_power({0}, {1})",
    "Sub": "u64({0}) - u64({1})",
}
_ON_ANY = {
    "And": "{0} && {1}",
    "Cast": "{0}",
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Not": "!{0}",
    "Or": "{0} || {1}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "Where": "{0} ? {1} : {2}",
    "Xor": "{0} != {1}",
}
_FOLDS = {"Max": "larger", "Min": "smaller", "Sum": "Plus()", "Mean": "Plus()"}
_NUMBERS = ("alpha", "beta", "gamma", "fmod")
_TABLES: dict[ElementType | None, dict[str, str]] = {
    **dict.fromkeys(FLOATS, _ON_FLOATS),
    **dict.fromkeys(INTEGERS, _ON_INTEGERS),
    ElementType.DOUBLE: _ON_DOUBLES,
}
# The forms that an attribute's value selects.
_VARIANTS = {"GeluTanh": ("approximate", "tanh"), "BitShiftLeft": ("direction", "LEFT")}

OPERATORS = sorted({*_ON_FLOATS, *_ON_INTEGERS, *_ON_ANY, *_FOLDS, "Clip"} - {*_VARIANTS})
MAX_OPERANDS = 16  # A kernel's arguments must fit in 4 KiB.


@dataclass(frozen=True, slots=True)
class Formula:
    """One operation of a chain. An operand is an index into the chain's inputs and results."""

    text: str
    operands: tuple[int, ...]
    element_type: ElementType
    numbers: tuple[tuple[str, float], ...] = ()


def float_formula(name: str, operands: tuple[int, ...], element_type: ElementType) -> Formula:
    return Formula(_ON_FLOATS.get(name) or _ON_ANY[name], operands, element_type)


def formula_of(node: Node) -> Formula | Declined:
    """Return a node as a chain of one, over the inputs that it does not omit."""
    types = [value.element_type for value in node.inputs if value is not None]
    result = node.writes[0].element_type
    variants = (key for key, pair in _VARIANTS.items() if node.attributes.get(pair[0]) == pair[1])
    name = next(variants, node.op_type)
    if result not in C_TYPES or not all(each in C_TYPES for each in types):
        return f"the {node.op_type} kernel does not take these types"
    if len(types) > MAX_OPERANDS:
        return f"the {node.op_type} kernel takes at most {MAX_OPERANDS} inputs"
    if name in _FOLDS and (types[0] in FLOATS or name in ("Max", "Min")):
        terms = [f"{{{index}}}" for index in range(len(types))]
        text = functools.reduce(lambda a, b: f"{_FOLDS[name]}({a}, {b})", terms)
        text += f" / {len(types)}" if name == "Mean" else ""
    elif name == "Clip":
        text = "{0}" if node.input(1) is None else "larger({0}, {1})"
        text = text if node.input(2) is None else f"smaller({text}, {{{len(types) - 1}}})"
    elif not (text := _TABLES.get(types[0], {}).get(name) or _ON_ANY.get(name, "")):
        return f"the {node.op_type} kernel does not take {types[0]}"
    numbers = tuple((key, float(node.attributes[key])) for key in _NUMBERS if f"{{{key}}}" in text)
    assert result is not None
    return Formula(text, tuple(range(len(types))), result, numbers)
