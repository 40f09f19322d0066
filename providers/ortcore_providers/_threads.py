"""A pool of threads that Ctrl-C cannot break.

`concurrent.futures`, `threading.Condition` and `Thread.start` take locks in Python code, and an
interrupt there leaves them held. This pool uses only native locks and queues on the main thread.
"""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable

from ortcore_providers._native import Lock, call_off_main_thread

# An idle thread ends after this long, which is therefore the most that it delays Python's exit.
_IDLE_S = 0.05


class WorkerPool:
    """Starts jobs in the order of submission. Python finishes them all before it exits."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._name = name
        self._max_threads = max_threads
        self._lock = Lock()
        self._unfinished: dict[object, Callable[[], None]] = {}
        self._waiting: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._threads: set[int] = set()

    def submit(self, job: Callable[[], None]) -> bool:
        """Queue a job that raises nothing. Return False if there is no thread to run it."""
        main = threading.main_thread()
        if threading.get_ident() != main.ident and not main.is_alive():
            return False  # Python is exiting, which a stream of new jobs would put off for ever.
        ticket = object()
        with self._lock:
            if len(self._threads) < min(len(self._unfinished) + 1, self._max_threads):
                call_off_main_thread(self._add_thread)
            if not self._threads:
                return False
            self._unfinished[ticket] = job
            self._waiting.put(ticket)
        return True

    def is_idle(self) -> bool:
        return not self._unfinished

    def is_worker(self) -> bool:
        """Whether the calling thread is one of the pool's."""
        return threading.get_ident() in self._threads

    def _add_thread(self) -> None:
        if sys.is_finalizing() or not threading.main_thread().is_alive():
            return  # Python would not wait for it.
        thread = threading.Thread(target=self._serve, name=self._name, daemon=False)
        try:
            thread.start()
        except RuntimeError:
            return  # The process is out of threads.
        self._threads.add(thread.ident or 0)

    def _serve(self) -> None:
        # A thread inherits the affinity of whichever thread starts it, but it serves them all.
        with contextlib.suppress(OSError):  # A sandbox may forbid this.
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
        while True:
            try:
                ticket = self._waiting.get(timeout=_IDLE_S)
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._threads.remove(threading.get_ident())
                        return
            else:
                self._unfinished[ticket]()
                del self._unfinished[ticket]
