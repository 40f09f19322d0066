"""The device's memory stays flat over the runs of each operator, and over runs that fail.

Blocks that outlive their session are found in every case, by the harness and the worker.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator

from ortcore.errors import OutOfMemory
from ortcore.testing._cases import Batch
from ortcore.testing._checks.faults import FailingAllocations
from ortcore.testing._checks.forms import Form, Support, kernel_support
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.samples import Sample
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, failure_context
from ortcore.testing._verification import Run, load, verify_runs

_MAX_ALLOCATIONS = 8
_MANY_SHAPES, _MANY_SHAPES_S = 140, 2
_GROWING_ROUNDS = 12  # More than a ring of buffers in flight holds.


def batches() -> Iterator[Batch]:
    return form_batches("leaks", _check)


def _check(form: Form, harness: Harness) -> None:
    found = kernel_support(harness, form)
    sample = form.sample(found.dtype)
    variant, run = found.style.variant([sample]), found.style.run(sample)

    def fail_each_allocation() -> None:
        for allowed in range(_MAX_ALLOCATIONS):
            with (injection := FailingAllocations(harness, allowed, OutOfMemory)):
                harness.run_placed(session, placed)
            if not injection.triggered:
                break

    before = harness.under_test.tracker.private_nbytes()
    with failure_context(variant.form), load(harness, variant) as session:
        placed = {name: harness.place(array) for name, array in run.feed.items()}
        fail_each_allocation()
        _require_flat(harness, "each run", lambda: harness.run_placed(session, placed))
        _require_flat(harness, "a run in which an allocation fails", fail_each_allocation)
        with failure_context("After runs in which an allocation failed"):
            verify_runs(harness, session, [run])
        keeps_blocks = harness.under_test.tracker.private_nbytes() > before
        if keeps_blocks and found.style.symbolic and not harness.backend(session).fixed_shapes:
            verify_runs(harness, session, _many_shapes(form, found, sample), quick=True)


def _many_shapes(form: Form, found: Support, first: Sample) -> Iterator[Run]:
    """Overflow a cache of plans, since the blocks of those that it drops may never be freed."""
    if not form.batch_size:
        return
    deadline = time.monotonic() + _MANY_SHAPES_S  # A provider may compile for each shape.
    for size in range(1, _MANY_SHAPES):
        resized = form.sample(found.dtype, **{form.batch_size: size})
        sample = found.style.with_inputs_of(resized, first)
        if sample.is_defined():
            yield found.style.run(sample)
        if time.monotonic() > deadline:
            return


def _require_flat(harness: Harness, what: str, action: Callable[[], object]) -> None:
    tracker = harness.under_test.tracker

    def in_use() -> tuple[int, int]:
        pooled = sum(each.stats().bytes_in_use for each in harness.state.memories.values())
        return pooled, tracker.private_nbytes()

    for _ in range(_GROWING_ROUNDS):
        before = in_use()
        action()
        if sum(in_use()) > sum(before):
            gc.collect()
        if (growth := sum(in_use()) - sum(before)) <= 0:
            return
    holder = "in buffers that the program keeps"
    if in_use()[1] > before[1]:
        holder = f"which {tracker.private()[-1].origin} takes from an allocator and does not free"
    raise Failure(f"Leak: {what} leaves {growth} more bytes in use, {holder}.")
