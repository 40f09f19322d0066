"""The activations that a step can apply to its result. See csrc/steps/elementwise/activation.h."""

import math

from ortcore_providers import Node

ACTIVATIONS = (
    "Clip",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Sigmoid",
    "Swish",
    "Tanh",
)


def activation_attributes(node: Node) -> dict[str, str | float] | None:
    """Return what makes a step apply `node`, one of `ACTIVATIONS`; None if it cannot."""
    name = node.op_type
    alpha, beta = node.attributes.get("alpha", 1.0), node.attributes.get("beta", 0.0)
    if name == "Gelu":
        if node.attributes["approximate"] not in ("none", "tanh"):
            return None
        name = "GeluTanh" if node.attributes["approximate"] == "tanh" else name
    elif name == "Clip":
        alpha, beta = _bound(node, 1, -math.inf), _bound(node, 2, math.inf)
        if alpha is None or beta is None:
            return None
    return {"activation": name, "activation_alpha": alpha, "activation_beta": beta}


def _bound(clip: Node, index: int, default: float) -> float | None:
    value = clip.input(index)
    if value is None:
        return default
    if value.constant is None or value.constant.size != 1:
        return None
    return float(value.constant.numpy().item())
