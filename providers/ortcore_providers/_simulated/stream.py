"""The simulated stream. A thread runs its work late on purpose, to expose missing waits."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import time
from collections.abc import Callable

from ortcore_providers import DeviceLost, Fail, OrtError, Stream
from ortcore_providers._threads import WorkerPool

# Work that nobody waits for is held back this long, so that whoever reads its result without
# waiting gets a wrong one every time, and not only when they win a race.
_DEFERRAL_S = 0.25

# Starting a thread takes longer than a small model's run, so closed streams hand theirs on.
_SPARE_WORKERS: list[WorkerPool] = []
os.register_at_fork(after_in_child=_SPARE_WORKERS.clear)


class SimulatedStream(Stream):
    """After an error, work is skipped until `synchronize` has raised it.

    The thread lives only while there is work. It is not a daemon, so the interpreter finishes that
    work before it frees the memory involved.
    """

    def __init__(self) -> None:
        self.handle = id(self)
        self._process = os.getpid()
        try:
            self._worker = _SPARE_WORKERS.pop()
        except IndexError:
            self._worker = WorkerPool("ortcore-simulated", max_threads=1)
        # A waiter sends the time, and the worker then stops holding back what was queued before.
        self._hurry: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._awaited = 0.0
        self._error: OrtError | None = None

    def submit(self, work: Callable[[], None]) -> None:
        """Queue `work`, which like a real device's holds addresses and keeps no buffer alive."""
        if os.getpid() != self._process:
            raise DeviceLost("A simulated stream does not survive a fork. Use the spawn method.")
        if not self._worker.submit(functools.partial(self._run_late, work, time.monotonic())):
            self.wait()
            self._run(work)

    def wait(self) -> None:
        """Wait for the work queued so far, leaving any error for `synchronize`."""
        # The garbage collector may run a finalizer that waits on the worker's own thread.
        if os.getpid() != self._process or self._worker.is_worker() or self._worker.is_idle():
            return
        reached: queue.SimpleQueue[None] = queue.SimpleQueue()
        is_queued = self._worker.submit(functools.partial(reached.put, None))
        self._hurry.put(time.monotonic())
        if is_queued:
            reached.get()
        while not is_queued and not self._worker.is_idle():  # Python is exiting.
            time.sleep(0.001)

    def synchronize(self) -> None:
        self.wait()
        error, self._error = self._error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and through it the callers' buffers.

    def close(self) -> None:
        if os.getpid() == self._process:
            spare, self._worker = self._worker, WorkerPool("ortcore-simulated", max_threads=1)
            _SPARE_WORKERS.append(spare)

    def _run_late(self, work: Callable[[], None], queued_at: float) -> None:
        with contextlib.suppress(queue.Empty):
            while self._awaited < queued_at:
                delay = max(queued_at + _DEFERRAL_S - time.monotonic(), 0)
                self._awaited = self._hurry.get(timeout=delay)
        self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        if self._error is None:
            self._error = _attempt(work)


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
