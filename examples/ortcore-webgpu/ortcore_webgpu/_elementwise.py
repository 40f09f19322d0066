"""Operators that compute each element from the same element of each input."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_providers import Call, ElementType, Node, Tensor
from ortcore_webgpu._shaders import Parameters, Shader, each, shader

_UNARY = {
    "Abs": "abs(a)",
    "Erf": "erf(a)",
    "Exp": "exponential(a)",
    "Neg": "-a",
    "Relu": "larger(a, 0)",
    "Sigmoid": "sigmoid(a)",
    "Sqrt": "sqrt(a)",
    "Tanh": "hyperbolic_tangent(a)",
}
_BINARY = {
    "Add": "a + b",
    "Div": "a / b",
    "Max": "larger(a, b)",
    "Min": "smaller(a, b)",
    "Mul": "a * b",
    "Pow": "power(a, b)",
    "Sub": "a - b",
}


def _formula(call: Call, p: Parameters, inputs: Sequence[Tensor | None], formula: str) -> Shader:
    """Compute `formula` of the inputs `a`, `b` and `c`, which are broadcast."""
    loads = [
        f"let {'abc'[index]} = x{index}[{p.broadcast('i', x.shape, call.output.shape)}];"
        for index, x in enumerate(inputs)
        if x is not None
    ]
    return each(p, call.output.size, f"{' '.join(loads)} y0[i] = {formula};")


@shader(*_UNARY)
def unary(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _formula(call, p, [x], _UNARY[call.node.op_type])


@shader(*_BINARY)
def binary(call: Call, p: Parameters, a: Tensor, b: Tensor) -> Shader:
    return _formula(call, p, [a, b], _BINARY[call.node.op_type])


@shader("Gelu")
def gelu(call: Call, p: Parameters, x: Tensor) -> Shader:
    approximation = "a * sigmoid(1.595769122 * (a + 0.044715 * a * a * a))"
    exact = call.attributes["approximate"] != "tanh"
    return _formula(call, p, [x], "gelu(a)" if exact else approximation)


@shader("Clip")
def clip(call: Call, p: Parameters, x: Tensor, *bounds: Tensor | None) -> Shader:
    low, high = (*bounds, None, None)[:2]
    raised = "a" if low is None else "larger(a, b)"
    return _formula(call, p, [x, *bounds], raised if high is None else f"smaller({raised}, c)")


def _training(node: Node) -> str | None:
    return "the kernel has no training mode" if node.attributes["training_mode"] else None


@shader("BatchNormalization", decline=_training)
def batch_normalization(call: Call, p: Parameters, x: Tensor, *_: Tensor) -> Shader:
    channel = p.offset("i", x.shape, [int(axis == 1) for axis in range(len(x.shape))])
    deviation = f"sqrt(x4[c] + {p(call.attributes['epsilon'])})"
    body = f"let c = {channel}; y0[i] = (x0[i] - x3[c]) / {deviation} * x1[c] + x2[c];"
    return each(p, x.size, body)


def _not_to_float(node: Node) -> str | None:
    to_float = node.writes[0].element_type is ElementType.FLOAT
    return None if to_float else "the Cast kernel makes float32 only"


@shader("Cast", dtypes=["float32", "int32", "int64"], decline=_not_to_float)
def cast(call: Call, p: Parameters, x: Tensor) -> Shader:
    word = {
        ElementType.FLOAT: "x0[i]",
        ElementType.INT32: "bitcast<u32>(f32(i32(x0[i])))",
        ElementType.INT64: "bitcast<u32>(from_int64(x0[2 * i], x0[2 * i + 1]))",
    }[x.element_type]
    return each(p, x.size, f"y0[i] = {word};", element="u32")
