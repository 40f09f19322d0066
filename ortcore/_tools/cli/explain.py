"""`ortcore explain`: how a model would run, without running it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ortcore._tools.cli.options import (
    JsonOption,
    ModelArgument,
    NoReferenceOption,
    ProvidersOption,
    open_session,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, say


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
    """Show who takes each node and why, where weights are, and every copy."""
    from ortcore._explanation.explanation import summary, tables
    from ortcore._explanation.tables import NUMERIC
    from ortcore._tools.explain.page import as_html

    with plugins_to_stderr(), open_session(model, providers, no_reference=no_reference) as session:
        sizes = InputSizes(session._ortcore.signature, shapes, dims)
        known = {each.name: sizes.of(each.name) for each in session.get_inputs()} | sizes.shapes
        explanation = session.explain(
            {name: shape for name, shape in known.items() if shape is not None}
        )
    if html is not None:
        html.write_text(as_html(explanation, model.name), encoding="utf-8")
    if as_json:
        print_json(dataclasses.asdict(explanation))
    elif html is not None:
        say(f"{summary(explanation)} Wrote {html}.")
    else:
        for table in tables(explanation, complete=complete):
            print_table(table.title, table.headings, table.rows, NUMERIC)
        say(summary(explanation))
        if None in known.values() and any(copy.nbytes is None for copy in explanation.copies):
            say("For the bytes of each copy, give the inputs' sizes with --shape or --dim.", "dim")
