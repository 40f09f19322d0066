"""Streams, captured graphs, and the way in which a kernel reports bad data."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from ortcore_cuda._driver import Gpu, cu, failure, invoke
from ortcore_cuda._memory import ALIGNMENT, PinnedAllocator
from ortcore_providers import InvalidArgument, Stream

Command: TypeAlias = Callable[[int], object]
"""Queues work on the stream whose handle it is given. It neither allocates nor waits."""

_sites: dict[int, weakref.ref[ErrorSite]] = {}
_site_numbers = itertools.count(1)


class ErrorSite:
    """A kernel that can report bad data. `describe(value, bound)` returns the error's message."""

    def __init__(self, describe: Callable[[int, int], str]) -> None:
        self.describe = describe
        self.number = next(_site_numbers)
        # The callback is native. One in Python, like WeakValueDictionary's, would swallow Ctrl-C.
        _sites[self.number] = weakref.ref(self, functools.partial(_sites.pop, self.number))


def create_stream() -> int:
    """Return a stream that does not wait for the legacy default stream."""
    return int(invoke(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@contextlib.contextmanager
def event(timed: bool = False) -> Iterator[Any]:
    flags = cu.CUevent_flags.CU_EVENT_DEFAULT if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
    handle = invoke(cu.cuEventCreate, int(flags))
    try:
        yield handle
    finally:
        cu.cuEventDestroy(handle)  # The driver keeps it until the work that uses it is done.


def _wait_for_stream(first: int, then: int) -> None:
    """Make what is next queued on one stream wait for all that is now on another."""
    with event() as marker:
        invoke(cu.cuEventRecord, marker, first)
        invoke(cu.cuStreamWaitEvent, then, marker, 0)


class CudaGraph:
    """Commands, captured once and launched as one."""

    def __init__(self, gpu: Gpu, commands: Sequence[Command]) -> None:
        self._commands = commands  # They hold the libraries' plans, whose code the graph runs.
        # The stream is a new one, since a caller's may be the legacy one, which cannot be captured.
        stream = create_stream()
        try:
            graph = gpu.capture(lambda: _capture(stream, commands))
        finally:
            cu.cuStreamDestroy(stream)
        try:
            self._executable = invoke(cu.cuGraphInstantiate, graph, 0)
        finally:
            cu.cuGraphDestroy(graph)

    def launch(self, stream: int) -> None:
        invoke(cu.cuGraphLaunch, self._executable, stream)

    def close(self) -> None:
        invoke(cu.cuGraphExecDestroy, self._executable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _capture(stream: int, commands: Sequence[Command]) -> Any:
    # The relaxed mode leaves other threads, and other frameworks, free to allocate meanwhile.
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    try:
        invoke(cu.cuStreamBeginCapture, stream, mode)
        for command in commands:
            command(stream)
    except BaseException:
        status, graph = cu.cuStreamEndCapture(stream)
        if not status:
            cu.cuGraphDestroy(graph)
        raise
    status, graph = cu.cuStreamEndCapture(stream)
    if status:
        raise failure("cuStreamEndCapture", status)
    return graph


class CudaStream(Stream):
    def __init__(
        self, gpu: Gpu, borrowed: int | None = None, separate_copy_stream: bool = False
    ) -> None:
        """`borrowed` is the handle of a caller's stream, to use instead of a new one."""
        self.gpu = gpu
        with gpu, contextlib.ExitStack() as resources:
            allocator = PinnedAllocator(gpu)
            block = allocator.allocate(ALIGNMENT)
            resources.callback(allocator.free, block)
            self.status_address = block.address
            """The address of a `Status` (see common.cu), in memory that the host can read."""
            self._status = (ctypes.c_int64 * 3).from_address(block.host_address)
            self._status[0] = 0
            self.handle = self._own(resources) if borrowed is None else borrowed
            self._copy_handle = self._own(resources) if separate_copy_stream else None
            self._resources = resources.pop_all()

    @staticmethod
    def _own(resources: contextlib.ExitStack) -> int:
        handle = create_stream()
        resources.callback(invoke, cu.cuStreamDestroy, handle)
        return handle

    @property
    def live(self) -> CudaStream:
        """The stream on which work runs at once, for timing it."""
        return self

    def submit(self, command: Command) -> None:
        """Queue work. The GPU's context must be current."""
        command(self.handle)

    def submit_copy(self, command: Command) -> None:
        if self._copy_handle is None:
            command(self.handle)
            return
        # The arena reuses memory in this stream's order, so the copy must keep its place in that.
        _wait_for_stream(self.handle, self._copy_handle)
        command(self._copy_handle)
        _wait_for_stream(self._copy_handle, self.handle)

    def wait(self) -> None:
        """Wait, and leave any kernel's report for `synchronize` to raise."""
        with self.gpu:
            invoke(cu.cuStreamSynchronize, self.handle)

    def synchronize(self) -> None:
        self.wait()
        if number := self._status[0]:
            self._status[0] = 0
            site = reference() if (reference := _sites.get(number)) else None
            if site is None:
                raise InvalidArgument("A kernel met an index out of range, or a division by zero.")
            raise InvalidArgument(site.describe(self._status[1], self._status[2]))

    def close(self) -> None:
        self._status = (ctypes.c_int64 * 3)()
        with self.gpu:
            self._resources.close()
