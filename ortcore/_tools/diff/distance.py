"""Measures how far one result is from another, relative to what rounding can explain."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ortcore_providers import Array

# Several hundred roundings: more than one kernel makes, and less than a wrong one does.
_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4}
_TOLERANCE_IN_EPSILONS = 8  # For narrower types, whose kernels round once from float32.
FLOAT16_TOLERANCE = _TOLERANCE_IN_EPSILONS * float(np.finfo(np.float16).eps)


@dataclass(frozen=True, slots=True)
class Distance:
    error: float = 0.0
    """The largest error of an element, divided by its magnitude plus a typical magnitude."""
    tolerance: float = 1.0
    detail: str = ""

    @property
    def excess(self) -> float:
        """The error as a multiple of the tolerance. Above 1, the results differ."""
        return self.error / self.tolerance


def epsilon(dtype: np.dtype[Any]) -> float | None:
    """Return a floating-point type's precision, or None for an exact type."""
    inexact = "float" in dtype.name or "complex" in dtype.name
    return float(ml_dtypes.finfo(dtype).eps) if inexact else None  # type: ignore[no-untyped-call]


def distance(got: Any, want: Any, extra_tolerance: float) -> Distance:
    """Compare two results of `InferenceSession.run`."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got, want = (np.array([side[key] for key in want]) for side in (got, want))
        if want.dtype.kind == "f":
            got, want = got.astype(np.float32), want.astype(np.float32)
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        parts = [distance(*pair, extra_tolerance) for pair in zip(got, want, strict=True)]
        return max(parts, key=lambda part: part.excess, default=Distance())
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        same = got is None and want is None
        return Distance() if same else Distance(math.inf, 1, f"{got!r:.60}, not {want!r:.60}")
    if got.shape != want.shape:
        return Distance(math.inf, 1, f"the shape {list(got.shape)}, not {list(want.shape)}")
    if not want.size:
        return Distance()
    if (precision := epsilon(want.dtype)) is None:
        errors, tolerance = np.where(got == want, 0, math.inf), 1.0
    else:
        tolerance = _TOLERANCES.get(want.dtype.name, _TOLERANCE_IN_EPSILONS * precision)
        errors, tolerance = _errors(got, want), tolerance + extra_tolerance
    worst = np.unravel_index(errors.argmax(), errors.shape)
    detail = (
        f"{np.count_nonzero(errors > tolerance)} of {want.size} elements are off; the worst, at "
        f"{[int(index) for index in worst]}, is {got[worst]}, not {want[worst]}"
    )
    return Distance(float(errors[worst]), tolerance, detail)


def _errors(got: Array, want: Array) -> Array:
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    sizes = np.abs(want)
    # A median, since an attention mask's huge elements would swamp a mean.
    nonzero = sizes[np.isfinite(sizes) & (sizes > 0)]
    typical = np.median(nonzero) if nonzero.size else 1.0
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(
            np.abs(got - want) / (sizes + typical), nan=math.inf, posinf=math.inf
        )
    return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, errors)
