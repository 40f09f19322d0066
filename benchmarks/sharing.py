"""How the throughput of one session grows when Python threads share it."""

import contextlib
import functools
import multiprocessing
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from benchmarks.cache import CACHE, staged
from benchmarks.runtimes import RUNTIMES, Run
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.workloads import Feed, minilm, one_node, tokens

SAMPLE_SECONDS = 0.25
WIDTH = 256


def perceptron() -> str:
    """Build three dense layers. A run takes tens of microseconds, so Python's overhead shows."""
    import onnx.parser

    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        perceptron (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
            a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) d = Relu(c) y = MatMul(d, w2)
        }}
    """)
    weights = np.random.default_rng(0).normal(0, WIDTH**-0.5, (3, WIDTH, WIDTH)).astype(np.float32)
    for index, weight in enumerate(weights):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    with staged(path := CACHE / "perceptron.onnx") as draft:
        onnx.save(proto, draft)
    return str(path)


@functools.lru_cache(maxsize=1)
def _session(runtime: str, model: str) -> Run:
    return RUNTIMES[runtime]()(model, 1)


def _runs_per_second(runtime: str, model: str, feed: Feed, threads: int) -> float:
    run, ready = _session(runtime, model), threading.Barrier(threads)
    alone = run(feed)

    def work(_: int) -> tuple[int, float, float]:
        run(feed)
        ready.wait()
        count, start = 0, time.perf_counter()
        while (now := time.perf_counter()) < start + SAMPLE_SECONDS:
            results = run(feed)
            count += 1
        if not all(map(np.array_equal, results, alone)):
            raise RuntimeError(f"On {threads} threads, {runtime} gave other results than on one.")
        return count, start, now

    with ThreadPoolExecutor(threads) as pool:
        counts, starts, ends = zip(*pool.map(work, range(threads)), strict=True)
    return sum(counts) / (max(ends) - min(starts))


def print_sharing(runtimes: Sequence[str], threads: int, rounds: int) -> None:
    print("\nOne session with one intra-op thread, in runs a second.")
    print_header("Workload", "Runtime", "1 Python thread", f"{threads} Python threads", "Gain")
    cases = [
        ("One node", one_node(), {"x": np.ones(4, np.float32)}),
        (f"Perceptron 8x{WIDTH}", perceptron(), {"x": np.ones((8, WIDTH), np.float32)}),
        ("MiniLM 1x128", minilm(), *tokens(1, [128])),
    ]
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in runtimes}
        for title, model, feed in cases:
            rates: dict[str, list[list[float]]] = {name: [] for name in runtimes}
            for _ in range(rounds):
                for name, process in processes.items():
                    measure = functools.partial(_runs_per_second, name, model, feed)
                    rates[name].append(list(process.map(measure, (1, threads))))
            for name, samples in rates.items():
                one, many = np.transpose(samples)
                medians = (f"{np.median(each):,.0f}" for each in (one, many))
                print_row(title, name, *medians, with_spread(many / one))
