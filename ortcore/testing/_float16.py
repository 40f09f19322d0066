"""What is fair to give to, and to expect of, a device that computes in float16's range."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore._planning.float16_range import FLOAT16_MAX, fits_float16
from ortcore.testing._compare import Tolerance, is_float
from ortcore_providers import Array

_SMALLEST_NORMAL = 2.0**-14  # A device may flush anything smaller to zero.


def held_by_float16(array: Array) -> Array:
    """Round an operand to float16, so that the device's own rounding cannot cross a threshold."""
    if not is_float(array.dtype):
        return array
    clipped = np.where(np.isfinite(array), array.clip(-FLOAT16_MAX, FLOAT16_MAX), array)
    return clipped.astype(np.float16).astype(array.dtype)


def forgive_overflow(got: Any, want: Any) -> Any:
    """Return `want`, with what the device gave in place of each element that it cannot hold."""
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        return list(map(forgive_overflow, got, want))
    if fits_float16(want) or not isinstance(got, np.ndarray) or got.shape != np.shape(want):
        return want
    return np.where(np.isfinite(want) & (np.abs(want) > FLOAT16_MAX), got, want).astype(want.dtype)


def forgive_underflow(tolerance: Tolerance) -> Tolerance:
    return Tolerance(tolerance.relative, max(tolerance.absolute, _SMALLEST_NORMAL))
