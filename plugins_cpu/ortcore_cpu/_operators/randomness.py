"""Random operators. A node with a seed gives the same sequence of results in every session."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_providers import Array, Node


def _generator(seed: float) -> np.random.Generator:
    """Seeded as `np.random.seed` does it, which is how ONNX's tests of Dropout were made."""
    word = seed if isinstance(seed, int) else struct.unpack("I", struct.pack("f", seed))[0]
    bits = np.random.MT19937()
    bits.state = np.random.RandomState(word % 2**32).get_state(legacy=False)  # type: ignore[assignment]
    return np.random.Generator(bits)


def _random(*names: str) -> Callable[[Callable[..., Any]], object]:
    """Register `kernel(generator, *inputs, **attributes)`."""

    def register(kernel: Callable[..., Any]) -> object:
        @operator(*names, numpy=True)
        def lower(node: Node, emit: Emitter) -> None:
            attributes = {k: v for k, v in node.attributes.items() if k not in ("seed", "dtype")}
            seeded = _generator(node.attributes["seed"]) if "seed" in node.attributes else None

            def run(*inputs: Array) -> Any:
                # Without a seed, each run draws its own, so that forked workers differ.
                return kernel(seeded or np.random.default_rng(), *inputs, **attributes)

            emit.numpy(run, node.inputs, node.outputs)

        return kernel

    return register


@_random("RandomNormal", "RandomNormalLike")
def normal(
    generator: np.random.Generator, *like: Array, mean: float, scale: float, shape: Any = ()
) -> Any:
    return generator.normal(mean, scale, like[0].shape if like else shape)


@_random("RandomUniform", "RandomUniformLike")
def uniform(
    generator: np.random.Generator, *like: Array, low: float, high: float, shape: Any = ()
) -> Any:
    # Drawn in float32, so that rounding to it cannot reach 1.
    return low + (high - low) * generator.random(like[0].shape if like else shape, np.float32)


@_random("Bernoulli")
def bernoulli(generator: np.random.Generator, chances: Array) -> Any:
    return generator.random(chances.shape) < chances.astype(np.float64)


@_random("Multinomial")
def multinomial(generator: np.random.Generator, logits: Array, *, sample_size: int) -> Array:
    if logits.ndim != 2 or not logits.shape[1] or sample_size < 1:
        raise ValueError(
            "it takes logits of the shape [batch, classes], and a positive sample_size"
        )
    samples = np.empty((len(logits), sample_size), np.int64)
    for row, target in zip(logits.astype(np.float64), samples, strict=True):
        weights = np.exp(row - row.max())
        target[:] = generator.choice(len(row), sample_size, p=weights / math.fsum(weights))
    return samples


@_random("Dropout")
def dropout(
    generator: np.random.Generator,
    x: Array,
    ratio: Array | None = None,
    training: Array | None = None,
) -> tuple[Any, Any]:
    if training is None or not training.item():
        return x, np.ones(x.shape, bool)
    if not 0 <= (share := 0.5 if ratio is None else float(ratio.item())) < 1:
        raise ValueError(f"the ratio is {share}, but must be at least 0 and below 1")
    kept = generator.random(x.shape) >= share
    return x.astype(np.float64) * kept / (1 - share), kept
