"""Measuring a session: its latency, and the time in each operator."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore import InferenceSession
from ortcore._api.session.feeds import read_feed
from ortcore._execution.context import RunSettings
from ortcore_providers import Node, StepDescription

PERCENTILES = (50, 90, 99)

_MIN_RUNS = 5


def time_runs(
    run: Callable[[], object],
    runs: int | None,
    seconds: float,
    report: Callable[[float], None] = lambda done: None,
) -> list[float]:
    """Return the seconds of each of `runs` runs, or else of as many as fit in `seconds`.

    Between runs, `report` is given the fraction of the work that is done.
    """
    times: list[float] = []
    deadline = time.perf_counter() + (0 if runs is not None else seconds)
    least = _MIN_RUNS if runs is None else runs
    while len(times) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        times.append(end - start)
        left = (deadline - end) / seconds if seconds else 0
        report(min(len(times) / least, 1 - left, 1))
    return times


def latency(times: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{each}": float(np.percentile(times, each)) for each in PERCENTILES}
    return {"min": min(times), **percentiles, "max": max(times), "mean": sum(times) / len(times)}


class _Totals:
    """A `Profiler` that adds up each kind of kernel."""

    def __init__(self) -> None:
        self.nanoseconds: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()

    def record(self, name: str, nodes: Sequence[Node], start_ns: int, end_ns: int) -> None:
        self.nanoseconds[name] += end_ns - start_ns
        self.calls[name] += 1

    def record_step(
        self,
        step: StepDescription,
        start_ns: int,
        end_ns: int,
        input_shapes: object,
        output_shapes: object,
    ) -> None:
        if not step.bodies:  # Their steps are counted.
            self.record(step.name, step.nodes, start_ns, end_ns)


def time_operators(
    session: InferenceSession, feed: Mapping[str, Any], runs: int
) -> list[dict[str, Any]]:
    """Return what each operator takes in one run, slowest first, as far as providers report it."""
    totals = _Totals()
    inputs = read_feed(feed, session._ortcore.signature, session._ortcore.registry)
    outputs = dict.fromkeys(session._ortcore.signature.output_names)
    for _ in range(runs):
        session._ortcore.executor_for(inputs).run(inputs, outputs, RunSettings(profiler=totals))
    whole = totals.nanoseconds.total() or 1
    return [
        {
            "name": name,
            "calls": totals.calls[name] / runs,
            "seconds": nanoseconds / runs / 1e9,
            "share": nanoseconds / whole,
        }
        for name, nanoseconds in totals.nanoseconds.most_common()
    ]
