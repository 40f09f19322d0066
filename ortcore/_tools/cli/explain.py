"""`ortcore explain`: how a model would run, without running it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ortcore._tools.cli.options import (
    JsonOption,
    ModelArgument,
    NoReferenceOption,
    ProvidersOption,
    default_manager,
    open_session,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, say

if TYPE_CHECKING:
    from ortcore import Explanation, InferenceSession
    from ortcore._explanation.missing_kernels import MissingKernels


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
        typer.Option(metavar="FILE", help="Write a page with the partitions drawn."),
    ] = None,
) -> None:
    """Show who takes each node and why, where weights are, every copy, and missing kernels."""
    from ortcore._explanation.explanation import summary, tables
    from ortcore._explanation.missing_kernels import missing_kernel_table
    from ortcore._explanation.tables import NUMERIC, without_empty_columns
    from ortcore._tools.explain.page import as_html

    with plugins_to_stderr(), open_session(model, providers, no_reference=no_reference) as session:
        sizes = InputSizes(session._ortcore.signature, shapes, dims)
        known = {each.name: sizes.of(each.name) for each in session.get_inputs()} | sizes.shapes
        explanation = session.explain(
            {name: shape for name, shape in known.items() if shape is not None}
        )
        missing = _missing_kernels(model, session, explanation)
    if html is not None:
        html.write_text(as_html(explanation, model.name), encoding="utf-8")
    if as_json:
        advice = [dataclasses.asdict(each) for each in missing]
        print_json({**dataclasses.asdict(explanation), "missing_kernels": advice})
    elif html is not None:
        say(f"{summary(explanation)} Wrote {html}.")
    else:
        for table in tables(explanation, complete=complete):
            print_table(table.title, table.headings, table.rows, NUMERIC)
        if missing:
            table = without_empty_columns(missing_kernel_table(missing))
            print_table(table.title, table.headings, table.rows, NUMERIC | {"Partitions", "Copies"})
        say(summary(explanation))
        if None in known.values() and any(copy.nbytes is None for copy in explanation.copies):
            say("For the bytes of each copy, give the inputs' sizes with --shape or --dim.", "dim")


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
