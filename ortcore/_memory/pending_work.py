"""The work that one run or copy has queued on devices, and what must live until it is done."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

from ortcore._memory.device import DeviceState
from ortcore._memory.failed_outputs import Failure, mark_failed
from ortcore_providers import Arena, ElementType, Graph, OrtError, Stream, Tensor, uninterruptible
from ortcore_providers._for_core import Lock

ArenaAndStream = tuple[Arena, Stream | None]
"""The arena that a session uses on a device, and its own stream if it has one."""

_Result = TypeVar("_Result")


class Timeline(Protocol):
    """Where copies and programs are recorded while a session is being profiled."""

    def span(
        self, category: str, name: str, start_ns: int, end_ns: int, **details: Any
    ) -> None: ...

    def record_program(
        self, backend: str, partition: Graph, start_ns: int, end_ns: int
    ) -> None: ...


class DeviceQueue:
    """The part of a `PendingWork` that is on one device.

    What it allocates may be dropped at any time, since the arena reuses that in stream order.
    Anything else that queued work touches must be given to `keep`.
    """

    __slots__ = ("_borrowed", "_busy", "_kept", "_tag", "arena", "device", "error", "stream")

    def __init__(self, device: DeviceState, arena: Arena, stream: Stream | None) -> None:
        device.check()
        self.device = device
        self.arena = arena
        self._borrowed = device.borrow_stream() if stream is None else None
        self.stream = stream if self._borrowed is None else self._borrowed.stream
        self._tag = 0 if self.stream is None else arena.open_stream()
        self._kept: list[object] = []
        self._busy = False
        self.error: Exception | None = None
        """The first error that `drain` caught, as the provider raised it."""

    def empty(
        self, element_type: ElementType, shape: Sequence[int], lasting: bool = False
    ) -> Tensor:
        return self.arena.empty(element_type, shape, lasting, self._tag)

    def keep(self, thing: object) -> None:
        """Keep `thing` alive until the work that is about to be queued has finished."""
        if self.stream is not None:
            self._kept.append(thing)

    def mark_busy(self) -> None:
        """Record that the stream has work to wait for. Call this before queueing any."""
        self._busy = self.stream is not None

    def wait(self) -> None:
        if self._busy and self.stream is not None:
            with self.device.calling("waiting for its stream"):
                self.stream.synchronize()
            self._busy = False

    def run_exclusively(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call `function` under the device's lock, and hold that until its work has finished."""
        with self.device.lock:
            try:
                result = function(*arguments)
            finally:
                self._drain_everything()
        self.raise_error()
        return result

    @uninterruptible
    def _drain_everything(self) -> None:
        self.mark_busy()  # A wait in the middle of the work may have cleared the mark.
        self.drain()

    def release_kept(self) -> None:
        """Drop what `keep` holds. Every queue of the work must be idle."""
        self._kept.clear()

    def drain(self) -> None:
        """Wait at the end of the work, and keep an error instead of raising it."""
        try:
            if self._busy and self.stream is not None:
                self.device.check()
                self.stream.synchronize()
                self._busy = False
        except Exception as error:
            # A stream reports an error only once, so it is stored before Ctrl-C can arrive.
            if self.error is None:
                self.error = error

    def close(self) -> None:
        """Release everything, also if the work failed. It is safe to repeat."""
        self.drain()  # A wait that raised may not have reached the end of the queue.
        self.stream = None
        self.release_kept()
        if self._tag:
            self.arena.close_stream(self._tag)
        borrowed, self._borrowed = self._borrowed, None
        if borrowed is not None:
            self.device.return_stream(borrowed)

    def raise_error(self) -> None:
        if self.error is not None:
            self.device.reraise(self.error, "waiting for its stream")


