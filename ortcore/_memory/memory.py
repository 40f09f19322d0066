"""One kind of one device's memory: its allocator, its shared arena and its statistics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ortcore_providers import Allocator, Arena, ArenaConfig, DeviceLost, HostAllocator, MemoryKind
from ortcore_providers._native import Statistics

if TYPE_CHECKING:
    from ortcore._memory.device import DeviceState


@dataclass(frozen=True, slots=True)
class AllocatorStats:
    """What one allocator holds, over all sessions and values."""

    bytes_in_use: int = 0
    """In live buffers."""
    bytes_reserved: int = 0
    """Held from the device, whether in use or pooled."""
    peak_bytes: int = 0
    """The most that has been in use at once."""
    allocations: int = 0
    """Buffers handed out so far."""
    raw_allocations: int = 0
    """Blocks taken from the device so far."""


class Memory:
    """What `Buffer.memory` refers to."""

    def __init__(self, device: DeviceState, kind: MemoryKind, allocator: Allocator) -> None:
        self.device = device
        self.kind = kind
        self.allocator = allocator
        self._statistics = Statistics()
        self._config = ArenaConfig()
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
        """Whether any pages of the host's can stand in for a block that it would allocate."""
        return self.device.is_host and type(self.allocator) is HostAllocator

    def create_arena(self, config: ArenaConfig) -> Arena:
        """Return a separate pool, whose buffers count in this memory's statistics."""
        allocator = _Watched(config.allocator or self.allocator, self.device)
        return Arena(allocator, config, self._statistics, self, str(self))

    def configure(self, config: ArenaConfig) -> None:
        """Use a new shared arena from now on. Sessions and buffers keep the one that they have."""
        self._config = config
        self.drop_arena()

    def drop_arena(self) -> None:
        """Let the arena go with its last user. It refers back here, unseen by the collector."""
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


class _Watched(Allocator):
    """Notes a lost device, and leaves a parent's blocks alone in a child that cannot use them."""

    def __init__(self, allocator: Allocator, device: DeviceState) -> None:
        self._allocator = allocator
        self._device = device
        self.alignment = allocator.alignment
        self.max_nbytes = allocator.max_nbytes
        self.splittable = allocator.splittable
        self._front_nbytes = getattr(allocator, "_front_nbytes", 0)

    def allocate(self, nbytes: int) -> Any:
        self._device.check()
        try:
            return self._allocator.allocate(nbytes)
        except DeviceLost as error:
            raise self._device.blame(error, "allocating") from error

    def free(self, handle: Any) -> None:
        try:
            if not self._device.orphaned:
                self._allocator.free(handle)
        except DeviceLost as error:
            self._device.blame(error, "freeing")

    def address(self, handle: Any) -> int | None:
        return self._allocator.address(handle)

    def host_address(self, handle: Any) -> int | None:
        return self._allocator.host_address(handle)

    def seal(self, handle: Any) -> bool:
        return self._allocator.seal(handle)

    def empty_cache(self) -> None:
        if self._device.fault is None:
            self._allocator.empty_cache()
