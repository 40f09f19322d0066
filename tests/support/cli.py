"""Running the `ortcore` command."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from ortcore._tools.cli import app


def ortcore(*arguments):
    """Run it in this process. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def ortcore_json(*arguments):
    result = ortcore(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    document = json.loads(result.stdout)
    assert document["version"] == 1
    return document


def refusal(*arguments):
    """The message of a command that must fail."""
    result = ortcore(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ")
    return result.stderr


def ortcore_process(*arguments, cwd=None, **environment):
    """Run it in a process of its own, which discovers plugins afresh."""
    return subprocess.run(
        [sys.executable, "-m", "ortcore", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
