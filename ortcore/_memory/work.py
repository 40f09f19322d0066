"""The work that one run or copy has queued on devices, and what must live until it is done."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from ortcore._forking import Lock
from ortcore._memory.device import DeviceState
from ortcore._memory.spoilage import Failure, spoil
from ortcore_providers import Arena, ElementType, OrtError, Stream, Tensor

if TYPE_CHECKING:
    from ortcore._execution.trace import Trace

Lane = tuple[Arena, Stream | None]
"""The arena that a session uses on a device, and its own stream if it has one."""


class Queue:
    """One device's share of some work.

    What it allocates may be dropped at any time, since the arena reuses that in the stream's order.
    Anything else that queued work touches must be given to `keep`.
    """

    __slots__ = ("_borrowed", "_busy", "_kept", "_tag", "arena", "device", "stream")

    def __init__(self, device: DeviceState, arena: Arena, stream: Stream | None) -> None:
        device.check()
        self.device = device
        self.arena = arena
        self._borrowed = stream is None
        self.stream = device.borrow_stream() if stream is None else stream
        self._tag = 0 if self.stream is None else arena.open_stream()
        self._kept: list[object] = []
        self._busy = False

    def empty(
        self, element_type: ElementType, shape: Sequence[int], lasting: bool = False
    ) -> Tensor:
        return self.arena.empty(element_type, shape, lasting, self._tag)

    def keep(self, thing: object) -> None:
        """Hold `thing` for the call that is about to queue work on it."""
        if self.stream is not None:
            self._kept.append(thing)

    def mark_busy(self) -> None:
        """Call before anything is queued."""
        self._busy = self.stream is not None

    def wait(self) -> None:
        if self._busy and self.stream is not None:
            with self.device.calling("waiting for its stream"):
                self.stream.synchronize()
            self._busy = False

    def release_kept(self) -> None:
        """Call when every queue of the work is idle."""
        self._kept.clear()

    def close(self) -> None:
        """Wait, and release everything, also if the work failed."""
        if self.stream is None:
            return
        try:
            self.wait()
        except KeyboardInterrupt:
            self.wait()  # The device is still using the memory, so leaving now is not safe.
            raise
        finally:
            self.release_kept()
            self.arena.close_stream(self._tag)
            if self._borrowed:
                self.device.return_stream(self.stream)
            self.stream = None


class Work:
    """A queue on each device that is touched. Leaving its `with` block waits for them all."""

    __slots__ = ("_lanes", "_lock", "_queues", "_sources", "_written", "failure", "host", "trace")

    def __init__(self, host: DeviceState, lanes: Mapping[DeviceState, Lane] | None = None) -> None:
        self.host = host
        """Where results for the host are allocated."""
        self.trace: Trace | None = None
        self._lanes = lanes or {}
        self._queues: dict[DeviceState, Queue] = {}
        self._sources: set[DeviceState] = set()
        self._lock: Lock | None = None
        self._written: Sequence[Tensor] = ()
        self.failure: Failure | None = None
        """What deferred work met. Whoever found that out may not be the one who queued it."""

    def queue(self, device: DeviceState) -> Queue:
        if (queue := self._queues.get(device)) is None:
            device.settle()
            arena, stream = self._lanes.get(device) or (device.default.arena, None)
            queue = self._queues[device] = Queue(device, arena, stream)
        return queue

    def wait_for(self, device: DeviceState | None) -> None:
        """Wait until nothing that we know of is using `device`'s memory."""
        if device is None:
            return
        if (queue := self._queues.get(device)) is not None:
            queue.wait()
        else:
            device.check()
            device.settle()

    def reads_from(self, device: DeviceState) -> None:
        """Note that a queue, perhaps another device's, will read `device`'s memory."""
        self._sources.add(device)

    def settled_time_ns(self) -> int:
        """Wait for everything queued so far, and return the time."""
        for queue in self._queues.values():
            queue.wait()
        return time.monotonic_ns()

    def catch_up(self) -> None:
        """Wait for everything queued so far, and let go of what it kept."""
        for step in (Queue.wait, Queue.release_kept):
            for queue in self._queues.values():
                step(queue)

    def keep(self, thing: object) -> None:
        """Hold `thing` until the work has finished, if it has not."""
        with self._lock or contextlib.nullcontext():
            for queue in self._queues.values():
                queue.keep(thing)

    def defer(self, held: object, written: Sequence[Tensor]) -> None:
        """Leave the waiting to `finish`, or to whoever next touches one of the devices.

        If the work then fails, the tensors in `written` are spoiled.
        """
        self._lock = Lock()
        self.keep(held)
        queued = [device for device, queue in self._queues.items() if queue.stream is not None]
        self._written = written if queued else ()
        with self._lock:
            for device in self._sources.union(queued):
                device.unfinished.append(self)

    def finish(self) -> None:
        """Wait for every queue, and raise the first error that any met. Safe to repeat."""
        if self._lock is None:
            self._close_queues()
            return
        with self._lock:
            devices = self._sources.union(self._queues)
            try:
                with contextlib.suppress(OrtError):
                    self._close_queues()
            finally:
                self._written = ()
                for device in devices:
                    if self in device.unfinished:
                        device.unfinished.remove(self)
        if self.failure is not None:
            raise self.failure[0](self.failure[1])

    def _close_queues(self) -> None:
        failure: BaseException | None = None
        # One queue may keep a buffer that another is reading, so wait for all before any closes.
        for step in (Queue.wait, Queue.close):
            for queue in self._queues.values():
                try:
                    step(queue)
                except BaseException as error:
                    failure = failure or error
                    self._remember(error)
        self._queues.clear()
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # The traceback would otherwise hold this frame in a cycle.

    def _remember(self, error: BaseException) -> None:
        """Keep deferred work's first error, even if Ctrl-C is what its finder gets."""
        if self._lock is not None and self.failure is None and isinstance(error, OrtError):
            self.failure = type(error), f"An earlier run, told not to wait, failed: {error}"
            spoil(self._written, self.failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._lock is not None:
            return
        try:
            self.finish()
        except Exception:
            if error is None:
                raise
