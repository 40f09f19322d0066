"""Run each workload on ortcore and its peers alternately, and print Markdown tables."""

import argparse
import contextlib
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import chart
from benchmarks.arithmetic import flops, peak_flops
from benchmarks.classical import CLASSICAL_WORKLOADS
from benchmarks.footprint import print_footprint
from benchmarks.runtimes import RUNTIMES
from benchmarks.sharing import print_sharing
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.worker import MAX_WAITING, Sample, WarmUp, measure_alternately, start_worker
from benchmarks.workloads import QUANTIZED_WORKLOADS, WORKLOADS, Workload

OURS, PEER = "ortcore", "onnxruntime"
ISA = "ORTCORE_CPU_ISA"
PARTS = (
    "speed",
    "quantized",
    "classical",
    "language",
    "startup",
    "footprint",
    "scaling",
    "sharing",
    "one-thread",
    "avx2",
)


@dataclass(frozen=True)
class Result:
    workload: Workload
    warm_ups: dict[str, WarmUp]
    rounds: list[dict[str, Sample]]
    unquantized: WarmUp | None = None

    @property
    def error(self) -> float:
        """The largest relative error of any of our outputs; NaN if any is."""
        errors = []
        warm_ups = self.warm_ups
        if self.unquantized:
            floats = _joined(self.unquantized)
            far, usual = (np.linalg.norm(_joined(warm_ups[n]) - floats) for n in (OURS, PEER))
            return float(np.maximum(far / usual - 1, 0))
        for ours, theirs in zip(warm_ups[OURS].outputs, warm_ups[PEER].outputs, strict=True):
            pairs = list(zip(map(_as_array, ours), map(_as_array, theirs), strict=True))
            for got, want in pairs[self.workload.unchecked_outputs :]:
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    return float("inf")
                if want.dtype.kind == "O":
                    errors.append(np.mean(got != want))
                    continue
                exact = want.astype(np.float64)
                errors.append(np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1))
        return float(np.max(errors))

    @property
    def quiet(self) -> list[dict[str, Sample]]:
        return [
            each
            for each in self.rounds
            if max(each[OURS].waiting, each[PEER].waiting) <= MAX_WAITING
        ]

    def seconds(self, runtime: str) -> list[float]:
        return [each[runtime].seconds for each in self.quiet or self.rounds]

    def speed_ups(self, runtime: str) -> list[float]:
        return np.divide(self.seconds(PEER), self.seconds(runtime)).tolist()


def _as_array(output: Any) -> NDArray[Any]:
    """A list of dicts, as ZipMap gives, becomes a matrix with its columns in the keys' order."""
    if isinstance(output, list):
        return np.array([[row[key] for key in sorted(row)] for row in output])
    return np.asarray(output)


def _joined(warm_up: WarmUp) -> NDArray[np.float64]:
    return np.concatenate([np.ravel(y) for run in warm_up.outputs for y in run], dtype=np.float64)


def measure(workload: Workload, runtimes: Sequence[str], threads: int, rounds: int) -> Result:
    model, feeds = workload.model(), workload.feeds()
    unquantized = None
    if workload.float_model:
        with start_worker(PEER, workload.float_model(), feeds, threads) as original:
            unquantized = original.warm_up
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in runtimes:
            try:
                workers[name] = stack.enter_context(start_worker(name, model, feeds, threads))
            except EOFError:  # The worker printed the error. Only the extra runtimes may fail.
                if name in (OURS, PEER):
                    raise
        samples = measure_alternately(workers, rounds)
    return Result(
        workload, {name: worker.warm_up for name, worker in workers.items()}, samples, unquantized
    )


def processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    flags = facts.get("flags", facts.get("Features", "")).split()
    return ", ".join([name, *(flag for flag in ("avx2", "avx512f", "asimd") if flag in flags)])


