"""MoE: each token goes through the few experts that its router scores highest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortcore_cpu._table import numpy_kernel
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Array, Node

_ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def _guard(node: Node) -> str | None:
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        if node.attributes.get(name):
            return f"the CPU kernel does not take {name}"
    activation = node.attributes.get("activation_type", "relu")
    if activation not in (*_ACTIVATIONS, "swiglu"):
        return f"the CPU kernel does not take the activation {activation!r}"
    return None


def _check_layers(weights: list[Any], biases: list[Any], width: int, is_fused: bool) -> None:
    """NumPy would broadcast many of the shapes that are wrong."""
    experts, _, inner = weights[1].shape
    shapes = (inner * (1 + is_fused), width), (width, inner), (inner, width)
    for number, (matrices, bias, shape) in enumerate(zip(weights, biases, shapes, strict=False), 1):
        for name, given, wanted in ("weights", matrices, shape), ("bias", bias, shape[:1]):
            if given is not None and given.shape != (experts, *wanted):
                raise ValueError(
                    f"FC{number}'s {name} must be {[experts, *wanted]}, not {list(given.shape)}"
                )


@numpy_kernel("com.microsoft.MoE", types=FLOAT32, widen=True, guard=_guard)
def mix(
    x: Array,
    logits: Array,
    *layers: Any,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    **_: Any,
) -> Array:
    """`layers` are the weights and optional biases of FC1, FC2 and the optional FC3."""
    given: list[Any] = [*layers, None, None, None]
    weights, biases = given[::2], given[1::2]
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    experts = len(weights[0])
    if logits.shape != (len(rows), experts) or not 1 <= k <= experts:
        raise ValueError(f"router_probs must be {[len(rows), experts]}, and k from 1 to {experts}")
    if any(w is not None and (w.ndim != 3 or len(w) != experts) for w in weights):
        raise ValueError(f"each layer's weights must be [{experts}, outputs, inputs]")
    is_gated = activation_type == "swiglu"
    if is_gated and swiglu_fusion not in ((1, 2) if weights[2] is None else (0,)):
        raise ValueError("swiglu takes either FC3, or a swiglu_fusion of 1 or 2")
    _check_layers(weights, biases, x.shape[-1], is_fused=is_gated and swiglu_fusion != 0)

    def project(layer: int, expert: int, values: Array) -> Any:
        product = values @ weights[layer][expert].T
        return product if biases[layer] is None else product + biases[layer][expert]

    def hidden(expert: int, values: Array) -> Any:
        gate = project(0, expert, values)
        linear: Any = 1 if weights[2] is None else project(2, expert, values)
        if not is_gated:
            return _ACTIVATIONS[activation_type](gate) * linear
        if swiglu_fusion:
            halves = (gate[:, ::2], gate[:, 1::2])
            gate, linear = halves if swiglu_fusion == 1 else np.split(gate, 2, 1)
        gate, linear = np.minimum(gate, swiglu_limit), linear.clip(-swiglu_limit, swiglu_limit)
        return gate / (1 + np.exp(-activation_alpha * gate)) * (linear + activation_beta)

    shares = np.exp(logits - logits.max(1, keepdims=True))
    chosen = np.argsort(-logits, 1, kind="stable")[:, :k]
    counted = np.take_along_axis(shares, chosen, 1) if normalize_routing_weights else shares
    shares /= counted.sum(1, keepdims=True)
    y = np.zeros_like(rows)
    for expert in np.unique(chosen):
        tokens = (chosen == expert).any(1)
        y[tokens] += shares[tokens, expert, None] * project(1, expert, hidden(expert, rows[tokens]))
    return y.reshape(x.shape)
