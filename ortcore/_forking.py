"""What a forked child must put right, since the parent's other threads do not come with it."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_forks(subject: ForkAware) -> None:
    """Call `subject.after_fork()` in every child, for as long as `subject` lives."""
    _watched.add(subject)


def _notify() -> None:
    for subject in list(_watched):
        subject.after_fork()


os.register_at_fork(after_in_child=_notify)


class Lock:
    """A re-entrant lock that a forked child finds open, whichever thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        watch_forks(self)

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()  # Open already, or held by the forking thread, which lives on.
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
