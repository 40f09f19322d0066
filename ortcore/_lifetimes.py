"""Weak references whose callbacks neither lose Ctrl-C nor are cut short by it.

`weakref.finalize`, `WeakSet` and `WeakValueDictionary` run Python code when an object is collected.
An interrupt that lands there skips the rest of that code, and Python then drops the interrupt.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ortcore_providers._for_core import finalizer

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

_pending: dict[object, tuple[weakref.ref[object], Callable[[], None]]] = {}


def on_collection(owner: object, cleanup: Callable[[], None]) -> None:
    """Call `cleanup` when `owner` is collected, and again if Ctrl-C interrupts it."""
    token = object()
    _pending[token] = weakref.ref(owner, functools.partial(_clean_up, token)), cleanup


@finalizer
def _clean_up(token: object, reference: object) -> None:
    try:
        if token in _pending:
            _pending[token][1]()
    except Exception:
        del _pending[token]
        raise
    _pending.pop(token, None)


class WeakValues(Generic[_Key, _Value]):
    """A mapping that forgets each value when it is collected."""

    def __init__(self) -> None:
        self._references: dict[_Key, weakref.ref[_Value]] = {}

    def __setitem__(self, key: _Key, value: _Value) -> None:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: _Key) -> _Value | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def items(self) -> list[tuple[_Key, _Value]]:
        pairs = [(key, reference()) for key, reference in self._references.copy().items()]
        return [(key, value) for key, value in pairs if value is not None]
