"""Many runs of one session, with memory pooled as in production."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ortcore._api.session.inference_session import InferenceSession
from ortcore.errors import OrtError
from ortcore.testing._cases import Batch, single
from ortcore.testing._checks import sample_model
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, failure_context
from ortcore.testing._verification import Run, verify_held_on_device, verify_outputs, verify_runs

_THREADS, _ITERATIONS = 4, 12


def batches() -> Iterator[Batch]:
    for check in (held_results, changed_results, changed_inputs, changing_shapes):
        yield single(f"runs/{check.__name__}", check, pooled=True)
    yield single("runs/threads", threads, pooled=True)
    yield single("runs/sessions_on_threads", sessions_on_threads, pooled=True)
    yield single("runs/bad_shapes", bad_shapes)
    yield single("runs/bad_indices", bad_indices)


def held_results(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    verify_runs(harness, session, [sample.run(iteration) for iteration in range(6)])
    verify_held_on_device(harness, session, sample.run(0), sample.run(1))


def changed_results(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    run = sample.run(0)
    verify_outputs(harness, session, results := session.run(None, run.feed), run)
    for _ in range(3):
        results[0][...] = 7
        results = session.run(None, run.feed)
        with failure_context("After the caller wrote to an earlier result"):
            verify_outputs(harness, session, results, run)


def changed_inputs(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    x = sample.run(0).feed["x"]
    verify_outputs(harness, session, session.run(None, {"x": x}), sample.run(0))
    for run in map(sample.run, range(1, 4)):
        x[...] = run.feed["x"]
        with failure_context("With new values in the same array"):
            verify_outputs(harness, session, session.run(None, {"x": x}), run)


def changing_shapes(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    if not sample.dynamic:
        raise Skipped("the provider declines symbolic shapes")
    # More shapes than a small cache holds, and then the first ones again.
    rows = [5, 2, 9, 5, 1, 70, *range(10, 24), 5, 2, 70]
    verify_runs(
        harness, session, [sample.run(iteration, count) for iteration, count in enumerate(rows)]
    )


def threads(harness: Harness) -> None:
    sample, session = sample_model.load(harness)
    if not harness.backend(session).concurrent:
        raise Skipped("the backend runs one program at a time")
    with failure_context(
        f"With {_THREADS} threads in one session, where Backend.concurrent is True"
    ):
        _race(harness, sample, [session] * _THREADS)


def sessions_on_threads(harness: Harness) -> None:
    sample = sample_model.find(harness)
    with failure_context(f"With {_THREADS} threads, each in a session of its own"):
        _race(harness, sample, [harness.session(sample.model) for _ in range(_THREADS)])


def bad_shapes(harness: Harness) -> None:
    net, x = ModelBuilder(), RandomArrays("bad shapes")
    operands = [net.input(name, np.float32, [f"{name}0", f"{name}1"]) for name in "ab"]
    session = harness.session(net.model([net("Add", *operands)], np.float32))
    try:
        (y,) = session.run(None, {"a": x(3, 500), "b": x(2, 7)})
    except OrtError:
        feed = {"a": x(3, 5), "b": x(3, 5)}
        with failure_context("After a run that was refused"):
            verify_runs(harness, session, [Run(feed, net.evaluate(feed))])
    else:
        raise Failure(f"Add of [3, 500] and [2, 7] must be an error, but gave {list(y.shape)}.")


def bad_indices(harness: Harness) -> None:
    """A device may have no way to report an index, but it must stay inside the tensor."""
    net, x = ModelBuilder(), RandomArrays("bad indices")
    gather = net("Gather", net.input("x", np.float32, [5, 3]), net.input("i", np.int64, [2]))
    session = harness.session(net.model([gather], np.float32))
    table = x(5, 3)
    for index in (5, -6, 1 << 40):
        feed = {"x": harness.place(table), "i": harness.place(np.array([0, index]))}
        with contextlib.suppress(OrtError):
            if not np.isin(harness.run_placed(session, feed)[0], [0, *table.flat]).all():
                raise Failure(f"Gather read outside its 5 rows, at index {index}.")
    good = {"x": table, "i": np.array([4, -5])}
    with failure_context("After indices that were out of range"):
        verify_runs(harness, session, [Run(good, net.evaluate(good))])


def _race(
    harness: Harness, sample: sample_model.SampleModel, sessions: list[InferenceSession]
) -> None:
    def work(number: int) -> None:
        runs = [
            sample.run(number * _ITERATIONS + iteration, 5 + iteration % 2)
            for iteration in range(_ITERATIONS)
        ]
        results = [sessions[number].run(None, run.feed) for run in runs]
        for result, run in zip(results, runs, strict=True):
            verify_outputs(harness, sessions[number], result, run)

    harness.cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)  # Otherwise a short run in Python is never interrupted.
    with ThreadPoolExecutor(len(sessions)) as pool:
        list(pool.map(work, range(len(sessions))))
