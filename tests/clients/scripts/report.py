"""What the clients' scripts share: a cache for their exports, and how they hand back results."""

import os
import pickle
import tempfile
import time
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortcore-tests"


def cached(name, make):
    """Return the folder `name` of the cache, which `make(folder)` fills the first time."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            draft = Path(staging) / name
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder


def report(work, repeats=3):
    """Hand back what `work()` returns, and its best time. Return plain data and arrays."""
    import onnxruntime

    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        results = work()
        times.append(time.perf_counter() - start)
    runtime = onnxruntime.InferenceSession.__module__.partition(".")[0]
    Path(os.environ["CLIENT_REPORT"]).write_bytes(pickle.dumps((runtime, results, min(times))))
