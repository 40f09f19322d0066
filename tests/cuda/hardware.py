"""`make test-gpu`: tests and times the CUDA, PyTorch and ROCm providers on a GPU, with no network.

A machine is often lent briefly. So the most useful stages come first, each has a time limit, and a
failure hides no other result. This file uses only the standard library, as it may have to install
ortcore first.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CUDA, TORCH, ROCM = (f"{name}ExecutionProvider" for name in ("CUDA", "Torch", "ROCM"))
CORES = len(os.sched_getaffinity(0))
WORKERS = min(max(CORES // 2, 1), 8)  # For each of two stages. Each worker takes GPU memory.
GRACE_SECONDS = 8
ENVIRONMENT = {
    "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "2",
    "ORT_DISABLE_TELEMETRY": "1",
    "ORTCORE_TEST_CUDA": "gpu",
    "PYTHONUNBUFFERED": "1",
}
# The cases of `ortcore check` that the verdict needs. The whole suite gets what time is left.
CORE_CASES = """contract allocators copies streams placement aliases pointers runs faults models
generated/*/float32""".split()  # noqa: SIM905
# How pytest, `ortcore check`, the benchmark and compute-sanitizer start a line about a failure.
FAILURE = re.compile(r"(FAILED|ERROR) |=+ (Error|Invalid)")
PROBE = """
import torch
print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name())
print("rocm" if torch.version.hip else "cuda")
"""
REHEARSAL_PROBE = """
import torch
print("A rehearsal with no GPU, on PyTorch", torch.__version__)
print("cuda" if torch.version.cuda else "cpu")
"""


class Stage(NamedTuple):
    name: str
    share: float
    """Its time limit, as a share of the whole."""
    command: list
    required: bool = True
    """Whether the verdict needs it. The others use whatever time is left."""
    shown: int = 1
    """How many of its last lines to print if it passes."""


class Result(NamedTuple):
    stage: Stage
    outcome: str
    seconds: float = 0
    lines: tuple = ()


def rounds(python, vendor, rehearse):
    """Return lists of stages that run at the same time. A benchmark has the GPU to itself.

    `vendor` is what PyTorch was built for: "cuda", "rocm", or in a rehearsal, "cpu".
    """
    on_cuda = [python, "-m", "tests.cuda.standin"] if rehearse else [python]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-o", "faulthandler_timeout=60", "-m", "not downloads"]
    pytest += ["-k", "top_k or out_of_range_leaves" if rehearse else "not minilm"]  # A download.
    parallel = [*pytest, f"--numprocesses={WORKERS}", "--dist=worksteal"]
    check = ["-m", "ortcore", "check", f"--jobs={WORKERS}"]
    core = [f"-k{each}" for each in (["copies"] if rehearse else CORE_CASES)]
    whole = ["-kgenerated/Neg/float32"] if rehearse else []
    names = "sessions", "models", "operators", "accelerator"
    torch_files = [f"tests/pytorch/test_{name}.py" for name in names]
    device = f"device={os.environ['ORTCORE_TORCH_DEVICE']}"
    # PyTorch's CUDA build cannot load beside the stand-ins, so its rehearsal has no CUDA provider.
    benchmark = on_cuda if vendor == "cpu" else [python]
    benchmark = [*benchmark, "-m", "benchmarks.gpu", *["--rehearse"] * rehearse]

    tests = [Stage("torch-tests", 0.25, [python, *parallel, *torch_files])]
    checks = {"torch": [python, *check, TORCH, "-o", device]}
    sanitizers = []
    if vendor == "rocm":
        checks = {"rocm": [python, *check, ROCM], **checks}
    else:
        tests.insert(0, Stage("cuda-tests", 0.25, [*on_cuda, *parallel, "tests/cuda/device"]))
        checks = {"cuda": [*on_cuda, *check, CUDA], **checks}
        if not rehearse and (sanitizer := shutil.which("compute-sanitizer")):
            flags = ["--error-exitcode=1", "--target-processes=all", "--kernel-name=kns=ortcore_"]
            # Those tests provoke failed calls of the driver, which are no faults of a kernel.
            flags += ["--report-api-errors=no", python, *parallel]
            names = "kernels", "primitives", "language_models"
            flags += [f"tests/cuda/device/test_{name}.py" for name in names]
            sanitizers = [
                Stage(tool, 0.2, [sanitizer, f"--tool={tool}", *flags], required=False)
                for tool in ("memcheck", "racecheck")
            ]
    return [
        tests,
        [Stage("first-benchmark", 0.2, [*benchmark, "--first"], shown=20)],
        [Stage(f"{name}-check", 0.3, command + core) for name, command in checks.items()],
        sanitizers,
        [Stage(f"{name}-suite", 0.4, command + whole, False) for name, command in checks.items()],
        [Stage("benchmark", 0.6, benchmark, required=False, shown=40)],
    ]


class Runner:
    def __init__(self, seconds, logs):
        self.results = []
        self._seconds, self._logs, self._running = seconds, logs, set()
        self._deadline = time.monotonic() + seconds - GRACE_SECONDS
        logs.mkdir(parents=True, exist_ok=True)

    def run(self, stages):
        """Run stages at the same time, and return whether all passed."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            try:
                results = list(pool.map(self._run, stages))
            finally:  # Ctrl-C does not reach their process groups.
                for process in [*self._running]:
                    _signal(process, signal.SIGKILL)
        for result in results:
            lines = result.lines[-(result.stage.shown if result.outcome == "passed" else 25) :]
            print(f"== {result.stage.name}: {result.outcome}", *lines, sep="\n", flush=True)
        self.results += results
        return all(result.outcome == "passed" for result in results)

    def _run(self, stage):
        start, log = time.monotonic(), self._logs / f"{stage.name}.log"
        limit = min(stage.share * self._seconds, self._deadline - start)
        if limit < GRACE_SECONDS:
            return Result(stage, "had no time")
        with log.open("w") as output:
            process = subprocess.Popen(
                stage.command, cwd=ROOT, stdout=output, stderr=output, process_group=0
            )
        self._running.add(process)
        try:
            outcome = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
            _signal(process, signal.SIGINT)  # So that it reports what it has found.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS / 2)
        _signal(process, signal.SIGKILL)
        self._running.remove(process)
        lines = [line[:200] for line in log.read_text(errors="replace").splitlines() if line]
        if outcome == "timed out" and any(map(FAILURE.match, lines)):
            outcome = "failed"
        return Result(stage, outcome, time.monotonic() - start, tuple(lines))

    def verdict(self, scope=""):
        """Print each stage's outcome, and return the exit status. `scope` qualifies a pass."""
        print(f"\nThe logs are in {self._logs}.")
        for stage, outcome, seconds, _ in self.results:
            print(f"{stage.name:16}{outcome:12}{seconds:4.0f} s")
        failed = [r.stage.name for r in self.results if r.outcome == "failed"]
        cut = [r.stage for r in self.results if r.outcome not in ("passed", "failed")]
        parts = {"FAILED": failed, "UNFINISHED": [stage.name for stage in cut if stage.required]}
        problems = [f"{word}: {', '.join(names)}." for word, names in parts.items() if names]
        print(*problems or [f"PASSED{scope}."])
        if left := [stage.name for stage in cut if not stage.required]:
            print(f'These did not finish. To run them, pass ARGS="--only {" ".join(left)}".')
        return int(bool(problems))


def _signal(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the limit for the whole run")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu-logs")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="give these all the time")
    parser.add_argument("--rehearse", action="store_true", help="run a little of each, with no GPU")
    given = parser.parse_args()
    os.environ.update(ENVIRONMENT, ORTCORE_TORCH_DEVICE="cpu" if given.rehearse else "cuda:0")
    runner, python = Runner(given.seconds, given.logs), sys.executable

    probe = REHEARSAL_PROBE if given.rehearse else PROBE
    if not runner.run([Stage("find-gpu", 0.15, [python, "-c", probe], shown=2)]):
        print("This needs a GPU, and a Python that has PyTorch's build for it (PYTHON=...).")
        return runner.verdict()
    vendor = next(line for line in runner.results[0].lines if line in ("cuda", "rocm", "cpu"))
    if not any(importlib.metadata.distributions(name="ortcore")):
        command = [python, Path(__file__).with_name("offline.py"), "install"]
        if not runner.run([Stage("install", 0.6, command)]):
            return runner.verdict()
        python = ROOT / "build" / "gpu-venv" / "bin" / "python"

    planned = rounds(python, vendor, given.rehearse)
    names = [stage.name for stages in planned for stage in stages]
    if unknown := set(given.only or ()) - set(names):
        parser.error(f"there is no stage {', '.join(unknown)}. The stages are {', '.join(names)}.")
    for stages in planned:
        if given.only:
            stages = [s._replace(share=1, required=True) for s in stages if s.name in given.only]
        runner.run(stages)
    scope = f", but only {', '.join(given.only)} ran" if given.only else ""
    return runner.verdict(" as a rehearsal, with no GPU" * given.rehearse + scope)


if __name__ == "__main__":
    sys.exit(main())
