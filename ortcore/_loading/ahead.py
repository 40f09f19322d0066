"""Reading and hashing a model's weights on a second thread, while the first works on its graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from ortcore.errors import OrtError
from ortcore_providers._native import Pages

# What has been read waits in memory. More would not be done by the time that it is wanted.
BUDGET_NBYTES = 128 << 20
# Under a cap on address space, a thread that starts with too little hangs or aborts the process.
_ROOM_NBYTES = 4 * BUDGET_NBYTES

_Result = TypeVar("_Result")


class ReadAhead(Generic[_Result]):
    """Only ever saves time: whatever it has not read, or failed to, the caller reads itself."""

    def __init__(
        self, read: Callable[[int, int], _Result], ranges: Iterable[tuple[int, int]]
    ) -> None:
        """Start on `read(offset, nbytes)` for the largest of `ranges`."""
        self._process = os.getpid()
        self._thread = ThreadPoolExecutor(1, "ortcore-read")
        self._reads: dict[tuple[int, int], Future[_Result]] = {}
        budget = BUDGET_NBYTES
        try:
            Pages(_ROOM_NBYTES).release()
            for offset, nbytes in sorted(ranges, key=lambda each: -each[1]):
                if nbytes <= budget:
                    self._reads[offset, nbytes] = self._thread.submit(read, offset, nbytes)
                    budget -= nbytes
        except (RuntimeError, MemoryError):
            pass  # No thread can start, or Python is exiting.
        except BaseException:
            self.close()  # Python would wait at exit for a thread whose start Ctrl-C interrupted.
            raise

    def take(self, offset: int, nbytes: int) -> _Result | None:
        """Hand over a range, once. If it is being read now, wait for it."""
        read = self._reads.pop((offset, nbytes), None)
        if read is None or os.getpid() != self._process or read.cancel():
            return None
        try:
            return read.result()
        except (OrtError, MemoryError):
            return None

    def close(self) -> None:
        """End the thread, and drop what nobody took."""
        self._reads.clear()
        if os.getpid() == self._process:  # A forked child has no such thread.
            self._thread.shutdown(cancel_futures=True)
