"""Lets objects reset themselves in a forked child, which has none of the parent's other threads."""

from __future__ import annotations

import os
from typing import Protocol

from ortcore._lifetimes import WeakValues


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched = WeakValues[int, ForkAware]()


def watch_forks(subject: ForkAware) -> None:
    """Call `subject.after_fork()` in every child, for as long as `subject` lives."""
    _watched[id(subject)] = subject


def _notify() -> None:
    for _, subject in _watched.items():
        subject.after_fork()


os.register_at_fork(after_in_child=_notify)
