"""Reading and hashing a model's weights on a second thread, while the first works on its graph."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

from ortcore_providers._for_core import Pages, call_off_main_thread

# What has been read waits in memory. More than this would not be ready in time anyway.
BUDGET_NBYTES = 128 << 20
# Under a cap on address space, a thread that starts with too little hangs or aborts the process.
_ROOM_NBYTES = 4 * BUDGET_NBYTES
_POLL_S = 0.0002

_Result = TypeVar("_Result")


class ReadAhead(Generic[_Result]):
    """Reads ranges of a file early. The caller reads whatever this has not, or has failed to."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Choose the largest of `ranges`, each an offset and a size, that fit the budget."""
        self._process = os.getpid()
        self._thread: threading.Thread | None = None
        self._results: dict[tuple[int, int], SimpleQueue[_Result | None]] = {}
        budget = BUDGET_NBYTES
        for offset, nbytes in sorted(ranges, key=lambda each: -each[1]):
            if nbytes <= budget:
                self._results[offset, nbytes] = SimpleQueue()
                budget -= nbytes
        # Whichever thread pops a range from here reads it.
        self._unread = self._results.copy()

    def start(self, read: Callable[[int, int], _Result]) -> None:
        """Call `read(offset, nbytes)` for each range on a second thread, until `close`."""
        with contextlib.suppress(RuntimeError, MemoryError):  # No thread can start.
            Pages(_ROOM_NBYTES).release()
            # Starting and joining a thread take locks that Ctrl-C could leave held.
            call_off_main_thread(lambda: self._start(read))

    def take(self, offset: int, nbytes: int) -> _Result | None:
        """Hand over a range, once. If it is being read now, wait for it."""
        result = self._results.pop((offset, nbytes), None)
        if result is None or os.getpid() != self._process:
            return None
        return result.get() if self._unread.pop((offset, nbytes), None) is None else None

    def close(self) -> None:
        """End the thread, and drop what nobody took."""
        self._results.clear()
        self._unread.clear()
        if os.getpid() == self._process:  # A forked child has no such thread.
            call_off_main_thread(self._join)

    def _start(self, read: Callable[[int, int], _Result]) -> None:
        thread = threading.Thread(None, self._read_all, "ortcore-read", [read], daemon=False)
        thread.start()
        self._thread = thread

    def _join(self) -> None:
        # `Thread.join` would enter this native thread in `threading`'s table for good.
        while self._thread is not None and self._thread.is_alive():
            time.sleep(_POLL_S)
        self._thread = None

    def _read_all(self, read: Callable[[int, int], _Result]) -> None:
        for span in list(self._unread):
            if (result := self._unread.pop(span, None)) is not None:
                try:
                    result.put(read(*span))
                except Exception:
                    result.put(None)
