"""`ortcore new`: writes the project of a new provider."""

from __future__ import annotations

import enum
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ortcore._tools.cli.terminal import say


class Style(enum.StrEnum):
    KERNELS = "kernels"
    ARRAY = "array"
    COMPILER = "compiler"
    NATIVE = "native"


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="acme gives AcmeExecutionProvider.")],
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where to write it; by default ./ortcore-NAME."),
    ] = None,
    style: Annotated[
        Style,
        typer.Option(
            help="A Python function for each operator, an array library, a whole-graph compiler, "
            "or C++."
        ),
    ] = Style.KERNELS,
) -> None:
    """Write a new provider, ready to install and check."""
    from ortcore._tools.scaffold import create

    project = create(name, folder, style)
    say(f"Wrote {project.provider} to {project.folder}:", "bold")
    say("".join(f"  {path}\n" for path in project.files))
    say("Next:", "bold")
    commands = [f"cd {shlex.quote(str(project.folder))}", *project.install]
    say("\n".join(f"  {each}" for each in [*commands, f"ortcore check {project.provider}"]))
