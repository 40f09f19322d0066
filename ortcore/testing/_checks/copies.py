"""The device's copies, called directly and through the core."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ortcore._memory.copies import copy_buffer
from ortcore._memory.device import Memory
from ortcore._memory.pending_work import PendingWork
from ortcore.testing._blocks import host_buffer, random_bytes
from ortcore.testing._cases import Batch, single
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, require
from ortcore_providers import ArenaConfig, Array, Buffer, MemoryKind

_SIZES = (4, 1, 3, 260, 1021, 4096, 65540, (1 << 20) + 4)
_MARGIN = 17  # Host buffers may start anywhere.


def batches() -> Iterator[Batch]:
    for kind in MemoryKind:
        yield single(f"copies/{kind.value}/sizes", functools.partial(sizes, kind))
        yield single(f"copies/{kind.value}/offsets", functools.partial(offsets, kind))
    yield single("copies/pairs", pairs)


def sizes(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)
    for nbytes in _SIZES:
        buffer = memory.arena.allocate(nbytes)
        source = random_bytes(nbytes + 2 * _MARGIN, nbytes)
        target = np.zeros_like(source)
        harness.device.upload(host_buffer(source[_MARGIN:-_MARGIN]), buffer, None)
        harness.device.download(buffer, host_buffer(target[_MARGIN:-_MARGIN]), None)
        source[:_MARGIN] = source[-_MARGIN:] = 0
        doing = f"upload() and download() of {nbytes} bytes of {memory}, with no stream"
        require_bytes(target, source, doing, _MARGIN)


def offsets(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)
    if not memory.allocator.splittable:
        raise Skipped("blocks cannot be split, so a buffer has no offset")
    unit = max(memory.allocator.alignment, harness.state.default.allocator.alignment, 64)
    block, nbytes = harness.block(memory, 8 * unit), unit + 4
    model, fresh = random_bytes(block.nbytes), random_bytes(nbytes, 1)
    block.write(model)

    part = np.zeros(nbytes, np.uint8)
    harness.device.download(block.buffer.slice(unit, nbytes), host_buffer(part), None)
    doing = f"download() from offset {unit} of a block of {memory}"
    require_bytes(part, model[unit:][:nbytes], doing)

    harness.device.upload(host_buffer(fresh), block.buffer.slice(2 * unit, nbytes), None)
    model[2 * unit :][:nbytes] = fresh
    require_bytes(block.read(), model, f"upload() to offset {2 * unit} of a block of {memory}")

    if kind is not MemoryKind.READ_ONLY:
        source, target = block.buffer.slice(unit, nbytes), block.buffer.slice(5 * unit, nbytes)
        harness.device.copy(source, target, None)
        model[5 * unit :][:nbytes] = model[unit:][:nbytes]
        doing = f"copy() from offset {unit} to offset {5 * unit} of a block of {memory}"
        require_bytes(block.read(), model, doing)


def pairs(harness: Harness) -> None:
    """From every memory to every other: the caller's own, and all those of every device."""
    memories = [None, *(memory for state in harness.states for memory in state.memories.values())]
    for index, (origin, destination) in enumerate(itertools.product(memories, repeat=2)):
        content = random_bytes(1028, index)
        source = _filled(harness, origin, host_buffer(content))
        target = _filled(harness, destination, source)
        doing = f"A copy from {origin or 'an array'} to {destination or 'an array'}"
        require_bytes(harness.read_bytes(target), content, doing)
        require_bytes(harness.read_bytes(source), content, f"{doing}, in its source,")


def _filled(harness: Harness, memory: Memory | None, source: Buffer) -> Buffer:
    if memory is None:
        arena, buffer = None, host_buffer(np.zeros(source.nbytes, np.uint8))
    else:
        arena = memory.create_arena(ArenaConfig())
        buffer = arena.allocate(source.nbytes)
    with PendingWork(harness.host) as work:
        copy_buffer(source, buffer, work)
    if arena is not None and memory is not None and memory.kind is MemoryKind.READ_ONLY:
        arena.seal()
    return buffer


def require_bytes(got: Array, want: Array, doing: str, origin: int = 0) -> None:
    require(got.shape == want.shape, f"{doing} gave {got.size} bytes, not {want.size}.")
    if (wrong := np.flatnonzero(got != want)).size:
        raise Failure(
            f"{doing} left {wrong.size} bytes wrong, from {wrong[0] - origin} to "
            f"{wrong[-1] - origin}."
        )
