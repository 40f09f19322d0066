"""What a forked child must put right, since the parent's other threads do not come with it."""

from __future__ import annotations

import _thread
import os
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


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a forked child finds open, whichever thread held it.

    Entering and leaving stay native, so Ctrl-C cannot land between acquiring it and the `with`.
    """

    def __init__(self) -> None:
        watch_forks(self)

    def after_fork(self) -> None:
        if not self._is_owned():  # type: ignore[attr-defined]
            self._at_fork_reinit()  # type: ignore[attr-defined]