def print_speed(result: Result, others: Sequence[str], peak: float) -> None:
    workload, ratios = result.workload, result.speed_ups(OURS)
    target, is_met = str(workload.target), np.median(ratios) >= workload.target
    if workload.beats_openvino and "openvino" in result.warm_ups:
        target += " and ahead of openvino"
        is_met &= np.median(ratios) > np.median(result.speed_ups("openvino"))
    verdict = "met" if is_met else "missed"
    if not result.error <= workload.tolerance:
        verdict = "wrong result"
    needed = flops(workload.model(), workload.feeds())
    print_row(
        workload.name,
        *(f"{1e3 * np.median(result.seconds(name)):.3g}" for name in (OURS, PEER)),
        with_spread(ratios),
        f"{target}, {verdict if result.quiet else 'not judged'}",
        *(with_spread(result.speed_ups(n)) if n in result.warm_ups else "fails" for n in others),
        f"{needed / np.median(result.seconds(OURS)) / peak:.0%}" if needed else "",
        f"{len(result.quiet)} of {len(result.rounds)}",
        f"{result.error:.0e}",
    )


def speed_table(
    workloads: Sequence[Workload], others: Sequence[str], threads: int, rounds: int
) -> list[Result]:
    forced = os.environ.get(ISA)
    peak = peak_flops(threads, forced)
    held = f", with ortcore alone held to {forced}" if forced else ""
    print(f"\nThreads: {threads}{held}. The FMA peak is {peak / 1e9:.0f} GFLOP/s.")
    print_header(
        "Workload",
        *(f"{name}, ms" for name in (OURS, PEER)),
        "Speed-up",
        "Target",
        *(f"{name}'s speed-up" for name in others),
        "Share of peak",
        "Quiet rounds",
        "Error",
    )
    results = []
    for workload in workloads:
        results.append(measure(workload, [OURS, PEER, *others], threads, rounds))
        print_speed(results[-1], others, peak)
    return results


def draw_chart(results: Sequence[Result], others: Sequence[str], title: str, path: Path) -> None:
    speed_ups = {
        name: {r.workload.name: np.median(r.speed_ups(name)) for r in results if name in r.warm_ups}
        for name in (OURS, *others)
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.draw(speed_ups, title, path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", help="a part of the workloads' names: times those alone")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, all")
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    arguments = parser.parse_args()
    workloads = [each for each in WORKLOADS if (arguments.only or "") in each.name]
    quantized = [each for each in QUANTIZED_WORKLOADS if (arguments.only or "") in each.name]
    classical = [each for each in CLASSICAL_WORKLOADS if (arguments.only or "") in each.name]
    has_own_rows = arguments.parts in (["language"], ["startup"])
    if not workloads + quantized + classical and not has_own_rows:
        parser.error(f"no workload has {arguments.only!r} in its name")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    parts = arguments.parts or (["speed", "quantized", "classical"] if arguments.only else PARTS)
    others = [] if arguments.only else [name for name in RUNTIMES if name not in (OURS, PEER)]
    fewer_rounds = -(-arguments.rounds // 3)

    print(f"{processor()};", ", ".join(f"{n} {version(n)}" for n in (OURS, PEER, *others)))
    results, wrong = [], []
    if "speed" in parts and workloads:
        results += speed_table(workloads, others, arguments.threads, arguments.rounds)
        if not arguments.only:
            draw_chart(
                results, others, f"{processor()}; {arguments.threads} threads", arguments.chart
            )
    if "language" in parts:
        from benchmarks.language import print_language  # Imports onnx, which workers must not.

        wrong += print_language(arguments.only or "", arguments.threads, fewer_rounds)
    if "quantized" in parts and quantized:
        results += speed_table(quantized, others, arguments.threads, arguments.rounds)
    if "classical" in parts and classical:
        results += speed_table(classical, [], arguments.threads, arguments.rounds)
    if "startup" in parts:
        from benchmarks.startup import print_startup

        print_startup(arguments.only or "", arguments.rounds)
    if "footprint" in parts:
        print_footprint([OURS, PEER, *others], fewer_rounds)
    if "scaling" in parts:
        from benchmarks.scaling import print_scaling  # Imports ortcore, which workers must not.

        print_scaling()
    if "sharing" in parts:
        print_sharing([OURS, PEER], arguments.threads, fewer_rounds)
    if "one-thread" in parts:
        results += speed_table(workloads + quantized, [], 1, fewer_rounds)
    if "avx2" in parts and "avx512f" in processor():
        os.environ[ISA] = "avx2"
        results += speed_table(workloads + quantized, [], arguments.threads, fewer_rounds)
    elif "avx2" in parts:
        print("\nThis processor has no AVX-512, so there is no table with AVX2 forced.")
    wrong += [r.workload.name for r in results if not r.error <= r.workload.tolerance]
    if wrong:
        sys.exit(f"The results differ from {PEER}'s on: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
