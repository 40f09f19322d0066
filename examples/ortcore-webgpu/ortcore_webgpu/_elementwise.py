"""Operators that compute each element from the same element of each input."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ortcore_providers import Call, ElementType, Node, Progression, Tensor
from ortcore_webgpu._shaders import (
    KERNELS,
    Parameters,
    Shader,
    each,
    launch,
    new_flag,
    raise_if_set,
    shader,
)
from ortcore_webgpu._types import COMPUTED, INTEGERS, MOVED, NUMBERS, family

_NAMES = "abcdefg"  # With the output, these fill the eight bindings that every adapter has.

# In a formula, {0} stands for the family of the operands' type.
_FLOAT_UNARY = {
    "Abs": "abs(a)",
    "Atan": "arctangent(a)",
    "Cos": "select(not_a_number(a), cos(a), is_finite(a))",
    "Erf": "erf(a)",
    "Exp": "exponential(a)",
    "Floor": "floor(a)",
    "Log": "logarithm(a)",
    "Neg": "-a",
    "Relu": "float_larger(a, 0)",
    "Sigmoid": "sigmoid(a)",
    "Sin": "select(not_a_number(a), sin(a), is_finite(a))",
    "Sqrt": "sqrt(a)",
    "Tanh": "hyperbolic_tangent(a)",
}
_BINARY = {
    "Add": "{0}_add(a, b)",
    "And": "a & b",
    "BitwiseAnd": "a & b",
    "BitwiseXor": "a ^ b",
    "Equal": "truth({0}_equal(a, b))",
    "Less": "truth({0}_less(a, b))",
    "Mul": "{0}_multiply(a, b)",
    "Or": "a | b",
}


def _formula(
    call: Call, p: Parameters, inputs: Sequence[Tensor | None], formula: str, check: str = ""
) -> Shader:
    """Compute `formula` of the inputs `a`, `b` and so on, which are broadcast, after `check`."""
    loads = [
        f"let {_NAMES[index]} = get_x{index}({p.broadcast('i', x.shape, call.output.shape)});"
        for index, x in enumerate(inputs)
        if x is not None
    ]
    return each(p, call.output.size, f"{' '.join(loads)} {check} set_y0(i, {formula});")


@shader(*_FLOAT_UNARY)
def unary(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _formula(call, p, [x], _FLOAT_UNARY[call.node.op_type])


@shader("Abs", dtypes=INTEGERS)
def integer_abs(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _formula(call, p, [x], "int_abs(a)" if family(x.element_type) == "int" else "a")


@shader("Not", dtypes=["bool"])
def not_(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _formula(call, p, [x], "truth(is_zero(a))")


@shader(*_BINARY, dtypes=COMPUTED)
def binary(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    return _formula(call, p, [a, b], _BINARY[call.node.op_type].format(family(a.element_type)))


@shader("Sub", dtypes=NUMBERS)
def subtract(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    is_float = a.element_type is ElementType.FLOAT
    return _formula(call, p, [a, b], "a - b" if is_float else "int_add(a, negated(b, true))")


def _too_many(node: Node) -> str | None:
    return f"the kernel takes {len(_NAMES)} inputs" if len(node.inputs) > len(_NAMES) else None


@shader("Max", "Min", dtypes=NUMBERS, decline=_too_many)
def extreme(call: Call, p: Parameters, *inputs: Tensor) -> Shader:
    choice = "larger" if call.node.op_type == "Max" else "smaller"
    pair = f"{family(call.output.element_type)}_{choice}({{}}, {{}})"
    return _formula(call, p, inputs, functools.reduce(pair.format, _NAMES[: len(inputs)]))


@shader("Div", "Mod")
def float_division(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    remainder = "float_remainder(a, b)" if call.attributes.get("fmod") else "float_modulo(a, b)"
    return _formula(call, p, [a, b], "a / b" if call.node.op_type == "Div" else remainder)


@KERNELS.kernel("Div", "Mod", dtypes=INTEGERS)
def integer_division(call: Call, a: Tensor, b: Tensor) -> None:
    remainder = "{0}_divide(a, b).zw" if call.attributes.get("fmod") else "{0}_modulo(a, b)"
    formula = "{0}_divide(a, b).xy" if call.node.op_type == "Div" else remainder

    def build(p: Parameters) -> Shader:
        check = "if (is_zero(b)) { y1[0] = 1; return; }"
        return _formula(call, p, [a, b], formula.format(family(a.element_type)), check)

    launch(call, None, build, [a, b], [call.output, flag := new_flag(call)])
    raise_if_set(call, flag, "an integer divisor of zero")


def _float_power_of_integer(node: Node) -> str | None:
    base, exponent = (x and x.element_type is ElementType.FLOAT for x in node.inputs)
    return "float32 cannot hold an integer's power exactly" if exponent and not base else None


@shader("Pow", dtypes=NUMBERS, decline=_float_power_of_integer)
def power(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    exponent = family(b.element_type)
    if a.element_type is not ElementType.FLOAT:
        return _formula(call, p, [a, b], f"{exponent}_power(a, b)")
    if exponent == "float":
        return _formula(call, p, [a, b], "power(a, b)")
    # The exponent's last bit gives the sign, and float32 may not hold that bit.
    magnitude = f"power(abs(a), {exponent}_to_float(b))"
    return _formula(call, p, [a, b], f"with_sign_of({magnitude}, select(1.0, a, (b.x & 1) == 1))")


@shader("BitShift", dtypes=INTEGERS)
def shift(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    right = f"{family(a.element_type)}_shift_right(a, b)"
    is_left = call.attributes["direction"] == "LEFT"
    return _formula(call, p, [a, b], "shift_left(a, b)" if is_left else right)


@shader("Where", dtypes=MOVED)
def where(call: Call, p: Parameters, test: Tensor, x: Tensor, y: Tensor) -> Shader:
    return _formula(call, p, [test, x, y], "select(b, c, is_zero(a))")


@shader("Gelu")
def gelu(call: Call, p: Parameters, x: Tensor) -> Shader:
    approximation = "a * sigmoid(1.595769122 * (a + 0.044715 * a * a * a))"
    exact = call.attributes["approximate"] != "tanh"
    return _formula(call, p, [x], "gelu(a)" if exact else approximation)


@shader("Clip")
def clip(call: Call, p: Parameters, x: Tensor, *bounds: Tensor | None) -> Shader:
    low, high = (*bounds, None, None)[:2]
    raised = "a" if low is None else "float_larger(a, b)"
    return _formula(
        call, p, [x, *bounds], raised if high is None else f"float_smaller({raised}, c)"
    )


def _training(node: Node) -> str | None:
    return "the kernel has no training mode" if node.attributes["training_mode"] else None


@shader("BatchNormalization", decline=_training)
def batch_normalization(call: Call, p: Parameters, x: Tensor, *_: Tensor) -> Shader:
    channel = p.offset("i", x.shape, [int(axis == 1) for axis in range(len(x.shape))])
    deviation = f"sqrt(x4[c] + {p(call.attributes['epsilon'])})"
    body = f"let c = {channel}; y0[i] = (x0[i] - x3[c]) / {deviation} * x1[c] + x2[c];"
    return each(p, x.size, body)


@shader("Cast", dtypes=COMPUTED)
def cast(call: Call, p: Parameters, x: Tensor) -> Shader:
    source, target = family(x.element_type), call.output.element_type
    if target is ElementType.BOOL:
        formula = (
            "truth((bitcast<u32>(a) << 1) != 0)" if source == "float" else "truth(!is_zero(a))"
        )
    elif target is ElementType.FLOAT:
        formula = "a" if source == "float" else f"{source}_to_float(a)"
    else:
        formula = "float_to_int(a)" if source == "float" else "a"
    return _formula(call, p, [x], formula)


@shader("Range", dtypes=NUMBERS)
def range_(call: Call[Progression], p: Parameters) -> Shader:
    element_type = call.output.element_type
    start, delta = (p.element(number, element_type) for number in call.geometry)
    kind, index = (
        family(element_type),
        "f32(i)" if element_type is ElementType.FLOAT else "widen(i)",
    )
    value = f"{kind}_add({start}, {kind}_multiply({index}, {delta}))"
    return each(p, call.output.size, f"set_y0(i, {value});")
