"""Activation functions."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family

FAMILY = Family()


@FAMILY.lowers("Relu")
def relu(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Max", build.required(0), 0)


@FAMILY.lowers("LeakyRelu", widen=True)
@FAMILY.lowers("PRelu")
def leaky_relu(node: Node, build: LoweringBuilder) -> Value:
    x, slope = build.required(0), build.input(1) or node.attributes["alpha"]
    return build.add("Where", build.add("Less", x, 0), build.add("Mul", x, slope), x)


@FAMILY.lowers("ThresholdedRelu", widen=True)
def thresholded_relu(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return build.add("Where", build.add("Less", node.attributes["alpha"], x), x, 0)


@FAMILY.lowers("Shrink")
def shrink(node: Node, build: LoweringBuilder) -> Value:
    x = build.floating(build.required(0))
    limit, bias = node.attributes["lambd"], node.attributes["bias"]
    upper = build.add("Where", build.add("Less", limit, x), build.add("Sub", x, bias), 0)
    return build.add("Where", build.add("Less", x, -limit), build.add("Add", x, bias), upper)


@FAMILY.lowers("Celu Elu Selu", widen=True)
def exponential_linear(node: Node, build: LoweringBuilder) -> Value:
    x, alpha = build.required(0), node.attributes["alpha"]
    exponent = build.add("Div", x, alpha) if node.op_type == "Celu" else x
    lower = build.add("Mul", build.add("Expm1", exponent), alpha)
    y = build.add("Where", build.add("Less", x, 0), lower, x)
    return build.scaled(y, node.attributes.get("gamma", 1))


@FAMILY.lowers("Sigmoid", widen=True)
def sigmoid(node: Node, build: LoweringBuilder) -> Value:
    decay = build.add("Exp", build.add("Neg", build.required(0)))
    return build.add("Div", 1, build.add("Add", decay, 1))


@FAMILY.lowers("HardSigmoid HardSwish", widen=True)
def hard_sigmoid(node: Node, build: LoweringBuilder) -> Value:
    x, alpha = build.required(0), node.attributes.get("alpha", 1 / 6)
    line = build.add("Add", build.add("Mul", x, alpha), node.attributes.get("beta", 0.5))
    gate = build.add("Clip", line, 0, 1)
    return gate if node.op_type == "HardSigmoid" else build.add("Mul", x, gate)


@FAMILY.lowers("Softplus", widen=True)
def softplus(node: Node, build: LoweringBuilder) -> Value:
    """ONNX's own body, log(exp(x) + 1), overflows for a large x and gives 0 for a small one."""
    x = build.required(0)
    decay = build.add("Exp", build.add("Neg", build.add("Abs", x)))
    return build.add("Add", build.add("Relu", x), build.add("Log1p", decay))


@FAMILY.lowers("Softsign", widen=True)
def softsign(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return build.add("Div", x, build.add("Add", build.add("Abs", x), 1))


@FAMILY.lowers("Mish", widen=True)
def mish(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return build.add("Mul", x, build.add("Tanh", build.add("Softplus", x)))


@FAMILY.lowers("Swish", widen=True)
def swish(node: Node, build: LoweringBuilder) -> Value:
    x = build.required(0)
    return build.add("Mul", x, build.add("Sigmoid", build.scaled(x, node.attributes["alpha"])))


@FAMILY.lowers("Gelu", widen=True)
def gelu(node: Node, build: LoweringBuilder) -> Value:
    x, approximation = build.required(0), node.attributes["approximate"]
    if approximation == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), in which nothing cancels.
        cubic = build.add("Mul", build.add("Mul", x, x), build.add("Mul", x, 0.044715))
        twice = build.add("Mul", build.add("Add", x, cubic), math.sqrt(8 / math.pi))
        return build.add("Mul", x, build.add("Sigmoid", twice))
    if approximation != "none":
        raise ValueError(f"the approximation {approximation!r} is unknown")
    erf = build.add("Erf", build.add("Mul", x, math.sqrt(0.5)))
    return build.add("Mul", build.add("Mul", x, 0.5), build.add("Add", erf, 1))


@FAMILY.lowers("GeGLU SwiGLU", widen=True)
def gated(node: Node, build: LoweringBuilder) -> Value:
    activation = "Gelu" if node.op_type == "GeGLU" else "Swish"
    gate = build.add(activation, build.required(0), **node.attributes)
    return build.add("Mul", gate, build.required(1))


@FAMILY.lowers("Dropout")
def dropout(node: Node, build: LoweringBuilder) -> list[Value]:
    x, training = build.required(0), build.input(2)
    if training is not None and any(build.integers(training)):
        raise ValueError("it draws random numbers")
    return [x, build.add("Expand", build.constant(True, ElementType.BOOL), build.shape(x))]
