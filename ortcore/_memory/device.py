"""All that the core keeps for one device, shared by its sessions and values."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from ortcore._forking import watch_forks
from ortcore._lifetimes import WeakValues
from ortcore._memory.memory import Memory
from ortcore.errors import DeviceLost, EPFail, Fail, OrtError, OutOfMemory
from ortcore_providers import (
    Buffer,
    Device,
    DeviceType,
    HostAllocator,
    MemoryKind,
    Provider,
    Stream,
)
from ortcore_providers._native import finalizer

if TYPE_CHECKING:
    from ortcore._memory.weights import Weight, WeightKey
    from ortcore._memory.work import Work


class OwnedStream:
    """Closes a stream when it is dropped, so that no path through a run can leak one."""

    stream: Stream | None = None

    def __init__(self, device: Device) -> None:
        self._process = os.getpid()
        self.stream = device.create_stream()

    @finalizer
    def __del__(self) -> None:
        if self.stream is not None and os.getpid() == self._process:
            with contextlib.suppress(DeviceLost):
                stream, self.stream = self.stream, None
                stream.close()


class DeviceState:
    def __init__(self, provider: Provider, device: Device) -> None:
        self.provider = provider
        self.device = device
        self.identity = device.identity
        self.label = device.label or device.identity.type.value
        allocators = {MemoryKind.DEFAULT: HostAllocator(), **device.allocators}
        self.memories = {kind: Memory(self, kind, raw) for kind, raw in allocators.items()}
        self.default = self.memories[MemoryKind.DEFAULT]
        self.is_host = (
            device.identity.type is DeviceType.CPU or MemoryKind.DEFAULT not in device.allocators
        )
        """Whether it computes in ordinary host memory."""
        self.staging = self.memories.get(MemoryKind.HOST_ACCESSIBLE)
        """The memory that copies pass through. Cleared if it proves to have no lasting mapping."""
        self.weights: WeakValues[WeightKey, Weight] = WeakValues()
        self.sessions: dict[object, str] = {}
        """A description of each open session, by a token of its own."""
        self.unfinished: list[Work] = []
        """Runs whose callers chose not to wait."""
        self.fault: tuple[type[OrtError], str] | None = None
        """Why the device can no longer be used."""
        self.orphaned = False
        """Whether this is a forked child, in which the driver must not be called at all."""
        self._idle_streams: list[OwnedStream] = []
        watch_forks(self)

    def __str__(self) -> str:
        return f"{self.provider.name} device {self.identity.device_id}"

    def can_use(self, buffer: Buffer) -> bool:
        """Whether programs here can be given `buffer` without a copy."""
        if not buffer.nbytes:
            return True
        if self.is_host:
            return host_can_use(buffer)
        return buffer.memory is not None and buffer.memory.device is self

    def check(self) -> None:
        """Raise if the device can no longer be used."""
        if self.fault is not None:
            raise self.fault[0](self.fault[1])

    def blame(self, error: Exception, doing: str) -> OrtError:
        """Name the provider in a foreign error or a loss, and remember a loss."""
        if isinstance(error, DeviceLost):
            if self.fault is None:
                self.fault = DeviceLost, f"{self} was lost while {doing}: {error}"
            return self.fault[0](self.fault[1])
        if isinstance(error, MemoryError):
            return OutOfMemory(f"{self.provider.name} ran out of memory while {doing}: {error}")
        return EPFail(f"{self.provider.name} raised {type(error).__name__} while {doing}: {error}")

    def reraise(self, error: Exception, doing: str) -> NoReturn:
        """Call in the handler of a provider's error."""
        try:
            if isinstance(error, OrtError) and not isinstance(error, DeviceLost):
                raise error
            raise self.blame(error, doing) from error
        finally:
            del error  # The traceback would otherwise hold this frame, and so buffers, in a cycle.

    @contextlib.contextmanager
    def calling(self, doing: str) -> Iterator[None]:
        """Surround a call into the provider, so that only an `OrtError` comes out."""
        self.check()
        try:
            yield
        except Exception as error:
            self.reraise(error, doing)

    def borrow_stream(self) -> OwnedStream | None:
        try:
            return self._idle_streams.pop()
        except IndexError:
            pass
        with self.calling("creating a stream"):
            owned = OwnedStream(self.device)
        return None if owned.stream is None else owned

    def return_stream(self, stream: OwnedStream) -> None:
        """Take back an idle stream."""
        self._idle_streams.append(stream)
        if not self.sessions:
            self._idle_streams.clear()

    def settle(self) -> None:
        """Wait for runs that nobody has waited for. Call before touching a caller's value."""
        for work in list(self.unfinished):
            work.finish()

    def attach(self, token: object, description: str) -> None:
        """Note a session. Memory is pooled for as long as there is one."""
        self.sessions[token] = description
        for memory in self.memories.values():
            memory.keep_idle_blocks(True)

    def detach(self, token: object) -> None:
        """Forget a session, and give idle memory back to the system."""
        self.sessions.pop(token, None)
        for memory in self.memories.values():
            memory.keep_idle_blocks(bool(self.sessions))
            memory.shrink()
        if not self.sessions:
            self._idle_streams.clear()

    def retire(self) -> None:
        """Let go of the shared arenas, once no manager offers the device."""
        for memory in self.memories.values():
            memory.drop_arena()

    def after_fork(self) -> None:
        self._idle_streams = []
        if not self.device.survives_fork:
            self.orphaned = True
            self.unfinished = []
            message = (
                f"{self} cannot be used after fork. Start workers with multiprocessing's 'spawn' "
                "method, or first use the device in the child."
            )
            self.fault = Fail, message


def owner_of(buffer: Buffer) -> DeviceState | None:
    """Return the device whose memory holds `buffer`; None for memory of the caller's."""
    memory: Memory | None = buffer.memory
    return None if memory is None else memory.device


def host_can_use(buffer: Buffer) -> bool:
    """Whether `buffer` is meant for the host to read and write in place."""
    memory: Memory | None = buffer.memory
    if memory is None or not buffer.nbytes:
        return True
    meant = memory.device.is_host or memory.kind is MemoryKind.HOST_ACCESSIBLE
    return meant and buffer.host_address != 0
