"""The activations and normalisations that onnxruntime's transformer optimiser writes into models.

onnx.reference lacks them. If the CPU provider ran them instead, their float16 inputs would be
rounded between the two providers, and could overflow.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node


def erf(x: Array) -> Any:
    """Compute in float64. onnx.reference rounds to float32, whatever the type."""
    return np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64))


def gelu(node: Node, x: Array, bias: Array | None = None) -> Any:
    """Compute Gelu, BiasGelu or FastGelu."""
    x = _sum(x, bias)
    if node.op_type == "FastGelu" or node.attributes.get("approximate") == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def quick_gelu(node: Node, x: Array) -> Any:
    return x / (1 + np.exp(-node.attributes.get("alpha", 1.702) * x.astype(np.float64)))


def simplified_norm(node: Node, x: Array, scale: Array) -> Any:
    axes = tuple(range(range(x.ndim)[node.attributes.get("axis", -1)], x.ndim))
    inverse = _inverse_rms(x, axes, node.attributes.get("epsilon", 1e-5))
    return x * inverse * np.broadcast_to(scale, x.shape), inverse


def skip_norm(node: Node, x: Array, skip: Array, scale: Array, *others: Array | None) -> Any:
    """Compute SkipLayerNormalization, or its simplified form, which has no mean and no shift."""
    is_simplified = "Simplified" in node.op_type
    shift, bias, *_ = (None, *others, None) if is_simplified else (*others, None, None)
    total = _sum(x, skip, bias)
    mean = np.zeros((*total.shape[:-1], 1)) if is_simplified else total.mean(-1, keepdims=True)
    inverse = _inverse_rms(total - mean, (-1,), node.attributes.get("epsilon", 1e-12))
    return _sum((total - mean) * inverse * scale, shift), mean, inverse, total


def _sum(*terms: Array | None) -> Any:
    return sum(term.astype(np.float64) for term in terms if term is not None)


def _inverse_rms(x: Array, axes: tuple[int, ...], epsilon: float) -> Any:
    return 1 / np.sqrt(np.square(x.astype(np.float64)).mean(axes, keepdims=True) + epsilon)
