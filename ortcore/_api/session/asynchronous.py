"""The threads behind `run_async`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from ortcore._api.session.logs import Log
from ortcore._forking import watch_forks
from ortcore.errors import Fail, InvalidType
from ortcore_providers._for_core import WorkerPool

Callback: TypeAlias = Callable[[list[Any], Any, str], object]


class _Pool:
    """The process's one pool. Python finishes the runs in it before it exits."""

    def __init__(self) -> None:
        self.after_fork()
        watch_forks(self)

    def after_fork(self) -> None:
        # The spare threads keep a long run or a slow callback from holding up the rest.
        self.workers = WorkerPool("ortcore-async", len(os.sched_getaffinity(os.getpid())) + 4)


_pool = _Pool()


def run_later(run: Callable[[], list[Any]], callback: Callback, user_data: Any, log: Log) -> None:
    if not callable(callback):
        raise InvalidType(f"The callback is {callback!r}, but must be a function.")

    def work() -> None:
        try:
            results, failure = run(), ""
        except BaseException as error:
            results, failure = [], str(error) or type(error).__name__
        try:
            callback(results, user_data, failure)
        except BaseException:
            log.write(logging.ERROR, "The callback of run_async raised.", with_traceback=True)

    if not _pool.workers.submit(work):
        raise Fail("run_async cannot start a thread: Python is exiting, or has too many threads.")
