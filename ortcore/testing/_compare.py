"""Comparing a result with the oracle's, and saying where and how they differ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore.testing._guards import UNWRITTEN
from ortcore_providers import Array

# The wide types get room for polynomial approximations. The 16-bit types get four units in the
# last place, since kernels are expected to accumulate them in float32.
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3.2e-2}
_PARTS = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element passes if its error is at most `relative * abs(want) + absolute`."""

    relative: float
    absolute: float


def precision(dtypes: Iterable[np.dtype[Any]]) -> float:
    """Return the tolerance of the coarsest of the types; 0 if all are exact."""
    return max(map(_precision, dtypes), default=0.0)


@functools.cache  # NumPy is slow to name a type.
def _precision(dtype: np.dtype[Any]) -> float:
    return TOLERANCES.get(_PARTS.get(dtype.name, dtype.name), 0.0)


@functools.cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def typical(array: Array) -> float:
    """Return the median magnitude of the finite, nonzero elements of a sample of `array`."""
    some = array.ravel()[:: array.size // 1000 | 1]
    with np.errstate(all="ignore"):
        sizes = np.abs(some.astype(np.complex128))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return float(sizes[sizes.size // 2]) if sizes.size else 0.0


def difference(
    got: Any, want: Any, tolerance: Tolerance, excuse: Callable[[Array], Any] | None = None
) -> str | None:
    """Say how `got` is wrong, as a phrase that can follow its name, or return None.

    `excuse` is given `got` if it differs, and marks the elements that are right all the same.
    """
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return f"is {_describe(got)}, where {_describe(want)} is expected"
        for index, (item, wanted) in enumerate(zip(got, want, strict=True)):
            if problem := difference(item, wanted, tolerance):
                return f"has an item {index} that {problem}"
        return None
    if want is None and got is None:
        return None
    arrays = isinstance(got, np.ndarray) and isinstance(want, np.ndarray)
    if arrays and (got.dtype, got.shape) == (want.dtype, want.shape):
        if got.tobytes() == want.tobytes():
            return None
    elif _describe(got) != _describe(want):
        return f"is {_describe(got)}, where {_describe(want)} is expected"
    wrong = _wrong_elements(got, want, tolerance)
    if excuse is not None and wrong.any():
        wrong = np.asarray(wrong & ~np.asarray(excuse(got)))
    return _explain(got, want, wrong, tolerance) if wrong.any() else None


def _describe(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return f"{'string' if data.dtype.kind in 'OSU' else data.dtype}{list(data.shape)}"
    return f"a sequence of {len(data)}" if isinstance(data, list) else repr(data)


def _wrong_elements(got: Array, want: Array, tolerance: Tolerance) -> Array:
    if want.dtype.kind in "OSU":
        return np.asarray(got.astype(str) != want.astype(str))
    if want.dtype.kind == "b":
        return np.asarray(got.view(np.uint8) != want.view(np.uint8))
    if not is_float(want.dtype):
        return np.asarray(got != want)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        wrong = np.asarray(got != want)
        a, b = got[wrong].astype(wide), want[wrong].astype(wide)
        near = np.abs(a - b) <= tolerance.relative * np.abs(b) + tolerance.absolute
        wrong[wrong] = ~((near & np.isfinite(b)) | (np.isnan(a) & np.isnan(b)))
    return wrong


def _explain(got: Array, want: Array, wrong: Array, tolerance: Tolerance) -> str:
    places = np.argwhere(np.atleast_1d(wrong))
    first = tuple(places[0])[: want.ndim]
    text = (
        f"({_describe(want)}) is wrong in {len(places)} of {want.size} elements: at "
        f"{[int(i) for i in first]} it is {got[first]!s}, where {want[first]!s} is expected"
    )
    if is_float(want.dtype):
        text += f" (to within {tolerance.relative:.2g} of that, plus {tolerance.absolute:.2g})"
    hints = [] if want.dtype.kind in "OSU" else [_hint_from_values(got[wrong], want[wrong])]
    return ". ".join(filter(None, [text, *hints, _hint_from_places(wrong, places)]))


def _hint_from_values(got: Array, want: Array) -> str | None:
    """Name the likely cause, given only the wrong elements."""
    if (got.view(np.uint8) == UNWRITTEN).all():
        return (
            "They hold the poison of a new buffer, so they were never written, or were computed "
            "from uninitialised memory"
        )
    with np.errstate(all="ignore"):
        if want.dtype.kind in "iu":
            if want.itemsize == 8 and (got.astype(np.int32) == want.astype(np.int32)).all():
                return "Their low 32 bits are right, so integers were narrowed to 32 bits"
            if np.allclose(got.astype(float), want.astype(float), 2.0**-22, 0):
                return "Only their low bits are wrong, so integers passed through a float"
        elif is_float(want.dtype) and want.dtype.kind != "c":
            a, b = got.astype(float), want.astype(float)
            if np.isnan(b).all():
                return "A NaN was dropped, as fmax or a comparison drops it"
            if np.isfinite(b).all() and not np.isfinite(a).any():
                return "None of them is finite, so an intermediate result may have overflowed"
            if np.median(np.abs(a / b - 1)) < 300 * _precision(want.dtype) < 0.01:
                return "The errors are small, as from a narrower type or a coarse approximation"
    return None


def _hint_from_places(wrong: Array, places: Array) -> str | None:
    flat = np.flatnonzero(wrong)
    if len(flat) * 2 < wrong.size:
        if flat[0] == wrong.size - len(flat):
            return f"Only the tail of the tensor is wrong, from element {flat[0]}"
        if wrong.ndim > 1 and places[:, -1].min() == wrong.shape[-1] - 1 > 0:
            return "Only the tail of each row is wrong"
    if len(flat) > 3 and (starts := places.min(0)).max() >= 16:
        return f"All is right before index {starts.max()} of axis {starts.argmax()}"
    return None
