"""Random operators. onnx.reference starts again from a node's seed at every run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node


def kernel_for(node: Node) -> Callable[[list[Any]], tuple[Any, ...]] | None:
    """Return a kernel for a random node, whose generator keeps its state between runs."""
    if (draw := _DRAWS.get(node.operator)) is None:
        return None
    seed = node.attributes.get("seed")
    if isinstance(seed, float):
        seed = int(np.float32(seed).view(np.uint32))
    # The legacy generator, which ONNX's own test cases were drawn from.
    seeded = None if seed is None else np.random.RandomState(seed % 2**32)
    return lambda operands: draw(seeded or np.random.RandomState(), node, *operands)


def _shape(node: Node, like: Array | None) -> Any:
    return node.attributes["shape"] if like is None else like.shape


def _normal(state: np.random.RandomState, node: Node, like: Array | None = None) -> Any:
    return (state.normal(node.attributes["mean"], node.attributes["scale"], _shape(node, like)),)


def _uniform(state: np.random.RandomState, node: Node, like: Array | None = None) -> Any:
    return (state.uniform(node.attributes["low"], node.attributes["high"], _shape(node, like)),)


def _bernoulli(state: np.random.RandomState, node: Node, chances: Array) -> Any:
    return (state.uniform(0, 1, chances.shape) < chances.astype(np.float64),)


def _multinomial(state: np.random.RandomState, node: Node, logits: Array) -> Any:
    """The largest logit, after Gumbel noise is added, is a sample of their softmax."""
    batch, classes = logits.shape
    noise = state.gumbel(size=(batch, node.attributes["sample_size"], classes))
    return ((logits.astype(np.float64)[:, None] + noise).argmax(-1),)


def _dropout(
    state: np.random.RandomState,
    node: Node,
    x: Array,
    ratio: Array | None = None,
    training: Array | None = None,
) -> Any:
    rate = 0.5 if ratio is None else float(ratio.item())
    if training is None or not training.item():
        return x, np.ones(x.shape, np.bool_)
    if not 0 <= rate < 1:
        raise ValueError(f"the ratio is {rate}, outside [0, 1)")
    mask = state.uniform(0, 1, x.shape) >= rate
    return x * mask / (1 - rate), mask


_DRAWS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}
