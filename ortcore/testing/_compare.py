"""Comparing a result with the oracle's, and saying where and how they differ."""

from __future__ import annotations

from collections.abc import Iterable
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
    names = (_PARTS.get(dtype.name, dtype.name) for dtype in dtypes)
    return max((TOLERANCES.get(name, 0.0) for name in names), default=0.0)


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def difference(got: Any, want: Any, tolerance: Tolerance) -> str | None:
    """Say how `got` is wrong, as a phrase that can follow its name, or return None."""
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return f"is {_describe(got)}, where {_describe(want)} is expected"
        for index, (item, wanted) in enumerate(zip(got, want, strict=True)):
            if problem := difference(item, wanted, tolerance):
                return f"has an item {index} that {problem}"
        return None
    if want is None and got is None:
        return None
    if _describe(got) != _describe(want):
        return f"is {_describe(got)}, where {_describe(want)} is expected"
    wrong = _wrong_elements(got, want, tolerance)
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
        a, b = got.astype(wide), want.astype(wide)
        return np.asarray(~np.isclose(a, b, tolerance.relative, tolerance.absolute, True))


def _explain(got: Array, want: Array, wrong: Array, tolerance: Tolerance) -> str:
    places = np.argwhere(np.atleast_1d(wrong))
    first = tuple(places[0])[: want.ndim]
    text = (
        f"({_describe(want)}) is wrong in {len(places)} of {want.size} elements: at "
        f"{[int(i) for i in first]} it is {got[first]!s}, where {want[first]!s} is expected"
    )
    if is_float(want.dtype):
        text += f" (to within {tolerance.relative:.2g} of that, plus {tolerance.absolute:.2g})"
    if want.dtype.kind not in "OSU" and (got[wrong].view(np.uint8) == UNWRITTEN).all():
        text += (
            ". They hold the poison of a new buffer, so they were never written, or were computed "
            "from uninitialised memory"
        )
    flat = np.flatnonzero(wrong)
    if len(flat) * 2 < want.size:
        if flat[0] == want.size - len(flat):
            text += ". Only the tail of the tensor is wrong"
        elif want.ndim > 1 and places[:, -1].min() == want.shape[-1] - 1 > 0:
            text += ". Only the tail of each row is wrong"
    return text
