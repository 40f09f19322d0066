"""The threads behind `run_async`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from ortcore._api.logs import Log
from ortcore._forking import Lock, watch_forks
from ortcore.errors import Fail, InvalidType

Callback: TypeAlias = Callable[[list[Any], Any, str], object]


class _Pool:
    """One for the process. The interpreter finishes the runs that it holds before it exits."""

    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._lock = Lock()
        watch_forks(self)

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._threads is None:
                # The spare threads keep a long run or a slow callback from holding up the rest.
                count = len(os.sched_getaffinity(0)) + 4
                self._threads = ThreadPoolExecutor(count, "ortcore-async")
            try:
                self._threads.submit(work)
            except RuntimeError as error:
                raise Fail(f"run_async cannot start a run: {error}.") from None

    def after_fork(self) -> None:
        self._threads = None


_pool = _Pool()


def run_later(run: Callable[[], list[Any]], callback: Callback, user_data: Any, log: Log) -> None:
    if not callable(callback):
        raise InvalidType(f"The callback is {callback!r}, but must be a function.")

    def work() -> None:
        try:
            results, failure = run(), ""
        except Exception as error:
            results, failure = [], str(error) or type(error).__name__
        try:
            callback(results, user_data, failure)
        except BaseException:
            log.write(logging.ERROR, "The callback of run_async raised.", with_traceback=True)

    _pool.submit(work)
