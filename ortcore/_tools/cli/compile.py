"""`ortcore compile`: a model whose partitions are compiled ahead of time."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from ortcore import SessionOptions
from ortcore._api.session.building import build
from ortcore._api.session.recipe import Recipe
from ortcore._api.session.selection import read_providers
from ortcore._api.session.signature import Signature
from ortcore._reports.text import counted, format_bytes
from ortcore._tools.cli.options import (
    JsonOption,
    ModelArgument,
    ProvidersOption,
    ThreadsOption,
    default_manager,
    parse_provider,
)
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, progress, say
from ortcore_providers import TensorType
from ortcore_providers._for_core import Dimension


def compile(
    model: ModelArgument,
    providers: ProvidersOption = None,
    target: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL_ctx.onnx."),
    ] = None,
    shapes: ShapeOption = None,
    dims: DimOption = None,
    embed: Annotated[
        bool, typer.Option("--embed", help="Put the programs in the model, not in side files.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file.")] = False,
    threads: ThreadsOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Write a model that loads without compiling."""
    from ortcore._api.session.exporting import CompiledModelWriter, default_path

    def input_shapes(signature: Signature) -> dict[str, tuple[Dimension, ...]]:
        sizes = InputSizes(signature, shapes, dims)
        named = {
            name: tuple(sizes.dimensions.get(s, s) if isinstance(s, str) else s for s in each.shape)
            for name, each in signature.inputs.items()
            if sizes.dimensions and isinstance(each, TensorType) and each.shape
        }
        return {**named, **sizes.shapes}

    options, registry = SessionOptions(intra_op_num_threads=threads), default_manager()._registry
    writer = CompiledModelWriter(
        options,
        str(target or default_path(str(model), "give --output")),
        embed,
        replaces="anything" if force else "nothing",
        if_nothing_compiled="raise",
        shapes=input_shapes,
    )
    requests = read_providers([parse_provider(text) for text in providers or ()], None)
    with plugins_to_stderr(), progress(f"Compiling {model.name}"):
        recipe = Recipe.of(model, options, requests, False, registry)
        build(recipe, registry, export=writer).executor.close()

    files = {path: os.path.getsize(path) for path in reversed(writer.written)}
    programs, others = len(writer.programs), writer.other_nodes
    if as_json:
        listed = [{"path": path, "nbytes": nbytes} for path, nbytes in files.items()]
        print_json({"programs": programs, "other_nodes": others, "files": listed})
        return
    print_table("Written", ["File", "Size"], [[path, format_bytes(n)] for path, n in files.items()])
    say(f"{counted(programs, 'compiled program')}, and {counted(others, 'other node')}.")
