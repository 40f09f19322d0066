"""Guard bytes, poison and a leak report, around any allocator.

    | guard | the buffer, poisoned | guard, from the very next byte |

Each buffer gets a block of its own from the allocator, and the core sees only the middle part.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore._memory.device import DeviceState, Memory
from ortcore.testing._allocation_tracker import handle_key, provider_line
from ortcore.testing._blocks import RawBlock, round_up
from ortcore_providers import (
    Allocator,
    Arena,
    ArenaConfig,
    Array,
    HostAllocator,
    MemoryKind,
    OrtError,
)

GUARD_NBYTES = 256  # Four of the widest vector stores.
# A device with no addresses, such as WebGPU, copies and stores whole 32-bit words.
WORD_NBYTES = 4

# Every pattern is a NaN in each float type, so that reading it shows in the result.
UNWRITTEN = 0xFF
_FREED = bytes([0xDD, 0x7F, 0xDD, 0x7F])

# Every block is poisoned and read back whole, so pools start small.
_FIRST_BLOCK_NBYTES = 16 << 10

# A loop keeps thousands of buffers alive, which are too many to compare in pairs.
_OVERLAP_BLOCKS = 32

_QUARANTINE_BLOCKS = 16
_QUARANTINE_NBYTES = 1 << 20


@dataclass(eq=False, slots=True)
class _Guarded:
    block: RawBlock
    front: int
    nbytes: int
    pattern: bytes
    origin: str
    sealed: bool = False

    def __str__(self) -> str:
        origin = f", allocated by {self.origin}" if self.origin else ""
        return f"a buffer of {self.nbytes} bytes in {self.block.memory}{origin}"


class Monitor:
    """The blocks of one case, and the faults found in them."""

    def __init__(self, faults: list[str], pooled: Collection[MemoryKind]) -> None:
        self.faults = faults
        self.pooled = pooled
        """The kinds of memory in which guards surround whole blocks, and not each buffer."""
        self.before_allocating: Callable[[Memory], None] | None = None
        """May raise, to inject a fault."""
        self._live: dict[_Guarded, None] = {}  # In the order of allocation.
        self._quarantine: collections.deque[_Guarded] = collections.deque()
        self._serial = itertools.count()

    def guard(self, state: DeviceState) -> DeviceState:
        """Wrap the memories of a device that has not been used yet."""
        for kind, memory in state.memories.items():
            state.memories[kind] = _GuardedMemory(memory, self)
        state.default = state.memories[MemoryKind.DEFAULT]
        state.staging = state.memories.get(MemoryKind.HOST_ACCESSIBLE)
        return state

    def track(self, block: RawBlock, front: int, nbytes: int) -> _Guarded:
        """Fill a new block with guard bytes and poison, and start to track it."""
        recent = list(self._live)[-_OVERLAP_BLOCKS:]
        others = [each.block for each in (*recent, *self._quarantine.copy())]
        found = (block.misalignment(), *map(block.overlap, others))
        self.faults.extend(itertools.islice(filter(None, found), 1))
        # Each buffer has its own pattern, or a loop that copies one element too many would pass.
        pattern = bytes([0x81 + next(self._serial) % 0x50, 0x7F, 0xE5, 0x7F])
        guarded = _Guarded(block, front, nbytes, pattern, provider_line())
        content, end = np.full(block.nbytes, UNWRITTEN, np.uint8), front + nbytes
        content[:front], content[end:] = _tiled(pattern, front), _tiled(pattern, block.nbytes - end)
        block.write(content)
        self._live[guarded] = None
        return guarded

    def retire(self, guarded: _Guarded) -> None:
        """Check the guards, poison the block, and keep it a while to see if it is written to."""
        del self._live[guarded]
        self._attempt(self._check_guards, guarded)
        block = guarded.block
        if guarded.sealed or block.nbytes > _QUARANTINE_NBYTES:
            self._attempt(lambda each: each.block.free(), guarded)
            return
        self._attempt(lambda each: each.block.write(_tiled(_FREED, block.nbytes)), guarded)
        self._quarantine.append(guarded)
        self.drain(_QUARANTINE_BLOCKS)

    def drain(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError):  # Another thread may be draining too.
            while len(self._quarantine) > keep:
                self._attempt(self._release, self._quarantine.popleft())

    def leaks(self) -> list[str]:
        return [str(guarded) for guarded in self._live.copy()]

    def check_live(self) -> None:
        for guarded in self._live.copy():
            self._attempt(self._check_guards, guarded)

    def _release(self, guarded: _Guarded) -> None:
        block = guarded.block
        changed = np.flatnonzero(block.read() != _tiled(_FREED, block.nbytes))
        if changed.size:
            self.faults.append(
                f"Use after free: {guarded} was written to, at offset "
                f"{changed[0] - guarded.front}, after its last reference was dropped."
            )
        block.free()

    def _check_guards(self, guarded: _Guarded) -> None:
        block, front = guarded.block, guarded.front
        end = front + guarded.nbytes
        content = block.read()
        (before,) = (content[:front] != _tiled(guarded.pattern, front)).nonzero()
        (after,) = (content[end:] != _tiled(guarded.pattern, block.nbytes - end)).nonzero()
        if before.size:
            self.faults.append(
                f"Underrun: {_count(front - before[0])} before the start of {guarded} changed."
            )
        if after.size and (block.address or end + after[-1] >= round_up(end, WORD_NBYTES)):
            self.faults.append(
                f"Overrun: {_count(after[-1] + 1)} past the end of {guarded} changed."
            )

    def _attempt(self, action: Callable[[_Guarded], None], guarded: _Guarded) -> None:
        """Record an error as a fault, since dropping a buffer cannot raise."""
        try:
            action(guarded)
        except Exception as error:
            kind = "" if isinstance(error, OrtError) else f"{type(error).__name__}: "
            self.faults.append(f"Copying or freeing {guarded} raised {kind}{error}")


class _GuardedMemory(Memory):
    def __init__(self, memory: Memory, monitor: Monitor) -> None:
        super().__init__(memory.device, memory.kind, memory.allocator)
        self._monitor = monitor

    @property
    def is_plain_pages(self) -> bool:
        return False

    def create_arena(self, config: ArenaConfig) -> Arena:
        guarded = dataclasses.replace(
            config,
            allocator=_GuardedAllocator(config.allocator or self.allocator, self, self._monitor),
            pooled=config.pooled and self.kind in self._monitor.pooled,
            first_block_nbytes=min(config.first_block_nbytes, _FIRST_BLOCK_NBYTES),
        )
        return super().create_arena(guarded)


class _GuardedAllocator(Allocator):
    """Its handles are the provider's own, so that kernels and copies see nothing unusual."""

    def __init__(self, inner: Allocator, memory: Memory, monitor: Monitor) -> None:
        self._inner = inner
        self._memory = memory
        self._monitor = monitor
        self._blocks: dict[int, _Guarded] = {}
        self._back_nbytes = max(GUARD_NBYTES, inner.alignment)
        # Where blocks cannot be split, a buffer has to start where its block does.
        self._front_nbytes = self._back_nbytes if inner.splittable else 0
        # With an alignment of 1, the arena asks for a buffer's exact size.
        self.alignment = inner.alignment if memory.kind in monitor.pooled else 1
        self.splittable = inner.splittable
        if inner.max_nbytes is not None:
            self.max_nbytes = max(inner.max_nbytes - self._front_nbytes - self._back_nbytes, 0)

    def allocate(self, nbytes: int) -> Any:
        if (inject := self._monitor.before_allocating) is not None:
            inject(self._memory)
        front = self._front_nbytes
        block = RawBlock(self._memory, front + nbytes + GUARD_NBYTES, self._inner)
        if handle_key(block.handle) in self._blocks:
            self._monitor.faults.append(
                f"Overlapping blocks: {type(self._inner).__name__}.allocate() returned a handle "
                "that is still in use."
            )
        self._blocks[handle_key(block.handle)] = self._monitor.track(block, front, nbytes)
        return block.handle

    def free(self, handle: Any) -> None:
        if (guarded := self._blocks.pop(handle_key(handle), None)) is not None:
            self._monitor.retire(guarded)

    def address(self, handle: Any) -> int | None:
        address = self._blocks[handle_key(handle)].block.address
        return address + self._front_nbytes if address else None

    def host_address(self, handle: Any) -> int | None:
        address = self._blocks[handle_key(handle)].block.host_address
        return address + self._front_nbytes if address else None

    def seal(self, handle: Any) -> bool:
        # Host memory is left writable, so that a write to a weight is reported and is no crash.
        if type(self._inner).seal is HostAllocator.seal:
            return False
        self._blocks[handle_key(handle)].sealed = True
        return self._inner.seal(handle)

    def empty_cache(self) -> None:
        self._monitor.drain()
        self._inner.empty_cache()


def _tiled(pattern: bytes, nbytes: int) -> Array:
    return np.frombuffer(bytearray(pattern) * -(-nbytes // WORD_NBYTES), np.uint8, nbytes)


def _count(nbytes: Any) -> str:
    return "1 byte" if nbytes == 1 else f"up to {nbytes} bytes"
