"""The multiply-adds that a workload needs, and the machine's limits."""

import contextlib
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.workloads import Feed

_RECURRENT = ("RNN", "GRU", "LSTM")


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

    Returns None if there are none, if the model is quantised, or if their sizes depend on the data.
    """
    from ortcore import SessionManager
    from ortcore._loading import LoadOptions, load_model, specialise

    rules = SessionManager.default()._registry.type_rules
    total = 0
    with contextlib.closing(load_model(path, LoadOptions(type_rules=rules))) as model:
        nodes = model.graph.nodes
        if any(node.subgraphs or re.search("[Qq]uantize|NBits", node.op_type) for node in nodes):
            return None
        for feed in feeds:
            shapes = [feed[v.name].shape if v.name in feed else None for v in model.graph.inputs]
            for node in specialise(model.graph, shapes, rules).nodes:
                if node.operator not in ("MatMul", "Gemm", "Conv", "ConvTranspose", *_RECURRENT):
                    continue
                third = node.inputs[2] if node.operator in _RECURRENT else node.outputs[0]
                a, b, y = (value.shape for value in (*node.inputs[:2], third))
                if None in (a, b, y) or not all(isinstance(size, int) for size in (*a, *b, *y)):
                    return None
                if node.operator in _RECURRENT:  # Each step of each item meets all of W and R.
                    total += math.prod(a[:2]) * (math.prod(b) + math.prod(y))
                elif node.operator.startswith("Conv"):
                    total += math.prod(y if node.operator == "Conv" else a) * math.prod(b[1:])
                else:
                    total += math.prod(y) * a[-2 if node.attributes.get("transA") else -1]
    return 2 * total / len(feeds) or None
