"""onnxruntime's operators for scikit-learn, and its matrix inverse."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_cpu._table import native, numpy_kernel
from ortcore_cpu._types import FLOATS, STRING
from ortcore_providers import Array, ElementType

_WORDS = {ElementType.INT32, ElementType.UINT32, ElementType.INT64, ElementType.UINT64}


native("com.microsoft.MurmurHash3", types=FLOATS | STRING | _WORDS)


@numpy_kernel("com.microsoft.CDist", types=FLOATS)
def distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Any:
    if metric not in ("euclidean", "sqeuclidean"):
        raise ValueError(f"metric is {metric!r}, but must be euclidean or sqeuclidean")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError("it takes matrices of [M, N] and [K, N]")
    # The terms cancel for points that are close, which float32 has too few digits for.
    a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    squares = (-2 * a) @ b.T
    squares += np.einsum("ij,ij->i", a, a)[:, None]
    squares += np.einsum("ij,ij->i", b, b)
    np.maximum(squares, 0, out=squares)
    return np.sqrt(squares, out=squares) if metric == "euclidean" else squares


@numpy_kernel("com.microsoft.Inverse", types=FLOATS, widen=True)
def invert(x: Array) -> Any:
    return np.linalg.inv(x.astype(np.float64))
