"""Runs a client's script on onnxruntime, and then unmodified under `ortcore exec`.

A script lies in `scripts/`, knows nothing of ortcore, and ends by calling `report.report`.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
LAUNCHERS = {"onnxruntime": [], "ortcore": ["-m", "ortcore", "exec", "--no-reference"]}


def run_script(runtime, script, *arguments):
    """Return the results that a script reports, and the seconds that its work took."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.pickle"
        done = subprocess.run(
            [sys.executable, *LAUNCHERS[runtime], SCRIPTS / script, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "CLIENT_REPORT": str(report)},
            capture_output=True,
            encoding="utf-8",
            timeout=1200,
        )
        assert done.returncode == 0, f"{script} failed on {runtime}:\n{done.stderr[-6000:]}"
        used, results, seconds = pickle.loads(report.read_bytes())
    assert used == runtime
    return results, seconds


def run_on_both(script, *arguments):
    """Return a script's results on ortcore and on onnxruntime, and print how long each took."""
    theirs, their_seconds = run_script("onnxruntime", script, *arguments)
    ours, our_seconds = run_script("ortcore", script, *arguments)
    print(
        f"{' '.join([script, *map(str, arguments)])}: {our_seconds:.3f} s, "
        f"{our_seconds / their_seconds:.2f} of onnxruntime's {their_seconds:.3f} s"
    )
    return ours, theirs
