"""Many runs of one session, with memory pooled as in production."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ortcore._api.session.inference_session import InferenceSession
from ortcore.errors import OrtError
from ortcore.testing._cases import Batch, Failure, Skipped, blaming, single
from ortcore.testing._checks import specimen
from ortcore.testing._checks.nets import Net, Numbers
from ortcore.testing._rig import Rig
from ortcore.testing._trials import Run, judge, run_all

_THREADS, _TURNS = 4, 12


def batches() -> Iterator[Batch]:
    for check in (held_results, changed_results, changed_inputs, changing_shapes):
        yield single(f"runs/{check.__name__}", check, pooled=True)
    yield single("runs/threads", threads, pooled=True)
    yield single("runs/sessions_on_threads", sessions_on_threads, pooled=True)
    yield single("runs/bad_shapes", bad_shapes)
    yield single("runs/bad_indices", bad_indices)


def held_results(rig: Rig) -> None:
    sample, session = specimen.load(rig)
    run_all(rig, session, [sample.run(turn) for turn in range(6)])


def changed_results(rig: Rig) -> None:
    sample, session = specimen.load(rig)
    run = sample.run(0)
    judge(rig, session, results := session.run(None, run.feed), run)
    for _ in range(3):
        results[0][...] = 7
        results = session.run(None, run.feed)
        with blaming("After the caller wrote to an earlier result"):
            judge(rig, session, results, run)


def changed_inputs(rig: Rig) -> None:
    sample, session = specimen.load(rig)
    x = sample.run(0).feed["x"]
    judge(rig, session, session.run(None, {"x": x}), sample.run(0))
    for run in map(sample.run, range(1, 4)):
        x[...] = run.feed["x"]
        with blaming("With new values in the same array"):
            judge(rig, session, session.run(None, {"x": x}), run)


def changing_shapes(rig: Rig) -> None:
    sample, session = specimen.load(rig)
    if not sample.dynamic:
        raise Skipped("the provider declines symbolic shapes")
    # More shapes than a small cache holds, and then the first ones again.
    rows = [5, 2, 9, 5, 1, 70, *range(10, 24), 5, 2, 70]
    run_all(rig, session, [sample.run(turn, count) for turn, count in enumerate(rows)])


def threads(rig: Rig) -> None:
    sample, session = specimen.load(rig)
    if not rig.backend(session).concurrent:
        raise Skipped("the backend runs one program at a time")
    with blaming(f"With {_THREADS} threads in one session, where Backend.concurrent is True"):
        _race(rig, sample, [session] * _THREADS)


def sessions_on_threads(rig: Rig) -> None:
    sample = specimen.find(rig)
    with blaming(f"With {_THREADS} threads, each in a session of its own"):
        _race(rig, sample, [rig.session(sample.model) for _ in range(_THREADS)])


def bad_shapes(rig: Rig) -> None:
    net, x = Net(), Numbers("bad shapes")
    operands = [net.input(name, np.float32, [f"{name}0", f"{name}1"]) for name in "ab"]
    session = rig.session(net.model([net("Add", *operands)], np.float32))
    try:
        (y,) = session.run(None, {"a": x(3, 500), "b": x(2, 7)})
    except OrtError:
        feed = {"a": x(3, 5), "b": x(3, 5)}
        with blaming("After a run that was refused"):
            run_all(rig, session, [Run(feed, net.evaluate(feed))])
    else:
        raise Failure(f"Add of [3, 500] and [2, 7] must be an error, but gave {list(y.shape)}.")


def bad_indices(rig: Rig) -> None:
    """A device may have no way to report an index, but it must stay inside the tensor."""
    net, x = Net(), Numbers("bad indices")
    gather = net("Gather", net.input("x", np.float32, [5, 3]), net.input("i", np.int64, [2]))
    session = rig.session(net.model([gather], np.float32))
    table = x(5, 3)
    for index in (5, -6, 1 << 40):
        feed = {"x": rig.place(table), "i": rig.place(np.array([0, index]))}
        with contextlib.suppress(OrtError):
            if not np.isin(rig.run_placed(session, feed)[0], [0, *table.flat]).all():
                raise Failure(f"Gather read outside its 5 rows, at index {index}.")
    good = {"x": table, "i": np.array([4, -5])}
    with blaming("After indices that were out of range"):
        run_all(rig, session, [Run(good, net.evaluate(good))])


def _race(rig: Rig, sample: specimen.Specimen, sessions: list[InferenceSession]) -> None:
    def work(number: int) -> None:
        runs = [sample.run(number * _TURNS + turn, 5 + turn % 2) for turn in range(_TURNS)]
        results = [sessions[number].run(None, run.feed) for run in runs]
        for result, run in zip(results, runs, strict=True):
            judge(rig, sessions[number], result, run)

    rig.cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)  # Otherwise a short run in Python is never interrupted.
    with ThreadPoolExecutor(len(sessions)) as pool:
        list(pool.map(work, range(len(sessions))))
