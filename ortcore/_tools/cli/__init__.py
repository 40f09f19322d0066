"""The `ortcore` command. Each of its commands is one function in a file of its own.

Every command's file is imported at each start, so it leaves slow imports to its function.
"""

from __future__ import annotations

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ortcore import OrtError, __version__
from ortcore._tools.cli import bench, check, compile, demo, devices, diff, exec, explain, new, run
from ortcore._tools.cli.terminal import complain

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="ortcore")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ortcore {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, time and explain ONNX models on any installed provider."""


def _add(command: Callable[..., None], *examples: str, **parsing: Any) -> None:
    """Add a command whose errors and warnings are messages on stderr."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain("warning", message, "bold yellow")
            try:
                command(**arguments)
            except BrokenPipeError:
                raise  # typer ends quietly, as `| head` expects.
            except (OrtError, OSError, MemoryError) as error:
                complain("error", str(error) or type(error).__name__)
                for note in getattr(error, "__notes__", ()):
                    complain("note", note, "bold")
                raise typer.Exit(1) from None

    lines = "".join(f"\n  ortcore {command.__name__} {example}".rstrip() for example in examples)
    app.command(epilog=f"\b\nExamples:{lines}", context_settings=parsing)(guarded)


_add(demo.demo, "", "--provider simulated")
_add(devices.devices, "", "--json")
_add(run.run, "model.onnx -i pixels=cat.npy -o results", "model.onnx --dim batch=2 --json")
_add(
    explain.explain,
    "model.onnx -p simulated --dim batch=8",
    "model.onnx --profile --html plan.html",
)
_add(bench.bench, "model.onnx --dim batch=8 --threads 2", "model.onnx -p cpu -p onnxruntime")
_add(compile.compile, "model.onnx -p acme --dim batch=1", "model.onnx -p acme -o npu.onnx --embed")
_add(
    exec.exec,
    "embed.py --batch 32",
    "uvicorn app:app",
    "--no-reference -m pytest tests",
    **exec.PARSING,
)
_add(new.new, "acme", "acme --style native --dir my-provider")
_add(diff.diff, "model.onnx -p acme", "model.onnx -i inputs.npz --against onnxruntime")
_add(check.check, "simulated", "acme -k generated/Add", "acme -o device_id=1 --html report.html")
