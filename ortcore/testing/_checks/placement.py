"""Checks which memory holds the weights, the workspace, and bound inputs and outputs."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ortcore._memory.copies import copy_buffer
from ortcore._memory.counting import count_transfers
from ortcore._memory.pending_work import PendingWork
from ortcore.testing._cases import Batch, single
from ortcore.testing._checks import sample_model
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, failure_context, require
from ortcore.testing._verification import verify_held_on_device, verify_outputs, verify_runs
from ortcore_providers import MemoryKind, Tensor


def batches() -> Iterator[Batch]:
    for check in (weights, shared_weights, only_weights):
        yield single(f"placement/{check.__name__}", check)
    yield single("placement/warm_runs", warm_runs, pooled=True)
    for kind in (MemoryKind.DEFAULT, MemoryKind.HOST_ACCESSIBLE):
        yield single(f"placement/bound/{kind.value}", functools.partial(bound, kind))


def weights(harness: Harness) -> None:
    sample, session = sample_model.load(harness, weighted=True, fixed=True)
    verify_runs(harness, session, [sample.run(0)])
    steps = harness.steps(session)
    placed = {name for step in steps for weight in step.weights for name in weight.names}
    if any(step.program.private_weight_bytes for step in steps) and not placed:
        raise Skipped("the provider's own runtime holds the weights")
    require(
        placed,
        f"The weights of {sample.operator} are not in read-only memory. Get them from "
        "CompileContext.weight or packed_weight, or report Program.private_weight_bytes.",
    )
    memory = harness.state.memories.get(MemoryKind.READ_ONLY, harness.state.default)
    for step in steps:
        for weight in step.weights:
            found = weight.weight.buffer.memory
            require(found is memory, f"{weight.names[0]!r} is in {found}, not in {memory}.")


def shared_weights(harness: Harness) -> None:
    memory = harness.memory(MemoryKind.READ_ONLY)
    sample, first = sample_model.load(harness, weighted=True, fixed=True)
    if not (once := memory.stats().bytes_in_use):
        raise Skipped("the provider's own runtime holds the weights")
    second = harness.session(sample.model)
    twice = memory.stats().bytes_in_use
    require(
        twice == once,
        f"Two sessions of one model hold {twice} bytes of weights, where one holds {once}. A "
        "packed weight's layout must be the same text in every session.",
    )
    first.close()
    verify_runs(harness, second, [sample.run(0)])


def only_weights(harness: Harness) -> None:
    memory, tracker = harness.memory(MemoryKind.READ_ONLY), harness.under_test.tracker
    sample = sample_model.find(harness, fixed=True)
    known = {id(entry) for entry in tracker.private()}
    session = harness.session(sample.model)
    loaded = memory.stats()
    verify_runs(harness, session, [sample.run(0), sample.run(1)])
    require(memory.stats() == loaded, f"A run allocated in {memory}, which is for weights alone.")
    if sum(each is memory.allocator for each in harness.device.allocators.values()) == 1:
        for entry in tracker.private():
            if entry.allocator is memory.allocator and id(entry) not in known:
                raise Failure(f"{entry.origin} allocated in {memory}, which is for weights alone.")


def warm_runs(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    run, readings = sample.run(0), []
    for _ in range(6):
        verify_outputs(harness, session, session.run(None, run.feed), run)
        stats = [memory.stats() for memory in harness.state.memories.values()]
        raw = sum(each.raw_allocations for each in stats)
        private = len(harness.under_test.tracker.private())
        readings.append((sum(each.bytes_in_use for each in stats), raw, private))
    in_use, blocks, private = (b - a for a, b in zip(readings[2], readings[-1], strict=True))
    require(in_use <= 0, f"Leak: three warm runs left {in_use} more bytes in use.")
    require(private <= 0, f"Leak: three warm runs left {private} more raw blocks allocated.")
    arena = harness.backend(session).arena
    require(
        blocks == 0 or (arena is not None and not arena.pooled),
        f"Three warm runs took {blocks} new blocks from the device.",
    )


def bound(kind: MemoryKind, harness: Harness) -> None:
    """Alternate between two sets of bound buffers, with new content each time."""
    memory = harness.state.default if kind is MemoryKind.DEFAULT else harness.memory(kind)
    sample, session = sample_model.load(harness)
    first = sample.run(0)
    assert first.expected is not None
    pairs = [
        (harness.place(first.feed["x"], memory), harness.place(first.expected[0] * 0, memory))
        for _ in range(2)
    ]
    for iteration in (1, 2, 3, 5):
        run, (x, y) = sample.run(iteration), pairs[iteration % 2]
        with PendingWork(harness.host) as work:
            copy_buffer(Tensor.from_numpy(run.feed["x"]).buffer, x.buffer, work)
        with count_transfers() as count:
            harness.run_placed(session, {"x": x}, [y])
        with failure_context(f"With IO bound to {memory}, at changing addresses"):
            verify_outputs(harness, session, [harness.read(y)], run)
        if count.copies:  # A reused output is copied too, and is the worse fault.
            verify_held_on_device(harness, session, first, run)
        require(
            not count.copies,
            f"With IO bound to {memory}, a run still made {count.copies} copies, of {count.bytes} "
            "bytes. Write each output into the tensor that RunContext.output returns, "
            "and not into one that the program keeps or allocates.",
        )
