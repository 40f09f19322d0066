"""`ortcore explain`: how a model would run, and with `--profile` where its time goes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ortcore._tools.cli import timing
from ortcore._tools.cli.inputs import InputOption, RandomOption, SeedOption, gather_inputs
from ortcore._tools.cli.options import (
    JsonOption,
    ModelArgument,
    NoReferenceOption,
    ProvidersOption,
    ThreadsOption,
    default_manager,
    open_session,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, progress, say
from ortcore.errors import InvalidArgument

if TYPE_CHECKING:
    from ortcore import Explanation, InferenceSession
    from ortcore._execution.trace import Timing
    from ortcore._explanation.missing_kernels import MissingKernels

_PROFILE_SECONDS = 0.5
_MIN_PROFILED_RUNS, _MAX_PROFILED_RUNS = 3, 15


def explain(
    model: ModelArgument,
    providers: ProvidersOption = None,
    shapes: ShapeOption = None,
    dims: DimOption = None,
    no_reference: NoReferenceOption = False,
    complete: Annotated[
        bool, typer.Option("--all", help="List every node and weight, even of a large model.")
    ] = False,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with the steps drawn as a graph."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run the model, and show each step's time.")
    ] = False,
    files: InputOption = None,
    random: RandomOption = False,
    seed: SeedOption = 0,
    threads: ThreadsOption = 0,
) -> None:
    """Show who takes each node and why, the fused steps, weights, copies and missing kernels."""
    from ortcore._explanation.explanation import summary, tables
    from ortcore._explanation.missing_kernels import missing_kernel_table
    from ortcore._explanation.tables import NUMERIC, step_table, without_empty_columns
    from ortcore._tools.explain.page import as_html

    if (files or random) and not profile:
        raise InvalidArgument("Inputs are only used to run the model. Add --profile.")
    with plugins_to_stderr(), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) if profile else None
        session = open_session(model, providers, threads, no_reference, profile=folder)
        stack.enter_context(session)
        sizes = InputSizes(session._ortcore.signature, shapes, dims)
        conditions = ""
        if profile:
            feed = gather_inputs(session, files, sizes, random, seed).feed
            with sizes.blamed():
                runs = _profile(session, feed)
            conditions = f"Each time is the shortest of {runs} runs. {sizes.note()}".rstrip()
        known = {each.name: sizes.of(each.name) for each in session.get_inputs()} | sizes.shapes
        if profile:
            known |= {name: each.shape for name, each in feed.items() if hasattr(each, "shape")}
        with progress("Explaining"):
            explanation = session.explain(
                {name: shape for name, shape in known.items() if shape is not None}
            )
            missing = _missing_kernels(model, session, explanation)
    if html is not None:
        html.write_text(as_html(explanation, model.name, conditions), encoding="utf-8")
    if as_json:
        advice = [dataclasses.asdict(each) for each in missing]
        print_json({**dataclasses.asdict(explanation), "missing_kernels": advice})
    elif html is not None:
        say(f"{summary(explanation)} Wrote {html}.")
    else:
        for table in tables(explanation, complete=complete):
            print_table(table.title, table.headings, table.rows, NUMERIC)
        table = without_empty_columns(step_table(explanation.steps, complete))
        print_table(table.title, table.headings, table.rows, NUMERIC)
        if missing:
            table = without_empty_columns(missing_kernel_table(missing))
            print_table(table.title, table.headings, table.rows, NUMERIC | {"Partitions", "Copies"})
        say(summary(explanation))
        if None in known.values() and any(copy.nbytes is None for copy in explanation.copies):
            say("For the bytes of each copy, give the inputs' sizes with --shape or --dim.", "dim")
    if conditions and not as_json:
        say(conditions, "dim")


def _profile(session: InferenceSession, feed: Mapping[str, Any]) -> int:
    """Leave the session with each step's shortest time, and return the number of runs.

    On a busy machine, interruptions can hit one step in most runs, and so move its median.
    """
    run, trace = functools.partial(session.run, None, feed), session._ortcore.executor.trace
    assert trace is not None
    samples: dict[Hashable, list[Timing]] = {}
    with progress("The first runs", timed=True) as line:
        _, seconds = timing.time_runs(run, 2, 0)
        runs = min(max(int(_PROFILE_SECONDS / seconds), _MIN_PROFILED_RUNS), _MAX_PROFILED_RUNS)
        line.start("Profiling", runs)
        for done in range(runs):
            line.update(done)
            trace.timings.clear()
            run()
            for key, each in trace.timings.of.items():
                samples.setdefault(key, []).append(each)
    for key, found in samples.items():
        trace.timings.of[key] = min(found, key=lambda each: each.nanoseconds)
    return runs


def _missing_kernels(
    model: Path, session: InferenceSession, explanation: Explanation
) -> list[MissingKernels]:
    from ortcore._explanation.missing_kernels import missing_kernels
    from ortcore._loading import LoadOptions, load_model
    from ortcore._simplify import simplify

    if all(each.provider in (None, explanation.providers[0]) for each in explanation.partitions):
        return []
    # Planning reads small constants, and the session has closed the model's file.
    registry = default_manager()._registry
    rules = functools.partial(registry.session_type_rules, explanation.providers, ())
    with contextlib.closing(load_model(model, LoadOptions(type_rules=rules))) as loaded:
        return missing_kernels(simplify(loaded).graph, session._ortcore.executor.compiled.backends)
