"""Allocations that fail, a stream that runs late, and a device that is lost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

from ortcore._memory.device import Memory
from ortcore.errors import DeviceLost, OrtError, OutOfMemory
from ortcore.testing._allocation_tracker import intercept
from ortcore.testing._cases import Batch, Case, single
from ortcore.testing._checks import sample_model
from ortcore.testing._checks.streams import StreamDelay, open_stream
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, failure_context, require
from ortcore.testing._verification import verify_outputs, verify_runs
from ortcore_providers import Buffer, Stream

_MAX_ALLOCATIONS = 64
_LOSSES = 4


def batches() -> Iterator[Batch]:
    for check in (allocation_in_load, allocation_in_run, delayed_stream):
        yield single(f"faults/{check.__name__}", check)
    yield Batch("faults/device_lost", _losses)


class FailingAllocations:
    """Lets some allocations through, and fails all later ones, since the arena tries twice."""

    def __init__(self, harness: Harness, allowed: int, error: type[OrtError]) -> None:
        self._monitor = harness.monitor
        self._tracker = harness.under_test.tracker
        self._device = harness.device
        self._allowed = allowed
        self._error = error
        self._count = itertools.count()
        self.triggered = False

    def _allocate(self, memory: Memory | None = None) -> None:
        if next(self._count) >= self._allowed:
            self.triggered = True
            if self._error is DeviceLost:
                # The core will not wait for a lost device, but this one would go on working.
                self._device.synchronize()
            raise self._error("ortcore check made this allocation fail")

    def __enter__(self) -> None:
        self._monitor.before_allocating = self._tracker.before_private = self._allocate

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._monitor.before_allocating = self._tracker.before_private = None
        if error is None or not self.triggered or isinstance(error, Failure):
            return False
        require(
            isinstance(error, self._error),
            f"{self._error.__name__} came out as {type(error).__name__}: {error}. Let it pass.",
        )
        return True


def allocation_in_load(harness: Harness) -> None:
    sample = sample_model.find(harness, fixed=True)
    for allowed in range(_MAX_ALLOCATIONS):
        injection = FailingAllocations(harness, allowed, OutOfMemory)
        with failure_context(f"When allocation {allowed + 1} of a load fails"):
            session = None
            with injection:
                session = harness.session(sample.model)
            with session or harness.session(sample.model) as session:
                verify_runs(harness, session, [sample.run(allowed)])
        if not injection.triggered:
            break
    if not allowed:
        raise Skipped("loading allocates nothing on the device")


def allocation_in_run(harness: Harness) -> None:
    """Fail each allocation of a session's first run, which is when programs allocate the most."""
    sample = sample_model.find(harness)
    for allowed in range(_MAX_ALLOCATIONS):
        injection, run = FailingAllocations(harness, allowed, OutOfMemory), sample.run(allowed)
        with harness.session(sample.model) as session:
            with failure_context(f"When allocation {allowed + 1} of a run fails"), injection:
                verify_outputs(harness, session, session.run(None, run.feed), run)
            with failure_context(f"In the run after one whose allocation {allowed + 1} failed"):
                verify_runs(harness, session, [run])
        if not injection.triggered:
            break
    if not allowed:
        raise Skipped("a run allocates nothing on the device")


def delayed_stream(harness: Harness) -> None:
    """Delay the uploads, so that work that does not wait for the stream reads poison."""
    open_stream(harness)
    sample, session = sample_model.load(harness)
    delay = StreamDelay(harness)

    def late(
        upload: Callable[..., None], source: Buffer, target: Buffer, on: Stream | None
    ) -> None:
        if on is not None:
            delay.queue(on)
        upload(source, target, on)

    circumstance = "With the stream delayed, so that a missing wait on RunContext.stream shows"
    with intercept(harness.device, "upload", late), failure_context(circumstance):
        for run in map(sample.run, range(3)):
            verify_outputs(harness, session, session.run(None, run.feed), run)


def _losses() -> Iterator[Case]:
    for allowed in range(_LOSSES):
        name = f"faults/device_lost/allocation_{allowed + 1}"
        yield Case(name, functools.partial(_lose, allowed))


def _lose(allowed: int, harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    run, injection = sample.run(0), FailingAllocations(harness, allowed, DeviceLost)
    with injection:
        session.run(None, run.feed)
        require(
            not injection.triggered,
            "The device was lost during a run, which hid that and returned.",
        )
    if not injection.triggered:
        raise Skipped("a run makes fewer allocations than that")
    try:
        session.run(None, run.feed)
    except DeviceLost:
        session.close()
    else:
        raise Failure("A run on a lost device did not raise DeviceLost.")
