"""Keeping Python's cycle collector out of a load's way."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")

# A load makes tens of thousands of objects and next to no cycles. At the usual threshold, they set
# off dozens of collections, and some of those walk every object in the process.
_THRESHOLD = 200_003  # Odd enough that nobody else sets it.

_usual = gc.get_threshold()[0]


def collecting_seldom(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Seldom, and not never: other threads may be making garbage meanwhile."""

    @functools.wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
        global _usual
        threshold = gc.get_threshold()[0]
        if not 0 < threshold < _THRESHOLD:  # The caller's own choice, or another load's doing.
            return function(*args, **kwargs)
        _usual = threshold
        try:
            gc.set_threshold(_THRESHOLD)
            return function(*args, **kwargs)
        finally:
            _restore()

    return call


def _restore() -> None:
    if gc.get_threshold()[0] == _THRESHOLD:
        gc.set_threshold(_usual)


os.register_at_fork(after_in_child=_restore)
