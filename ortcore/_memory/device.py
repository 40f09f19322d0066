"""The core's state for one device and each of its memories, shared by all sessions and values."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

from ortcore._forking import watch_forks
from ortcore._lifetimes import WeakValues
from ortcore._memory.counting import AllocatorStats
from ortcore.errors import DeviceLost, EPFail, Fail, OrtError, OutOfMemory
from ortcore_providers import (
    Allocator,
    Arena,
    ArenaConfig,
    Buffer,
    Device,
    DeviceIdentity,
    DeviceType,
    HostAllocator,
    MemoryKind,
    Provider,
    Stream,
)
from ortcore_providers._for_core import Lock, Statistics, finalizer

WeightKey: TypeAlias = tuple[object, ...]

# Each session manager has its own objects for the same hardware, so locks go by name and identity.
_DEVICE_LOCKS: dict[tuple[str, DeviceIdentity], Lock] = {}


@dataclass(eq=False, repr=False)
class Weight:
    """Bytes on a device. They are freed when the last session drops this and its buffer."""

    buffer: Buffer
    sealed: bool = False


class LiveBlock(NamedTuple):
    """A block that a device's allocator has handed out, as the core's buffers see it."""

    handle: Any
    address: int
    nbytes: int
    offset: int
    """Where `address` lies in the block. It is 0 unless the conformance suite has added a guard."""
    splittable: bool


class Unfinished(Protocol):
    """Work on a device that nobody has waited for yet."""

    def finish(self) -> None: ...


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
    """One device of one provider, with its memories, weights, idle streams and any fault."""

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
        self.exclusive = device.exclusive
        self.lock: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        """Held around each piece of work on an exclusive device. To rule out deadlock, it is taken
        after any other lock, and never while another device's is held."""
        if self.exclusive:
            self.lock = _DEVICE_LOCKS.setdefault((provider.name, self.identity), Lock())
        self.staging = self.memories.get(MemoryKind.HOST_ACCESSIBLE)
        """The pinned memory that copies are staged in. It is cleared if the host cannot map it."""
        self.weights: WeakValues[WeightKey, Weight] = WeakValues()
        self.blocks: dict[tuple[int, int], LiveBlock] = {}
        """The blocks that have addresses, so that a pointer into one can be given its handle."""
        self.sessions: dict[object, str] = {}
        """A description of each open session, by a token of its own."""
        self.unfinished: list[Unfinished] = []
        """Deferred runs, which returned to their callers without waiting."""
        self.fault: tuple[type[OrtError], str] | None = None
        """Why the device can no longer be used."""
        self.left_in_parent = False
        """Whether the device belongs to a forked child's parent, so its driver must not be called.
        """
        self._idle_streams: list[OwnedStream] = []
        watch_forks(self)

    def __str__(self) -> str:
        return f"{self.provider.name} device {self.identity.device_id}"

    def can_use(self, buffer: Buffer | Place) -> bool:
        """Whether programs here can be given `buffer` without a copy."""
        if not buffer.nbytes:
            return True
        if self.is_host:
            return host_can_use(buffer)
        memory: Memory | None = buffer.memory
        return memory is not None and (memory.device is self or self._also_has(buffer, memory))

    def _also_has(self, buffer: Buffer | Place, memory: Memory) -> bool:
        """Whether a caller's buffer is on this very GPU, though another provider was told of it."""
        dlpack_type = self.default.allocator.dlpack_device_type
        return (
            buffer.borrowed
            and memory.device.identity == self.identity
            and dlpack_type is not None
            and memory.allocator.dlpack_device_type == dlpack_type
            and getattr(buffer, "handle", None) is None
        )

    def check(self) -> None:
        """Raise if the device can no longer be used."""
        if self.fault is not None:
            raise self.fault[0](self.fault[1])

    def wrap_error(self, error: Exception, doing: str) -> OrtError:
        """Return an `OrtError` that names the provider, and remember if the device was lost."""
        if isinstance(error, DeviceLost):
            if self.fault is None:
                self.fault = DeviceLost, f"{self} was lost while {doing}: {error}"
            return self.fault[0](self.fault[1])
        if isinstance(error, MemoryError):
            return OutOfMemory(f"{self.provider.name} ran out of memory while {doing}: {error}")
        return EPFail(f"{self.provider.name} raised {type(error).__name__} while {doing}: {error}")

    def reraise(self, error: Exception, doing: str) -> NoReturn:
        """Raise a provider's error as an `OrtError`. Call it in the `except` block."""
        try:
            if isinstance(error, OrtError) and not isinstance(error, DeviceLost):
                raise error
            raise self.wrap_error(error, doing) from error
        finally:
            del error  # The traceback would otherwise hold this frame, and so buffers, in a cycle.

    @contextlib.contextmanager
    def calling(self, doing: str) -> Iterator[None]:
        """Wrap a call into the provider, so that it can only raise an `OrtError`."""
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

    def finish_deferred(self) -> None:
        """Wait for deferred runs. Call this before reading or writing a caller's value."""
        for work in list(self.unfinished):
            work.finish()

    def attach(self, token: object, description: str) -> None:
        """Register a session. Memory is pooled for as long as there is one."""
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
        """Release the shared arenas, once no manager offers the device."""
        for memory in self.memories.values():
            memory.drop_arena()

    def after_fork(self) -> None:
        self._idle_streams = []
        if not self.device.survives_fork:
            self.left_in_parent = True
            self.unfinished = []
            message = (
                f"{self} cannot be used after fork. Start workers with multiprocessing's 'spawn' "
                "method, or first use the device in the child."
            )
            self.fault = Fail, message


