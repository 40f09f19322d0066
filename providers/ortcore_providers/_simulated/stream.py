"""A queue that a thread works through, as late as it decently can."""

from __future__ import annotations

import collections
import os
import sys
import threading
import time
from collections.abc import Callable

from ortcore_providers import DeviceLost, Fail, OrtError, Stream

# Work that nobody waits for is held back this long, so that whoever reads its result without
# waiting gets a wrong one every time, and not only when they win a race.
_DEFERRAL_S = 0.25


class SimulatedStream(Stream):
    """After an error, work is skipped until `synchronize` has raised it.

    The thread lives only while there is work. It is not a daemon, so the interpreter finishes that
    work before it frees the memory involved.
    """

    def __init__(self) -> None:
        self.handle = id(self)
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[float, Callable[[], None]]] = collections.deque()
        self._queued = self._awaited = self._done = 0
        self._targets: set[int] = set()
        self._worker: threading.Thread | None = None
        self._error: OrtError | None = None

    def submit(self, work: Callable[[], None]) -> None:
        """Queue `work`, which like a real device's holds addresses and keeps no buffer alive."""
        if os.getpid() != self._process:
            raise DeviceLost("A simulated stream does not survive a fork. Use the spawn method.")
        with self._changed:
            self._queue.append((time.monotonic() + _DEFERRAL_S, work))
            self._queued += 1
            if self._worker is None and not self._start():
                self._awaited = self._queued
                self._work()

    def wait(self) -> None:
        """Wait for the work queued so far, leaving any error for `synchronize`."""
        # The garbage collector may run a finalizer that waits on the worker's own thread.
        if os.getpid() != self._process or threading.current_thread() is self._worker:
            return
        with self._changed:
            self._awaited = target = self._queued
            if self._done < target:
                self._targets.add(target)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._done >= target)

    def synchronize(self) -> None:
        self.wait()
        error, self._error = self._error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and through it the callers' buffers.

    def _start(self) -> bool:
        """Start the worker, unless the interpreter is shutting down or out of threads."""
        if sys.is_finalizing() or not threading.main_thread().is_alive():
            return False
        self._worker = threading.Thread(target=self._work, name="ortcore-simulated", daemon=False)
        try:
            self._worker.start()
        except RuntimeError:
            self._worker = None
        return self._worker is not None

    def _work(self) -> None:
        while True:
            with self._changed:
                due, work = self._queue.popleft()
                self._changed.wait_for(lambda: self._awaited > self._done, due - time.monotonic())
            if self._error is None:
                self._error = _attempt(work)
            with self._changed:
                self._done += 1
                if self._done in self._targets:
                    self._targets.remove(self._done)
                    self._changed.notify_all()
                if not self._queue:
                    self._worker = None
                    return


def _attempt(work: Callable[[], None]) -> OrtError | None:
    try:
        work()
    except OrtError as error:
        return error.with_traceback(None)
    except Exception as error:
        return Fail(f"The simulated device failed: {type(error).__name__}: {error}")
    return None


def submit(stream: Stream | None, work: Callable[[], None]) -> None:
    """Queue `work`, or with no stream do it now, without waiting for any."""
    if stream is None:
        work()
    elif isinstance(stream, SimulatedStream):
        stream.submit(work)
    else:
        raise Fail(f"A simulated device cannot queue work on a {type(stream).__name__}.")
