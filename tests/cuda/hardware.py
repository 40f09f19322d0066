"""Everything that needs a GPU: `make test-gpu`, or `python -m tests.cuda.hardware`."""

import importlib.util
import os
import shutil
import subprocess
import sys

from ortcore_cuda import CudaProvider
from ortcore_providers import Unavailable


def main():
    try:
        print(f"Testing on {CudaProvider().devices()[0].name}.")
    except Unavailable as error:
        sys.exit(f"The hardware tests cannot run: {error}.")
    if not importlib.util.find_spec("torch") or not __import__("torch").cuda.is_available():
        sys.exit("The hardware tests cannot run: they need PyTorch with CUDA (pip install torch).")
    pytest = [sys.executable, "-m", "pytest", "-q"]
    steps = {
        "tests": [*pytest, "tests/cuda/device"],
        "conformance": [sys.executable, "-m", "ortcore", "check", CudaProvider.name],
        "benchmark": [sys.executable, "-m", "benchmarks.gpu"],
    }
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            flags = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=ortcore_"]
            steps[tool] = [sanitizer, *flags, *pytest, "tests/cuda/device/test_kernels.py"]
    else:
        print("compute-sanitizer is not on the PATH, so it is left out.")
    # A machine is often lent briefly, so one failure does not hide the other results.
    environment = {**os.environ, "ORTCORE_TEST_CUDA": "gpu"}
    failed = [name for name, step in steps.items() if subprocess.call(step, env=environment)]
    sys.exit(f"Failed: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
