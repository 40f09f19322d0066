"""What a forked child must put right, since the parent's other threads do not come with it."""

from __future__ import annotations

import _thread
import os
import sys
import time
import weakref
from importlib import _bootstrap
from typing import Protocol

# What is imported on first use, by prefix.
_LAZY_PACKAGES = ("ortcore", "onnx", "re2")
# Bounded, since the import may itself be waiting for the thread that forks.
_IMPORT_PATIENCE_SECONDS = 20


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_forks(subject: ForkAware) -> None:
    """Call `subject.after_fork()` in every child, for as long as `subject` lives."""
    _watched.add(subject)


def _notify() -> None:
    for subject in list(_watched):
        subject.after_fork()


def _wait_for_imports() -> None:
    """A module that another thread is importing would stay locked in the child for ever."""
    deadline = time.monotonic() + _IMPORT_PATIENCE_SECONDS
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        time.sleep(0.002)


def _is_importing_elsewhere() -> bool:
    locks = getattr(_bootstrap, "_module_locks", {}).copy()
    return any(
        getattr(lock(), "owner", None) in _others()
        for name, lock in locks.items()
        if name.startswith(_LAZY_PACKAGES)
    )


def _others() -> set[int]:
    return sys._current_frames().keys() - {_thread.get_ident()}


os.register_at_fork(before=_wait_for_imports, after_in_child=_notify)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a forked child finds open, whichever thread held it.

    Entering and leaving stay native, so Ctrl-C cannot land between acquiring it and the `with`.
    """

    def __init__(self) -> None:
        watch_forks(self)

    def after_fork(self) -> None:
        if not self._is_owned():  # type: ignore[attr-defined]
            self._at_fork_reinit()  # type: ignore[attr-defined]
