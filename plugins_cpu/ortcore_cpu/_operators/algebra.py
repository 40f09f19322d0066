"""Einsum, and the linear algebra and norms that few models spend their time in."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_cpu._table import native, numpy_kernel
from ortcore_cpu._types import FLOAT32, FLOATS, NUMBERS
from ortcore_providers import Array

native("Einsum", types=FLOAT32, widen=True)


@numpy_kernel("Einsum", types=NUMBERS - FLOAT32)
def einsum(*operands: Array, equation: str) -> Any:
    # Optimising hands matmuls to BLAS, which is far faster but for floats only.
    return np.einsum(equation, *operands, optimize=operands[0].dtype.kind == "f")


@numpy_kernel("Det", types=FLOATS, widen=True)
def determinant(x: Array) -> Any:
    return np.linalg.det(x.astype(np.float64))


@numpy_kernel("LRN", types=FLOATS, widen=True)
def local_response(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Any:
    if size < 1 or x.ndim < 2:
        raise ValueError(f"it takes a positive size, not {size}, and an input with channels")
    channels, squares = x.shape[1], x * x
    sums = squares.copy()
    for shift in range(1, min(size // 2 + 1, channels)):
        sums[:, :-shift] += squares[:, shift:]
        if shift <= (size - 1) // 2:
            sums[:, shift:] += squares[:, :-shift]
    return x / (bias + alpha / size * sums) ** beta


@numpy_kernel("LogCumSumExp", types=FLOATS, widen=True)
def log_cumulative_sum(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x.astype(np.float64), axis)
