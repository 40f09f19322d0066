"""`ortcore bench`: how fast a model runs, on one provider or on several side by side."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from ortcore import InferenceSession, SessionManager, count_transfers
from ortcore._reports.text import format_bytes, format_seconds, printable, short_name
from ortcore._tools.cli import memory, timing
from ortcore._tools.cli.inputs import InputOption, Inputs, RandomOption, SeedOption, gather_inputs
from ortcore._tools.cli.options import (
    PROVIDER_SYNTAX,
    JsonOption,
    ModelArgument,
    NoReferenceOption,
    ThreadsOption,
    open_in_other_runtime,
    open_session,
    parse_provider,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import (
    plugins_to_stderr,
    print_json,
    print_table,
    progress,
    say,
)
from ortcore.errors import InvalidArgument

_MAX_PROFILED_RUNS = 20
_SLOWEST_SHOWN = 8

Result = dict[str, Any]


def bench(
    model: ModelArgument,
    providers: Annotated[
        list[str] | None,
        typer.Option(
            "--provider",
            "-p",
            metavar=PROVIDER_SYNTAX,
            help="A provider to time, such as cpu. Repeat it to compare several.",
        ),
    ] = None,
    files: InputOption = None,
    shapes: ShapeOption = None,
    dims: DimOption = None,
    random: RandomOption = False,
    seed: SeedOption = 0,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each.")] = 2.0,
    runs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Time this many runs instead.")
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Runs before timing.")] = 3,
    threads: ThreadsOption = 0,
    no_reference: NoReferenceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure latency, throughput, memory and the slowest operators."""
    if not 0 <= seconds < math.inf:
        raise InvalidArgument(f"--seconds is {seconds}, but must be finite and not negative.")
    providers = providers or ["cpu"]
    for provider in providers:
        parse_provider(provider)  # Report a mistake in any of them before timing starts.
    importlib.import_module("ortcore._loading.load")  # Keep it out of the first load's time.

    def make_inputs(session: InferenceSession) -> tuple[Inputs, InputSizes]:
        sizes = InputSizes(session._ortcore.signature, shapes, dims)
        return gather_inputs(session, files, sizes, random, seed), sizes

    made: tuple[Inputs, InputSizes] | None = None
    baseline: list[Any] | None = None
    results = []
    for provider in providers:
        with plugins_to_stderr(), contextlib.ExitStack() as stack:
            line = stack.enter_context(progress(f"{provider}: loading {model.name}", timed=True))
            manager = SessionManager()  # A new one, so that no other provider adds to its peaks.
            start, session = time.perf_counter(), None
            # Another runtime gets the file itself, so that it applies all its own optimisations.
            if (runner := open_in_other_runtime(model, provider, threads)) is None:
                session = open_session(model, [provider], threads, no_reference, manager)
                runner = functools.partial(stack.enter_context(session).run, None)
            result: Result = {"provider": provider, "load_seconds": time.perf_counter() - start}
            if made is None and session is None:
                with open_session(model, [provider], threads) as for_signature:
                    made = make_inputs(for_signature)
            elif session is not None:
                made = made or make_inputs(session)
            assert made is not None
            inputs, sizes = made
            stack.enter_context(sizes.blamed())
            line.start(f"{provider}: the first run")
            run = functools.partial(runner, inputs.feed)
            start = time.perf_counter()
            outputs = run()
            result["first_run_seconds"] = time.perf_counter() - start
            result["relative_error"] = None if baseline is None else _error(outputs, baseline)
            baseline = baseline or [_detached(each) for each in outputs]
            del outputs
            line.start(f"{provider}: warming up", 1)
            timing.time_runs(run, warmup, 0, line.update)
            line.start(f"{provider}: timing", 1)
            times = timing.time_runs(run, runs, seconds, line.update)
            line.start(f"{provider}: profiling")
            results.append(result | _timed(times) | _observed(session, inputs.feed, len(times)))
            del run, runner  # Another runtime's threads must not compete with the next provider's.

    described = made[0].described if made else []
    if as_json:
        print_json({"inputs": described, "threads": threads, "results": results})
    else:
        feeds = ", ".join(f"{each['name']} {each['type']}" for each in described)
        say(printable(f"{model.name}: {feeds or 'no inputs'}") + "\n")
        _print_results(results)


