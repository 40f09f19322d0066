"""Import, load and one run, in a new process that has imported NumPy."""

import compileall
import importlib.util
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import numpy as np

from benchmarks import classical, public_models
from benchmarks.public_models import Feed
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.workloads import minilm, minilm_int8, one_node, speech_steps, tokens

WARM_TARGET = 1.25
PACKAGES = ("ortcore", "ortcore_cpu", "ortcore_providers")

_PROBE = """
import pickle, sys, time
import numpy

runtime, model, feed = sys.argv[1], sys.argv[2], pickle.load(sys.stdin.buffer)
start = time.perf_counter()
session = __import__(runtime).InferenceSession(model, providers=["CPUExecutionProvider"])
session.run(None, feed)
print(1e3 * (time.perf_counter() - start))
"""


class Row(NamedTuple):
    name: str
    model: Callable[[], str]
    feed: Callable[[], Feed]
    target: float  # Our time with no cache, over onnxruntime's.


def magika() -> str:
    return str(distribution("magika").locate_file("magika/models/standard_v3_3/model.onnx"))


def forest() -> str:
    return classical.saved(classical.random_forest, True)


ROWS = [
    Row("One node", one_node, lambda: {"x": public_models.noise(8)}, 3),
    Row("silero-vad", public_models.silero_vad, lambda: speech_steps()[0], 2),
    Row("magika", magika, lambda: {"bytes": np.arange(2048, dtype=np.int32)[None] % 256}, 2),
    Row("A forest of 100 trees", forest, lambda: {"X": classical.features(1, seed=0)}, 2),
    Row("MiniLM, int8", minilm_int8, lambda: tokens(1, [16])[0], 2),
    Row("MiniLM", minilm, lambda: tokens(1, [16])[0], 1),
]


def _install(folder: Path) -> str:
    """Lay ortcore out as a wheel does, since an editable install's hook slows every import.

    Return the search path for a Python that runs with -S, and so without that hook.
    """
    for package in PACKAGES:
        for source in importlib.util.find_spec(package).submodule_search_locations:
            shutil.copytree(source, folder / package, dirs_exist_ok=True)
    compileall.compile_dir(folder, quiet=1)
    return os.pathsep.join([str(folder), *(p for p in sys.path if p.endswith("site-packages"))])


def _probe(
    runtime: str, cache: str, model: str, feed: bytes, path: str, *flags: str
) -> subprocess.CompletedProcess[bytes]:
    settings = {"PYTHONPATH": path, "ORTCORE_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-S", "-P", *flags, "-c", _PROBE, runtime, model]
    environment, errors = os.environ | settings, PIPE if flags else None
    return subprocess.run(
        command, input=feed, env=environment, stdout=PIPE, stderr=errors, check=True
    )


def _import_share(runtime: str, cache: str, model: str, feed: bytes, path: str) -> float:
    """Return the percentage of the time that goes into imports, by Python's own account."""
    done = _probe(runtime, cache, model, feed, path, "-Ximporttime")
    after_numpy = done.stderr.partition(b"| numpy\n")[2]
    own_microseconds = re.findall(rb"import time: +(\d+)", after_numpy)
    return sum(map(int, own_microseconds)) / 10 / float(done.stdout)


def _verdict(ours: np.ndarray, theirs: np.ndarray, target: float) -> str:
    ratios = ours / theirs
    return f"{with_spread(ratios)}; {target}, {'met' if np.median(ratios) <= target else 'missed'}"


def _process_milliseconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True)
    return 1e3 * (time.perf_counter() - start)


def print_startup(only: str, rounds: int) -> None:
    """The processes take turns. The first round, which fills the caches, is not counted."""
    print_header(
        "Start-up",
        *(f"{name}, ms" for name in ("No cache", "Warm cache", "onnxruntime")),
        *(f"{name} over onnxruntime; target" for name in ("No cache", "Warm")),
        "Imports, % with no cache; warm",
    )
    with tempfile.TemporaryDirectory() as folder:
        path = _install(Path(folder, "packages"))
        sides = [("ortcore", ""), ("ortcore", f"{folder}/cache"), ("onnxruntime", "")]
        for row in (each for each in ROWS if only in each.name):
            given = row.model(), pickle.dumps(row.feed()), path
            taken = [[float(_probe(*s, *given).stdout) for s in sides] for _ in range(rounds + 1)]
            cold, warm, peer = np.transpose(taken[1:])
            print_row(
                row.name,
                *(with_spread(each, 0) for each in (cold, warm, peer)),
                _verdict(cold, peer, row.target),
                _verdict(warm, peer, WARM_TARGET),
                "; ".join(f"{_import_share(*side, *given):.0f}" for side in sides[:2]),
            )

    # This code is what pip writes for the command `ortcore`.
    command = "-c", "from ortcore_launcher import main; main()", "exec"
    taken = [
        [_process_milliseconds(*start, "-c", "pass") for start in ((), command)]
        for _ in range(rounds)
    ]
    bare, launched = np.transpose(taken)
    print(
        f"\nAn interpreter starts in {with_spread(bare, 0)} ms, and `ortcore exec` adds "
        f"{with_spread(launched - bare, 0)} ms."
    )
