"""The multiply-adds that a workload needs, and the machine's limits."""

import json
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.runtimes import import_runtime
from benchmarks.workloads import Feed


def peak_flops(threads: int, isa: str | None) -> float:
    """Measure float32 operations per second, with the widest vectors or those of `isa`."""
    target = ["-mavx2", "-mfma"] if isa == "avx2" else ["-march=native"]
    return _measure("fma_peak.cpp", target, threads)


def read_bandwidth(threads: int) -> float:
    """Measure the bytes per second at which the threads can read memory."""
    return _measure("read_bandwidth.cpp", [], threads)


def _measure(program: str, target: list[str], threads: int) -> float:
    source = Path(__file__).with_name(program)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O3", "-ffp-contract=fast", "-pthread", *target]
        subprocess.check_call(
            [os.environ.get("CXX", "c++"), *flags, source, "-o", f"{folder}/peak"]
        )
        return 1e9 * float(subprocess.check_output([f"{folder}/peak", str(threads)]))


def flops(path: str, feeds: list[Feed]) -> float | None:
    """Return the mean FLOPs of a call's float matmuls, convolutions and recurrent layers.

    Returns None if there are none, or if the model is quantised.
    """
    nodes = _nodes_as_run(path, feeds)
    if any(re.search("[Qq]uantize|NBits", node["op_name"]) for node in nodes):
        return None
    return 2 * sum(map(_multiply_adds, nodes)) / len(feeds) or None


def _nodes_as_run(path: str, feeds: list[Feed]) -> list[dict[str, Any]]:
    """Profile the model as it is written, since sizes and branches may depend on the data."""
    onnxruntime = import_runtime("onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # It hides the shapes.
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"] for event in events if event["name"].endswith("_kernel_time")]


def _multiply_adds(node: dict[str, Any]) -> int:
    inputs, outputs = (
        [shape for tensor in node[f"{side}_type_shape"] for shape in tensor.values()]
        for side in ("input", "output")
    )
    match node["op_name"], inputs, outputs:
        case "MatMul", [a, _], [y]:
            return int(math.prod(y) * a[-1])
        case "Gemm", [a, *_], [y]:
            return int(math.prod(a) * y[-1])
        case ("Conv", [_, w, *_], [pixels]) | ("ConvTranspose", [pixels, w, *_], _):
            return int(math.prod(pixels) * math.prod(w[1:]))
        case "RNN" | "GRU" | "LSTM", [x, w, r, *_], _:  # Each step of each item meets all weights.
            return int(math.prod(x[:2]) * (math.prod(w) + math.prod(r)))
    return 0
