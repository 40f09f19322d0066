"""What commands say while they work, and when sizes that they made up do not suit a model."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cli import ortcore, refusal
from tests.support.models import model, node, save, tensor


def needing_six(folder, shape):
    nodes = [node("Reshape", ["x", "six"], ["y"])]
    proto = model(nodes, [tensor("x", shape)], [tensor("y")], six=np.array([6]))
    return save(proto, folder / "six.onnx")


@pytest.mark.parametrize("command", [["run"], ["bench"], ["diff"], ["explain", "--profile"]])
def test_a_failure_names_the_size_that_was_made_up(tmp_path, command):
    message = refusal(*command, needing_six(tmp_path, ["rows", "a + b"]), "--dim", "rows=2")
    assert "made up a + b = 1. For others, add --dim 'a + b'=SIZE." in message


def test_a_size_without_a_name_takes_a_shape(tmp_path):
    path = needing_six(tmp_path, [2, None])
    assert "'x' of shape [2, 1]. For others, add --shape x=2xSIZE." in refusal("run", path)
    assert ortcore("run", path, "--shape", "x=2x3").exit_code == 0


def test_the_flags_for_named_and_unnamed_sizes_do_not_contradict_each_other(tmp_path):
    path = needing_six(tmp_path, ["rows", None])
    assert "For others, add --shape x=SIZExSIZE." in refusal("run", path)
    assert "For others, add --shape x=2xSIZE." in refusal("run", path, "--dim", "rows=2")


def test_sizes_that_were_given_are_not_blamed(tmp_path):
    path = needing_six(tmp_path, ["n"])
    np.save(tmp_path / "x.npy", np.ones(5, np.float32))
    assert "made up" not in refusal("run", path, "--dim", "n=5")
    assert "made up" not in refusal("run", path, "-i", tmp_path / "x.npy")


def test_progress_goes_to_a_terminal_and_leaves_json_whole(tmp_path):
    command = [sys.executable, "-m", "ortcore", "bench", needing_six(tmp_path, [6]), "--json"]
    screen, stderr = pty.openpty()
    with subprocess.Popen(
        [*command, "--runs", "2"],
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "TERM": "xterm", "TTY_INTERACTIVE": "1"},
    ) as process:
        os.close(stderr)
        shown = b""
        with open(screen, "rb", 0) as file, contextlib.suppress(OSError):  # How a pty ends.
            while chunk := file.read(4096):
                shown += chunk
        assert json.load(process.stdout)["results"][0]["runs"] == 2
    assert b"cpu: loading six.onnx" in shown
    assert b"cpu: timing" in shown
    assert shown.endswith(b"\x1b[2K")  # The line is erased.


def test_no_progress_goes_to_a_pipe_even_with_colour_forced(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert ortcore("bench", needing_six(tmp_path, [6]), "--runs", "2").stderr == ""
