"""`ortcore run`: one run, on files or on random inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ortcore._tools.cli import outputs
from ortcore._tools.cli.inputs import InputOption, RandomOption, SeedOption, gather_inputs
from ortcore._tools.cli.options import (
    JsonOption,
    ModelArgument,
    NoReferenceOption,
    ProvidersOption,
    ThreadsOption,
    open_session,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, progress
from ortcore_providers import ElementType

_SHOWN_ELEMENTS = 6
_SHOWN_CHARACTERS = 80


def run(
    model: ModelArgument,
    files: InputOption = None,
    target: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="Write the outputs to a .npz, .json, .npy or .pb file, or into a folder.",
        ),
    ] = None,
    providers: ProvidersOption = None,
    shapes: ShapeOption = None,
    dims: DimOption = None,
    random: RandomOption = False,
    seed: SeedOption = 0,
    threads: ThreadsOption = 0,
    no_reference: NoReferenceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a model once, and show or write its outputs."""
    with plugins_to_stderr(), open_session(model, providers, threads, no_reference) as session:
        sizes = InputSizes(session._ortcore.signature, shapes, dims)
        inputs = gather_inputs(session, files, sizes, random, seed)
        declared = {each.name: each.type for each in session.get_outputs()}
        with sizes.blamed(), progress("Running"):
            results = dict(zip(declared, session.run(list(declared), inputs.feed), strict=True))
    written = {} if target is None else outputs.write_outputs(results, target)

    if as_json:
        entries = [
            {"name": name, **_type_of(value, declared[name])}
            | ({"file": str(written[name])} if written else {"value": outputs.as_json(value)})
            for name, value in results.items()
        ]
        print_json({"inputs": inputs.described, "outputs": entries})
        return
    print_table(
        "Inputs",
        ["Name", "Type", "From"],
        [
            [each["name"], each["type"], "random" if each["random"] else "a file"]
            for each in inputs.described
        ],
    )
    rows = []
    for name, value in results.items():
        kind = _type_of(value, declared[name])
        described = kind["type"] + ("" if kind["shape"] is None else str(kind["shape"]))
        rows.append([name, described, written.get(name) or _preview(value)])
    print_table("Outputs", ["Name", "Type", "Written to" if written else "Values"], rows)


def _type_of(value: Any, declared: str) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"type": str(ElementType.of(value.dtype)), "shape": list(value.shape)}
    return {"type": declared, "shape": None}


def _preview(value: Any) -> str:
    if isinstance(value, np.ndarray):
        first = value.reshape(-1)[:_SHOWN_ELEMENTS].tolist()
        text = ", ".join(f"{each:.6g}" if isinstance(each, float) else repr(each) for each in first)
        text += ", ..." if value.size > _SHOWN_ELEMENTS else ""
    else:
        text = str(outputs.as_json(value))
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
