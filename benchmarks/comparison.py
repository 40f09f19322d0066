"""Times one way of running a model against another, in separate processes that take turns."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks.__main__ import processor
from benchmarks.runtimes import Load
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.worker import measure_alternately, quiet_rounds, start_worker
from benchmarks.workloads import Workload


class Comparison:
    """A command that prints a table. `package` is the one whose version it shows."""

    def __init__(self, description: str | None, package: str, subject: str) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--threads", type=int, default=2)
        parser.add_argument("--rounds", type=int, default=25)
        self._arguments = parser.parse_args()
        print(f"{processor()}; {self._arguments.threads} threads; {package} {version(package)}")
        columns = "Against", "Its time", subject, "Ratio", "Target", "Quiet rounds", "Error"
        print_header("Workload", *columns)

    def print_row(
        self,
        workload: Workload,
        against: str,
        baseline: Callable[[], Load],
        subject: Callable[[], Load],
        target: float,
        expected: Sequence[Any] | None = None,
    ) -> None:
        """`target` is the largest ratio of times that is allowed.

        The subject's first output must match `expected`, which is by default the baseline's.
        """
        job = workload.model(), workload.feeds(), self._arguments.threads
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(start_worker(loader, *job))
                for name, loader in {"baseline": baseline, "subject": subject}.items()
            }
            rounds = measure_alternately(workers, self._arguments.rounds)
        quiet = quiet_rounds(rounds)
        theirs, ours = ([r[name].seconds for r in quiet or rounds] for name in workers)
        want = (expected or workers["baseline"].warm_up.outputs[0])[0]
        got = workers["subject"].warm_up.outputs[0][0]
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        ratios = np.divide(ours, theirs).tolist()
        verdict = "met" if np.median(ratios) <= target else "missed"
        scale, unit = (1e3, "ms") if min(theirs) > 1e-3 else (1e6, "µs")
        print_row(
            workload.name,
            against,
            *(f"{with_spread([scale * t for t in times])} {unit}" for times in (theirs, ours)),
            with_spread(ratios),
            f"{target:.2f}, {verdict if quiet else 'not judged'}",
            f"{len(quiet)} of {len(rounds)}",
            f"{error:.0e}",
        )
        if not error <= workload.tolerance:
            raise SystemExit("The results differ.")
