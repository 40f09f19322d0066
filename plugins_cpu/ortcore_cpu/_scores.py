"""What the models of `ai.onnx.ml` share: their input as rows, and the transform of their scores."""

from __future__ import annotations

import math
import statistics
from typing import Any

import numpy as np

from ortcore_providers import Array

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's numbers for them."""

_ZERO = 1e-7  # Scores nearer to zero than this are left out of SOFTMAX_ZERO.


def as_rows(x: Array) -> Array:
    if x.ndim not in (1, 2):
        raise ValueError("the input must have the shape [features] or [rows, features]")
    return np.atleast_2d(x).astype(np.float64)


def transform(scores: Array, name: str) -> Any:
    if name == "NONE":
        return scores
    if name == "LOGISTIC":
        return 1 / (1 + np.exp(-scores))
    if name == "PROBIT":
        return np.vectorize(_probit, [float])(scores)
    if name not in TRANSFORMS:
        raise ValueError(f"post_transform is {name!r}, not one of {', '.join(TRANSFORMS)}")
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    if name == "SOFTMAX_ZERO":
        powers = np.where(np.abs(scores) > _ZERO, powers, 0)
    return powers / powers.sum(-1, keepdims=True)


def two_sided(score: Array) -> Array:
    """From a binary classifier's one column, the margin for each class."""
    return np.hstack([-score, score])


def _probit(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)
