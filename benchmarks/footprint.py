"""Memory on MiniLM. Each figure comes from a new process that has imported NumPy."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

MIB = 2**20
WORKERS = 4

_sessions: list[object] = []  # Kept open until the process has been measured.


def _kibibytes(file: str, field: str) -> int:
    return int(Path(file).read_text().split(f"\n{field}:")[1].split()[0])


def _resident(field: str = "VmRSS") -> int:
    return 1024 * _kibibytes("/proc/self/status", field)


def probe(runtime: str, model: str, task: str) -> dict[str, float]:
    """Take the measurements of `task`. This runs in the new process."""
    import numpy as np

    def feed(batch: int, length: int) -> dict[str, np.ndarray]:
        ones = np.ones((batch, length), np.int64)
        return {"input_ids": 2000 * ones, "attention_mask": ones, "token_type_ids": 0 * ones}

    from benchmarks.runtimes import RUNTIMES

    load = RUNTIMES[runtime]()
    bare = _resident()
    if task == "import":
        return {}
    run = load(model, 2)
    _sessions.append(run)
    if task == "workspace":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.
        before = _resident("VmHWM")
        for _ in range(2):  # A runtime may plan its memory on seeing a shape again.
            run(feed(8, 256))
        return {"workspace": (_resident("VmHWM") - before) / MIB}
    for each in [run, *(load(model, 2) for _ in range(3 if task == "sessions" else 0))]:
        each(feed(1, 16))
    return {"sessions": (_resident() - bare) / os.path.getsize(model)}


def _start(runtime: str, model: str, task: str, cache: str = "") -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", __spec__.name, runtime, model, task],
        env={**os.environ, "ORTCORE_CACHE_DIR": cache},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _once(runtime: str, model: str, task: str, cache: str = "") -> dict[str, float]:
    return json.loads(_start(runtime, model, task, cache).communicate()[0])


def _summed_pss(runtime: str, model: str, task: str, cache: str) -> int:
    """Return the total PSS of several live processes, in which shared pages count once."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_start(runtime, model, task, cache)) for _ in range(WORKERS)]
        for worker in workers:
            worker.stdout.readline()
        return 1024 * sum(_kibibytes(f"/proc/{each.pid}/smaps_rollup", "Pss") for each in workers)


def _round(runtime: str, model: str, cache: str) -> dict[str, float]:
    figures = _once(runtime, model, "sessions") | _once(runtime, model, "workspace")
    loaded, bare = (_summed_pss(runtime, model, task, cache) for task in ("start", "import"))
    figures["workers"] = (loaded - bare) / os.path.getsize(model)
    return figures


_Verdict = Callable[[float, float], bool]
_ROWS: dict[str, tuple[str, int, str, _Verdict]] = {
    "sessions": ("RSS for four sessions, in model files", 2, "1.5", lambda ours, _: ours <= 1.5),
    # Each process also holds its graph and workspace, but a second copy would add a whole file.
    "workers": (
        "PSS for four processes with a cache, in model files",
        2,
        "one copy",
        lambda ours, _: ours < 2,
    ),
    "workspace": ("Peak workspace at 8x256, MiB", 0, "half", lambda ours, peer: ours <= peer / 2),
}


def print_footprint(runtimes: list[str], rounds: int) -> None:
    """The first of `runtimes` is judged against the second."""
    import numpy as np

    from benchmarks.tables import print_header, print_row, with_spread
    from benchmarks.workloads import minilm

    with tempfile.TemporaryDirectory() as cache:
        taken = [{name: _round(name, minilm(), cache) for name in runtimes} for _ in range(rounds)]
    print_header("MiniLM", *runtimes, "Target")
    for key, (label, digits, target, verdict) in _ROWS.items():
        samples = [[each[name][key] for each in taken] for name in runtimes]
        target += ", met" if verdict(*map(np.median, samples[:2])) else ", missed"
        print_row(label, *(with_spread(each, digits) for each in samples), target)


if __name__ == "__main__":
    print(json.dumps(probe(*sys.argv[1:])), flush=True)
    sys.stdin.read()
