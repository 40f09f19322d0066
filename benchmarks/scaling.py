"""How time and memory grow at ten times the batch, the length and the node count."""

import time
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ortcore
from benchmarks.arithmetic import flops
from benchmarks.tables import print_header, print_row
from benchmarks.workloads import minilm, tokens


def _best(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _open(model: str | bytes) -> tuple[ortcore.InferenceSession, ortcore.OrtEpDevice]:
    manager = ortcore.SessionManager()
    (cpu,) = (each for each in manager.get_ep_devices() if each.ep_name == "CPUExecutionProvider")
    options = ortcore.SessionOptions(intra_op_num_threads=2)
    return ortcore.InferenceSession(model, options, manager=manager), cpu


def _transformer(*sizes: tuple[int, int]) -> np.ndarray:
    """Time the two sizes alternately and for equally long, so that noise affects both alike."""
    sides = [(*_open(minilm()), tokens(batch, [length])) for batch, length in sizes]

    def seconds(side: int, calls: int) -> float:
        session, _, (feed,) = sides[side]
        return _best(lambda: [session.run(None, feed) for _ in range(calls)], 1) / calls

    growth = np.median([seconds(1, 1) / seconds(0, 10) for _ in range(15)])
    needed = [flops(minilm(), feeds) for _, _, feeds in sides]
    peaks = [cpu.allocator_stats()["default"].peak_bytes for _, cpu, _ in sides]
    return np.array([needed[1] / needed[0], growth, peaks[1] / peaks[0], np.nan])


def _chain(count: int) -> np.ndarray:
    steps = [("Tanh", []), ("Add", ["w"])]
    nodes = [
        helper.make_node(op_type, [f"v{index}", *more], [f"v{index + 1}"])
        for index in range(count)
        for op_type, more in [steps[index % 2]]
    ]
    x = np.ones(64, np.float32)
    ends = [[helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, [64])] for i in (0, count)]
    graph = helper.make_graph(nodes, "chain", *ends, [numpy_helper.from_array(x, "w")])
    model = helper.make_model(graph).SerializeToString()
    load_seconds = _best(lambda: _open(model), 2)
    session, cpu = _open(model)
    seconds = _best(lambda: session.run(None, {"v0": x}), 7)
    return np.array([count, seconds, cpu.allocator_stats()["default"].peak_bytes, load_seconds])


def print_scaling() -> None:
    print_header("Growth from", "Arithmetic", "Time", "Workspace", "Load time")
    for name, growth in (
        ("MiniLM 2x64 to 20x64", _transformer((2, 64), (20, 64))),
        ("MiniLM 2x50 to 2x500", _transformer((2, 50), (2, 500))),
        ("5,000 to 50,000 nodes", _chain(50_000) / _chain(5_000)),
    ):
        print_row(name, *("" if np.isnan(each) else f"{each:.1f}" for each in growth))