class Memory:
    """One kind of memory on one device: its allocator, shared arena and statistics.

    `Buffer.memory` refers to one of these.
    """

    def __init__(self, device: DeviceState, kind: MemoryKind, allocator: Allocator) -> None:
        self.device = device
        self.kind = kind
        self.allocator = allocator
        self._statistics = Statistics()
        self._config = ArenaConfig()
        self._host_can_address: bool | None = None
        self._arena: Arena | None = None
        self._replaced: list[Arena] = []
        """Earlier shared arenas, which open sessions may still pool in."""

    @property
    def arena(self) -> Arena:
        """The pool that sessions and values share. It keeps idle blocks only for sessions."""
        if (arena := self._arena) is None:
            arena = self.create_arena(self._config)
            arena.keep_idle_blocks(bool(self.device.sessions))
            self._arena = arena
        return arena

    @property
    def is_plain_pages(self) -> bool:
        """Whether it is ordinary host memory, so that it can adopt pages from anywhere."""
        return self.device.is_host and type(self.allocator) is HostAllocator

    @property
    def has_addresses(self) -> bool:
        """Whether its blocks have pointers, as opposed to opaque handles only."""
        return self._overrides("address") or self._overrides("host_address")

    @property
    def host_can_address(self) -> bool:
        """Whether a pointer into it is valid on the host too. Only a real block can tell."""
        if self.device.is_host or not self._overrides("host_address"):
            return self._overrides("host_address")
        if self._host_can_address is None:
            with self.device.calling("allocating"):
                block = self.allocator.allocate(self.allocator.alignment)
                try:
                    found = self.allocator.host_address(block)
                    self._host_can_address = bool(found) and found == self.allocator.address(block)
                finally:
                    self.allocator.free(block)
        return self._host_can_address

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.allocator), method) is not getattr(Allocator, method)

    def create_arena(self, config: ArenaConfig) -> Arena:
        """Return a separate pool, whose buffers count in this memory's statistics."""
        allocator = _TrackedAllocator(config.allocator or self.allocator, self.device)
        return Arena(allocator, config, self._statistics, self, str(self))

    def configure(self, config: ArenaConfig) -> None:
        """Use a new shared arena from now on. Sessions and buffers keep the one that they have."""
        self._config = config
        self.drop_arena()

    def drop_arena(self) -> None:
        """Drop our reference to the arena.

        The arena refers back to this object natively, and the garbage collector cannot see that
        cycle.
        """
        if (arena := self._arena) is not None:
            self._arena = None
            if self.device.sessions:
                self._replaced.append(arena)
                arena.shrink()

    def keep_idle_blocks(self, keep: bool) -> None:
        if self._arena is not None:
            self._arena.keep_idle_blocks(keep)
        if not keep:
            for arena in self._replaced:
                arena.keep_idle_blocks(False)
                arena.shrink()
            self._replaced = []

    def shrink(self) -> None:
        for arena in (self._arena, *self._replaced):
            if arena is not None:
                arena.shrink()

    def stats(self) -> AllocatorStats:
        return AllocatorStats(*self._statistics.snapshot())

    def __str__(self) -> str:
        return f"{self.kind.value.replace('_', '-')} memory on {self.device}"


class _TrackedAllocator(Allocator):
    """Wraps an allocator to record a lost device, and not to free a parent's blocks after fork."""

    def __init__(self, allocator: Allocator, device: DeviceState) -> None:
        self._allocator = allocator
        self._device = device
        self.alignment = allocator.alignment
        self.max_nbytes = allocator.max_nbytes
        self.splittable = allocator.splittable
        self._front_nbytes = getattr(allocator, "_front_nbytes", 0)
        self._newest: dict[int, int] = {}
        """The size of the block that each thread is allocating. The arena next asks its address."""

    def allocate(self, nbytes: int) -> Any:
        self._device.check()
        if not self._device.is_host:
            self._newest[get_ident()] = nbytes
        try:
            return self._allocator.allocate(nbytes)
        except DeviceLost as error:
            raise self._device.wrap_error(error, "allocating") from error

    def free(self, handle: Any) -> None:
        try:
            self._device.blocks.pop((id(self), id(handle)), None)
        finally:
            try:
                if not self._device.left_in_parent:
                    self._allocator.free(handle)
            except DeviceLost as error:
                self._device.wrap_error(error, "freeing")

    def address(self, handle: Any) -> int | None:
        address = self._allocator.address(handle)
        if (nbytes := self._newest.pop(get_ident(), 0)) and address:
            block = LiveBlock(handle, address, nbytes, self._front_nbytes, self.splittable)
            self._device.blocks[id(self), id(handle)] = block
        return address

    def host_address(self, handle: Any) -> int | None:
        return self._allocator.host_address(handle)

    def seal(self, handle: Any) -> bool:
        return self._allocator.seal(handle)

    def empty_cache(self) -> None:
        if self._device.fault is None:
            self._allocator.empty_cache()


class Place(NamedTuple):
    """Stands for a buffer in a dry run. It has all that decides whether a buffer is copied."""

    memory: Memory | None
    origin: object = None
    """Tells apart two buffers in the same memory."""
    read_only: bool = False
    borrowed: bool = False
    nbytes: int = 1
    host_address: int = 1


def owner_of(buffer: Buffer | Place) -> DeviceState | None:
    """Return the device whose memory holds `buffer`; None for memory of the caller's."""
    memory: Memory | None = buffer.memory
    return None if memory is None else memory.device


def host_can_use(buffer: Buffer | Place) -> bool:
    """Whether `buffer` is meant for the host to read and write in place."""
    memory: Memory | None = buffer.memory
    if memory is None or not buffer.nbytes:
        return True
    meant = memory.device.is_host or memory.kind is MemoryKind.HOST_ACCESSIBLE
    return meant and buffer.host_address != 0
