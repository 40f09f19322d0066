"""Allocations that fail, a stream that runs late, and a device that is lost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

from ortcore._memory.device import Memory
from ortcore.errors import DeviceLost, OrtError, OutOfMemory
from ortcore.testing._cases import Batch, Case, Failure, Skipped, blaming, require, single
from ortcore.testing._checks import specimen
from ortcore.testing._checks.streams import Ballast, open_stream
from ortcore.testing._ledger import shadow
from ortcore.testing._rig import Rig
from ortcore.testing._trials import judge, run_all
from ortcore_providers import Buffer, Stream

_MAX_ALLOCATIONS = 64
_LOSSES = 4


def batches() -> Iterator[Batch]:
    for check in (allocation_in_load, allocation_in_run, delayed_stream):
        yield single(f"faults/{check.__name__}", check)
    yield Batch("faults/device_lost", _losses)


class _Trap:
    """Lets some allocations through, and fails all later ones, since the arena tries twice."""

    def __init__(self, rig: Rig, allowed: int, error: type[OrtError]) -> None:
        self._monitor = rig.monitor
        self._allowed = allowed
        self._error = error
        self._count = itertools.count()
        self.sprung = False

    def _allocate(self, memory: Memory) -> None:
        if next(self._count) >= self._allowed:
            self.sprung = True
            raise self._error("ortcore check made this allocation fail")

    def __enter__(self) -> None:
        self._monitor.before_allocating = self._allocate

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._monitor.before_allocating = None
        if error is None or not self.sprung or isinstance(error, Failure):
            return False
        require(
            isinstance(error, self._error),
            f"{self._error.__name__} came out as {type(error).__name__}: {error}. Let it pass.",
        )
        return True


def allocation_in_load(rig: Rig) -> None:
    sample = specimen.find(rig, fixed=True)
    for allowed in range(_MAX_ALLOCATIONS):
        trap = _Trap(rig, allowed, OutOfMemory)
        with blaming(f"When allocation {allowed + 1} of a load fails"):
            session = None
            with trap:
                session = rig.session(sample.model)
            with session or rig.session(sample.model) as session:
                run_all(rig, session, [sample.run(allowed)])
        if not trap.sprung:
            break
    if not allowed:
        raise Skipped("loading allocates nothing on the device")


def allocation_in_run(rig: Rig) -> None:
    """Each is the first run of its session, which is when programs allocate the most."""
    sample = specimen.find(rig)
    for allowed in range(_MAX_ALLOCATIONS):
        trap, run = _Trap(rig, allowed, OutOfMemory), sample.run(allowed)
        with rig.session(sample.model) as session:
            with blaming(f"When allocation {allowed + 1} of a run fails"), trap:
                judge(rig, session, session.run(None, run.feed), run)
            with blaming(f"In the run after one whose allocation {allowed + 1} failed"):
                run_all(rig, session, [run])
        if not trap.sprung:
            break
    if not allowed:
        raise Skipped("a run allocates nothing on the device")


def delayed_stream(rig: Rig) -> None:
    """Inputs arrive late, over poison, so work that is not in the stream's order reads that."""
    open_stream(rig)
    sample, session = specimen.load(rig)
    ballast = Ballast(rig)

    def late(
        upload: Callable[..., None], source: Buffer, target: Buffer, on: Stream | None
    ) -> None:
        if on is not None:
            ballast.queue(on)
        upload(source, target, on)

    circumstance = "With the stream delayed, so that a missing wait on RunContext.stream shows"
    with shadow(rig.device, "upload", late), blaming(circumstance):
        for run in map(sample.run, range(3)):
            judge(rig, session, session.run(None, run.feed), run)


def _losses() -> Iterator[Case]:
    for allowed in range(_LOSSES):
        name = f"faults/device_lost/allocation_{allowed + 1}"
        yield Case(name, functools.partial(_lose, allowed))


def _lose(allowed: int, rig: Rig) -> None:
    sample, session = specimen.load(rig)
    run, trap = sample.run(0), _Trap(rig, allowed, DeviceLost)
    with trap:
        session.run(None, run.feed)
        require(not trap.sprung, "The device was lost during a run, which hid that and returned.")
    if not trap.sprung:
        raise Skipped("a run makes fewer allocations than that")
    try:
        session.run(None, run.feed)
    except DeviceLost:
        session.close()
    else:
        raise Failure("A run on a lost device did not raise DeviceLost.")
