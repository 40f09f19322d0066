"""Each of the device's allocators, raw and under the core's arena."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ortcore._memory.device import Memory
from ortcore.errors import OrtError, OutOfMemory
from ortcore.testing._blocks import RawBlock, host_buffer, random_bytes
from ortcore.testing._cases import Batch, single
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, require
from ortcore_providers import MemoryKind

_SIZES = (1, 1, 100, 4096, 4097, 1, 65537, 100, (1 << 20) + 1)
_IMPOSSIBLE_NBYTES = 1 << 56
_THREADS, _ITERATIONS = 4, 25
# An allocator carves small blocks from slabs, and frees large ones by another path.
_LEAK_ITERATIONS = {4 << 20: 24, 72 << 20: 2}


def batches() -> Iterator[Batch]:
    for kind in MemoryKind:
        for check in (alignment, overlap, sizes, threads, statistics, leaks):
            name = f"allocators/{kind.value}/{check.__name__}"
            yield single(name, functools.partial(check, kind), pooled=True)
    yield single("allocators/host_accessible/coherence", coherence)
    yield single("allocators/read_only/sealing", sealing)


def alignment(kind: MemoryKind, harness: Harness) -> None:
    for nbytes in _SIZES:
        if fault := harness.block(harness.memory(kind), nbytes).misalignment():
            raise Failure(fault)


def overlap(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)
    blocks: list[RawBlock] = []
    for index, nbytes in enumerate(_SIZES * 2):
        if index >= len(_SIZES):
            RawBlock(memory, nbytes // 2 + 1).free()  # A hole, for an allocator that reuses them.
        block = harness.block(memory, nbytes)
        for fault in filter(None, map(block.overlap, blocks)):
            raise Failure(fault)
        blocks.append(block)
    for index, block in enumerate(blocks):
        block.write(random_bytes(block.nbytes, index))
    for index, block in enumerate(blocks):
        require(
            np.array_equal(block.read(), random_bytes(block.nbytes, index)),
            f"A block of {block.nbytes} bytes of {memory} lost its content while others were "
            "filled. Either blocks overlap, or copies are wrong.",
        )


def sizes(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)
    empty = memory.arena.allocate(0)
    require(not empty.nbytes and not memory.stats().raw_allocations, "Zero bytes took a block.")
    call = f"{type(memory.allocator).__name__}.allocate({_IMPOSSIBLE_NBYTES})"
    try:
        if memory.allocator.max_nbytes is None:
            RawBlock(memory, _IMPOSSIBLE_NBYTES).free()
        else:
            memory.arena.allocate(memory.allocator.max_nbytes + 1)
    except (OutOfMemory, MemoryError):
        harness.block(memory, 1)
    except Exception as error:
        raise Failure(f"{call} must raise OutOfMemory, but raised {error!r}.") from None
    else:
        raise Failure(f"{call} must raise OutOfMemory, but returned. Is the size cut short?")


def threads(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)

    def work(seed: int) -> RawBlock:
        for iteration in range(_ITERATIONS):
            block = RawBlock(memory, 1000 + 500 * (iteration % 5))
            content = random_bytes(block.nbytes, seed)
            block.write(content)
            intact = np.array_equal(block.read(), content)
            block.free()
            require(intact, f"With {_THREADS} threads, blocks of {memory} lose their content.")
        return RawBlock(memory, 1)

    with ThreadPoolExecutor(_THREADS) as pool:
        for block in list(pool.map(work, range(_THREADS))):
            block.free()  # On another thread than the one that allocated it.


def statistics(kind: MemoryKind, harness: Harness) -> None:
    memory = harness.memory(kind)
    buffers = [memory.arena.allocate(nbytes) for nbytes in _SIZES]
    full, total = memory.stats(), sum(_SIZES)
    require(
        (full.bytes_in_use, full.allocations) == (total, len(_SIZES))
        and full.bytes_reserved >= total,
        f"With {len(_SIZES)} buffers of {total} bytes in all, {memory} reports {full}.",
    )
    buffers.clear()
    memory.shrink()
    idle = memory.stats()
    require(
        (idle.bytes_in_use, idle.bytes_reserved, idle.peak_bytes) == (0, 0, total),
        f"With every buffer dropped, {memory} reports {idle}.",
    )


def leaks(kind: MemoryKind, harness: Harness) -> None:
    """Check the process's resident memory, which does not include a discrete device's."""
    memory = harness.memory(kind)
    for nbytes, iterations in _LEAK_ITERATIONS.items():
        with contextlib.suppress(OutOfMemory):  # A small device has no room for a large block.
            _require_freed(harness, memory, nbytes, iterations)


def _require_freed(harness: Harness, memory: Memory, nbytes: int, iterations: int) -> None:
    content = np.ones(min(nbytes, memory.allocator.max_nbytes or nbytes), np.uint8)

    def resident_after(count: int) -> int:
        for _ in range(count):
            block = RawBlock(memory, content.nbytes)
            block.write(
                np.resize(content, block.nbytes) if block.nbytes > content.size else content
            )
            block.free()
            harness.under_test.tracker.forget_freed()
        harness.device.synchronize()
        memory.allocator.empty_cache()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    before = resident_after(min(iterations - 1, 3))
    growth, total = resident_after(iterations) - before, iterations * content.nbytes
    require(
        growth < max(total * 3 // 4, nbytes),
        f"Leak: {type(memory.allocator).__name__}.free() does not give memory back. After "
        f"{iterations} blocks of {content.nbytes >> 10} KiB were allocated and freed, the process "
        f"had grown by {growth >> 20} MiB.",
    )


def coherence(harness: Harness) -> None:
    memory = harness.memory(MemoryKind.HOST_ACCESSIBLE)
    shared = harness.block(memory, 4096)
    if not shared.host_address:
        raise Skipped("the host has no lasting mapping of the host-accessible memory")
    private = harness.block(harness.state.default, shared.nbytes)
    for iteration in range(2):
        sent, returned = (
            random_bytes(shared.nbytes, iteration),
            random_bytes(private.nbytes, iteration + 2),
        )
        shared.write(sent)
        harness.device.copy(shared.buffer, private.buffer.slice(0, shared.nbytes), None)
        require(
            np.array_equal(private.read()[: shared.nbytes], sent),
            f"Not coherent: the device does not see what the host wrote to {memory}.",
        )
        private.write(returned)
        harness.device.copy(private.buffer.slice(0, shared.nbytes), shared.buffer, None)
        require(
            np.array_equal(shared.read(), returned[: shared.nbytes]),
            f"Not coherent: the host does not see what the device wrote to {memory}.",
        )


def sealing(harness: Harness) -> None:
    memory = harness.memory(MemoryKind.READ_ONLY)
    block, neighbour = harness.block(memory, 1000), harness.block(memory, 1000)
    content = random_bytes(block.nbytes)
    block.write(content)
    enforced = memory.allocator.seal(block.handle)
    require(np.array_equal(block.read(), content), f"Sealing changed a block of {memory}.")
    require(
        _accepts_writes(neighbour, harness),
        f"Sealing one block of {memory} sealed another one too.",
    )
    if not enforced:
        raise Skipped("the allocator says that its seal is not enforced")
    require(
        not _accepts_writes(block, harness),
        f"{type(memory.allocator).__name__}.seal() returned True, but the block can be written to.",
    )


def _accepts_writes(block: RawBlock, harness: Harness) -> bool:
    other = random_bytes(block.nbytes, 1)
    if block.host_address:
        # Where the process would crash, the kernel returns an error.
        with open("/dev/zero", "rb", buffering=0) as zeros:
            try:
                return os.readv(zeros.fileno(), [block.buffer.numpy().data]) > 0
            except OSError:
                return False
    try:
        harness.device.upload(host_buffer(other), block.buffer, None)
        return np.array_equal(block.read(), other)
    except OrtError:
        harness.needs_restart = True  # On a real device, such a fault may be sticky.
        harness.cleanup.pop_all()
        return False
