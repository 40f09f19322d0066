"""`ortcore exec`: a script or any command, with ortcore in onnxruntime's place."""

from __future__ import annotations

from typing import Annotated

import typer

from ortcore._tools.cli.terminal import complain
from ortcore_launcher import LaunchError, launch

# Everything after the script or module is its own, and "-m" may be joined to a name with an "h".
PARSING = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}


def exec(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND", help="PROGRAM, SCRIPT, -m MODULE or -c CODE, and its arguments."
        ),
    ],
    no_reference: Annotated[
        bool,
        typer.Option(
            "--no-reference", help="Refuse a model that needs the slow reference provider."
        ),
    ] = False,
) -> None:
    """Run a script or a command, in which `import onnxruntime` gives ortcore."""
    try:
        launch(command, no_reference=no_reference)
    except LaunchError as error:
        complain("error", error)
        raise typer.Exit(error.exit_status) from None