class PendingWork:
    """One queue for each device that a run or copy uses. Leaving its `with` block waits for all."""

    __slots__ = (
        "_lock",
        "_queues",
        "_resources",
        "_sources",
        "_written",
        "failure",
        "host",
        "trace",
    )

    def __init__(
        self, host: DeviceState, resources: Mapping[DeviceState, ArenaAndStream] | None = None
    ) -> None:
        self.host = host
        """The device on which results for the host are allocated."""
        self.trace: Timeline | None = None
        self._resources = resources or {}
        self._queues: dict[DeviceState, DeviceQueue] = {}
        self._sources: set[DeviceState] = set()
        self._lock: Lock | None = None
        self._written: Sequence[Tensor] = ()
        self.failure: Failure | None = None
        """The error of deferred work.

        The thread that found it may not be the one that queued it.
        """

    def queue(self, device: DeviceState) -> DeviceQueue:
        if (queue := self._queues.get(device)) is None:
            device.finish_deferred()
            arena, stream = self._resources.get(device) or (device.default.arena, None)
            queue = self._queues[device] = DeviceQueue(device, arena, stream)
        return queue

    def wait_for(self, device: DeviceState | None) -> None:
        """Wait until nothing that we know of is using `device`'s memory."""
        if device is None:
            return
        if (queue := self._queues.get(device)) is not None:
            queue.wait()
        else:
            device.check()
            device.finish_deferred()

    def reads_from(self, device: DeviceState) -> None:
        """Note that a queue, perhaps another device's, will read `device`'s memory."""
        self._sources.add(device)

    def synchronized_time_ns(self) -> int:
        """Wait for everything queued so far, and return the time."""
        for queue in self._queues.values():
            queue.wait()
        return time.monotonic_ns()

    def synchronize(self) -> None:
        """Wait for everything queued so far, and drop what it kept alive."""
        for step in (DeviceQueue.wait, DeviceQueue.release_kept):
            for queue in self._queues.values():
                step(queue)

    def defer(self, held: object, written: Sequence[Tensor]) -> None:
        """Leave the waiting to `finish`, or to whoever next uses one of the devices.

        If the work then fails, the tensors in `written` are marked as failed.
        """
        self._lock = Lock()
        for queue in self._queues.values():
            queue.keep(held)
        queued = [device for device, queue in self._queues.items() if queue.stream is not None]
        self._written = written if queued else ()
        with self._lock:
            for device in self._sources.union(queued):
                device.unfinished.append(self)

    def finish(self) -> None:
        """Wait for deferred work, and raise its first error.

        It is safe to repeat. If Ctrl-C interrupts it, the next use of a device goes on waiting.
        """
        with self._lock or contextlib.nullcontext():
            self._close_queues()
            try:
                self._raise_first_error()
            except OrtError as error:
                message = f"An earlier run, told not to wait, failed: {error}"
                self.failure = self.failure or (type(error), message)
                mark_failed(self._written, self.failure)
            self._written = ()
            for device in self._sources.union(self._queues):
                if self in device.unfinished:
                    device.unfinished.remove(self)
            self._forget_queues()
        if self.failure is not None:
            raise self.failure[0](self.failure[1])

    def _close_queues(self) -> None:
        # One queue may keep a buffer that another is reading, so wait for all before any closes.
        for queue in self._queues.values():
            queue.drain()
        for queue in self._queues.values():
            queue.close()

    def _raise_first_error(self) -> None:
        for queue in self._queues.values():
            queue.raise_error()

    def _forget_queues(self) -> None:
        for queue in self._queues.values():
            queue.error = None  # Its traceback holds the queue, and callers' frames, in a cycle.
        self._queues = {}

    def __enter__(self) -> Self:
        return self

    # A device may still be using the caller's memory, so even Ctrl-C must wait for the queues.
    @uninterruptible
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lock is None:
            self._close_queues()
            try:
                if error is None:
                    self._raise_first_error()
            finally:
                self._forget_queues()
        elif error is not None:
            with contextlib.suppress(OrtError):
                self.finish()
