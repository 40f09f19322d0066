"""Runs a client's script on onnxruntime, and unmodified under `ortcore exec`, and times both.

A script lies in `scripts/`, knows nothing of ortcore, and ends by calling `report.report`.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cache import CACHE

SCRIPTS = Path(__file__).parent / "scripts"
LAUNCHERS = {"ortcore": ["-m", "ortcore", "exec", "--no-reference"], "onnxruntime": []}
ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1"}
PATIENCE_SECONDS = 600
TIMING_SECONDS = 2
ROUNDS = 2, 5  # The least and the most.


def _command(runtime, script, arguments):
    return [sys.executable, *LAUNCHERS[runtime], SCRIPTS / script, *map(str, arguments)]


def exported(name, script, *arguments):
    """Return a folder of the cache, which a script fills the first time, under `ortcore exec`."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            draft = Path(staging) / name
            draft.mkdir()
            command = _command("ortcore", script, [*arguments, draft])
            subprocess.check_call(command, cwd=staging, env=os.environ | ENVIRONMENT)
            draft.rename(folder)
    return folder


class Client(contextlib.ExitStack):
    """A script in a process of its own, which is stopped while idle so that no thread spins."""

    def __init__(self, runtime, script, *arguments):
        super().__init__()
        self._runtime, self._script = runtime, script
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory())) / "log"
        self._pipe, far_end = map(self.enter_context, multiprocessing.Pipe())
        with far_end, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                _command(runtime, script, arguments),
                cwd=self._log.parent,
                env={**os.environ, **ENVIRONMENT, "CLIENT_PIPE": str(far_end.fileno())},
                pass_fds=[far_end.fileno()],
                stdout=log,
                stderr=log,
            )
        self.callback(self._process.wait)
        self.callback(self._process.kill)

    def results(self):
        """Return what each piece of the script's work gave, by its name."""
        runtime, results = self._receive()
        assert runtime == self._runtime
        return results

    def time(self, work):
        """Return the seconds that a piece of work takes in the session's runs, and in all."""
        self._send(work)
        return self._receive()

    def finish(self):
        self._send(None)
        assert self._process.wait(PATIENCE_SECONDS) == 0, self._complaint("failed at exit")

    def _send(self, message):
        self._process.send_signal(signal.SIGCONT)
        self._pipe.send(message)

    def _receive(self):
        assert self._pipe.poll(PATIENCE_SECONDS), self._complaint("does not answer")
        try:
            message = self._pipe.recv()
        except EOFError:
            self._process.wait(PATIENCE_SECONDS)
            raise AssertionError(self._complaint("failed")) from None
        self._process.send_signal(signal.SIGSTOP)
        return message

    def _complaint(self, what):
        output = self._log.read_text(errors="replace")[-6000:]
        return f"{self._script} {what} on {self._runtime}:\n{output}"


def compare(script, *arguments):
    """Return a script's results on ortcore and on onnxruntime, and the best times of each piece.

    The two take turns, so that whatever else the machine is doing slows them alike.
    """
    with (
        Client("ortcore", script, *arguments) as ours,
        Client("onnxruntime", script, *arguments) as theirs,
    ):
        results = ours.results(), theirs.results()
        times = {work: _best_times(ours, theirs, work) for work in results[0]}
        ours.finish()
        theirs.finish()
    return *results, times


def _best_times(ours, theirs, work):
    turns = {ours: [], theirs: []}
    deadline = time.monotonic() + TIMING_SECONDS
    for number in range(ROUNDS[1]):
        if number >= ROUNDS[0] and time.monotonic() > deadline:
            break
        for client in (theirs, ours) if number % 2 else (ours, theirs):
            turns[client].append(client.time(work))
    return [tuple(map(min, zip(*each, strict=True))) for each in turns.values()]