def _timed(times: Sequence[float]) -> Result:
    return {
        "runs": len(times),
        "latency_seconds": timing.latency(times),
        "runs_per_second": len(times) / sum(times),
    }


def _observed(session: InferenceSession | None, feed: dict[str, Any], runs: int) -> Result:
    """Return what ortcore sees inside a run, which is nothing if another runtime has the model."""
    if session is None:
        return {"nodes": {}, "copies": None, "copied_bytes": None, "memory": [], "operators": []}
    with count_transfers() as transfers:
        session.run(None, feed)
    profiled = min(_MAX_PROFILED_RUNS, math.ceil(runs / 5))
    return {
        "nodes": Counter(node.provider or "core" for node in session.explain().nodes),
        "copies": transfers.copies,
        "copied_bytes": transfers.bytes,
        "memory": memory.allocator_use(session),
        "operators": timing.time_operators(session, feed, profiled),
    }


def _detached(output: Any) -> Any:
    """A copy that holds none of the provider's memory, or None if it will not be compared."""
    is_numeric = isinstance(output, np.ndarray) and output.dtype != object
    return output.copy() if is_numeric else None


def _error(outputs: Sequence[Any], baseline: Sequence[Any]) -> float | str | None:
    """The largest relative error of any numeric output; text if it is not finite."""
    errors = []
    for got, want in zip(outputs, baseline, strict=True):
        if want is None:
            continue
        if got.shape != want.shape:
            return "Infinity"
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        got, want = got.astype(wide), want.astype(wide)
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        with np.errstate(all="ignore"):
            distance = np.linalg.norm(got[differs] - want[differs])
            errors.append(distance and distance / np.linalg.norm(want[np.isfinite(want)]))
    if not errors:
        return None
    return float(max(errors)) if np.isfinite(errors).all() else "Infinity"


def _print_results(results: Sequence[Result]) -> None:
    def row(title: str, show: Callable[[Result], object]) -> list[object]:
        return [title, *map(show, results)]

    def error(result: Result) -> str:
        found = result["relative_error"]
        return f"{found:.1e}" if isinstance(found, float) else found or "-"

    def nodes(result: Result) -> str:
        counts = [f"{count} {short_name(name)}" for name, count in result["nodes"].items()]
        return "the original model" if result["copies"] is None else ", ".join(counts)

    def copies(result: Result) -> str:
        count = result["copies"]
        return "-" if count is None else f"{count} ({format_bytes(result['copied_bytes'])})"

    rows: list[Sequence[object]] = [
        row("Nodes", nodes),
        row("Load", lambda r: format_seconds(r["load_seconds"])),
        row("First run", lambda r: format_seconds(r["first_run_seconds"])),
        *(
            [f"Latency, {key}", *(format_seconds(r["latency_seconds"][key]) for r in results)]
            for key in results[0]["latency_seconds"]
        ),
        row("Runs timed", lambda r: f"{r['runs']:,}"),
        row("Runs per second", lambda r: f"{r['runs_per_second']:,.1f}"),
        row("Copies per run", copies),
    ]
    if len(results) > 1:
        first = results[0]["latency_seconds"]["p50"]
        rows.append(row("Speed (p50)", lambda r: f"{first / r['latency_seconds']['p50']:.2f}x"))
        rows.append(row("Relative error", error))
    names = [result["provider"] for result in results]
    print_table("Time", ["", *names], rows, names)
    for name, result in zip(names, results, strict=True):
        uses = memory.rows(result["memory"])
        print_table(f"Memory: {name}", memory.HEADINGS, uses, memory.NUMERIC)
        headings = ["Operator", "Calls", "Per run", "Share"]
        slowest = [
            [op["name"], f"{op['calls']:g}", format_seconds(op["seconds"]), f"{op['share']:.1%}"]
            for op in result["operators"][:_SLOWEST_SHOWN]
        ]
        print_table(f"Slowest operators: {name}", headings, slowest, headings[1:])
