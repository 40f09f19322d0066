"""`ortcore exec`: Python itself, with ortcore in onnxruntime's place."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from ortcore._api.environment import NO_REFERENCE_VARIABLE
from ortcore._compat.standing_in import FOLDER
from ortcore.errors import InvalidArgument

# Everything after the script or module is its own, and "-m" may be joined to a name with an "h".
PARSING = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}


def exec(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="SCRIPT or -m MODULE, and then its arguments."),
    ],
    no_reference: Annotated[
        bool,
        typer.Option(
            "--no-reference", help="Refuse a model that needs the slow reference provider."
        ),
    ] = False,
) -> None:
    """Run a Python program, in which `import onnxruntime` gives ortcore."""
    # Some of Python's own options, such as -I, would let the real package through unnoticed.
    if command[0].startswith("-") and command[0][:2] not in ("-", "-m", "-c"):
        raise InvalidArgument(
            f"{command[0]} is not an option of `ortcore exec`. Give SCRIPT, -m MODULE or -c CODE, "
            "and set Python's options through its environment variables."
        )
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.getenv("PYTHONPATH")]))
    if no_reference:
        environment[NO_REFERENCE_VARIABLE] = "1"
    os.execve(sys.executable, [sys.executable, *command], environment)
