"""Run each workload on ortcore and onnxruntime by turns, and print Markdown tables."""

import argparse
import contextlib
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.contender import Turn, WarmUp, contender
from benchmarks.runtimes import RUNTIMES
from benchmarks.workloads import WORKLOADS, Workload

OURS, PEER = "ortcore", "onnxruntime"
TURN_SECONDS = 0.2
MAX_WAITING = 0.1  # A round in which more threads than this waited for a processor is disturbed.


@dataclass(frozen=True)
class Result:
    workload: Workload
    warm_ups: dict[str, WarmUp]
    rounds: list[dict[str, Turn]]

    @property
    def error(self) -> float:
        """The largest relative error of any of our outputs; NaN if any is."""
        errors = []
        warm_ups = self.warm_ups
        for ours, theirs in zip(warm_ups[OURS].outputs, warm_ups[PEER].outputs, strict=True):
            for got, want in zip(ours, theirs, strict=True):
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    return float("inf")
                exact = want.astype(np.float64)
                errors.append(np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1))
        return float(np.max(errors))


def measure(workload: Workload, threads: int, rounds: int) -> Result:
    model, feeds = workload.model(), workload.feeds()
    with contextlib.ExitStack() as stack:
        rivals = {
            name: stack.enter_context(contender(name, model, feeds, threads)) for name in RUNTIMES
        }
        turns = []
        for number in range(rounds):
            order = sorted(rivals, reverse=number % 2 == 1)
            turns.append({name: rivals[name].take_turn(TURN_SECONDS) for name in order})
    return Result(workload, {name: rival.warm_up for name, rival in rivals.items()}, turns)


def processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    flags = facts.get("flags", facts.get("Features", "")).split()
    return ", ".join([name, *(flag for flag in ("avx2", "avx512f", "asimd") if flag in flags)])


def with_spread(samples: Sequence[float]) -> str:
    low, median, high = np.percentile(samples, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_speed(result: Result) -> None:
    quiet = [r for r in result.rounds if max(turn.waiting for turn in r.values()) <= MAX_WAITING]
    seconds = {name: [r[name].seconds for r in quiet or result.rounds] for name in RUNTIMES}
    ratios, target = np.divide(seconds[PEER], seconds[OURS]).tolist(), result.workload.target
    verdict = "met" if np.median(ratios) >= target else "missed"
    print_row(
        result.workload.name,
        *(with_spread([1e3 * time for time in seconds[name]]) for name in RUNTIMES),
        with_spread(ratios),
        f"{target}, {verdict if quiet else 'not judged'}",
        f"{len(quiet)} of {len(result.rounds)}",
        f"{result.error:.0e}",
    )


def print_footprint(result: Result) -> None:
    warm_ups = [result.warm_ups[name] for name in RUNTIMES]
    print_row(
        result.workload.name,
        *(f"{1e3 * each.load_seconds:.0f}" for each in warm_ups),
        *(f"{each.memory_bytes / 2**20:.1f}" for each in warm_ups),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the workloads' names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if arguments.only in workload.name]
    if not workloads:
        parser.error(f"no workload has {arguments.only!r} in its name")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    print(f"{processor()}; {arguments.threads} threads;", end=" ")
    print(", ".join(f"{name} {version(name)}" for name in RUNTIMES))
    if forced := os.environ.get("ORTCORE_CPU_ISA"):
        print(f"ortcore alone is held to {forced}.")
    times = [f"{name}, ms" for name in RUNTIMES]
    print_header("Workload", *times, "Speed-up", "Target", "Quiet rounds", "Error")
    results = []
    for workload in workloads:
        results.append(measure(workload, arguments.threads, arguments.rounds))
        print_speed(results[-1])
    loads = [f"{name} load, ms" for name in RUNTIMES]
    print_header("Workload", *loads, *(f"{name} run, MiB" for name in RUNTIMES))
    for result in results:
        print_footprint(result)
    if wrong := [r.workload.name for r in results if not r.error <= r.workload.tolerance]:
        sys.exit(f"The results differ from {PEER}'s on: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
