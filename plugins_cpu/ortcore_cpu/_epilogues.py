"""What the CPU's matmul, convolution and normalisation steps can fuse.

The activations are those of csrc/steps/elementwise/activation.h.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortcore_providers import Epilogue, Node, Rewrite, RewriteContext, rewrite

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
    """Return the attributes that make a step apply one of `ACTIVATIONS`, or None if it cannot."""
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


def projection_rule(
    epilogue: Epilogue,
    shared_count: int,
    residual: int,
    merge_attributes: Callable[[Sequence[Node]], Mapping[str, Any] | None],
) -> Rewrite:
    """Make the rule that computes an Attention's Q, K and V with one matmul of three outputs.

    The matmuls must agree on their first `shared_count` inputs, and omit the input `residual`. The
    other inputs are listed again for each output. `merge_attributes` returns None to refuse.
    """

    @rewrite("ortcore.Attention")
    def merge_projections(attention: Node, context: RewriteContext) -> list[Node] | None:
        old = attention.reads[:3]
        matmuls = [node for value in old if (node := epilogue.producer(value, context))]
        if len(matmuls) != 3 or old != attention.inputs[:3]:
            return None
        shared = matmuls[0].inputs[:shared_count]
        if shared[residual] or any(node.inputs[:shared_count] != shared for node in matmuls):
            return None
        if (attributes := merge_attributes(matmuls)) is None:
            return None
        inputs = (*shared, *(value for node in matmuls for value in node.inputs[shared_count:]))
        new = tuple(map(context.new_value, old))
        return [
            replace(matmuls[0], inputs=inputs, outputs=new, attributes=attributes),
            replace(attention, inputs=(*new, *attention.inputs[3:])),
        ]

    return merge_projections
