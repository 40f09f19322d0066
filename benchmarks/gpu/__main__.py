"""Times ortcore against eager PyTorch on a GPU, at equal precision, with IO on the device."""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

import ortcore
from benchmarks.gpu import networks

CUDA = "CUDAExecutionProvider"
TARGETS = {"MiniLM": 2.0, "ResNet-50": 1.5}  # Times eager PyTorch's speed, at batch 1.
PRECISIONS = {"float32": np.float32, "TF32": np.float32, "float16": np.float16}


def milliseconds(run: Callable[[], object]) -> float:
    """The median time of a run, which must wait for its own work."""
    times = []
    for _ in range(40):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[10:])


def time_session(
    runtime: Any, model: onnx.ModelProto, feed: Mapping[str, Any], tf32: bool
) -> float:
    # onnxruntime cannot capture a model that has shape arithmetic on the CPU.
    options = {"use_tf32": int(tf32), "enable_cuda_graph": int(runtime is ortcore)}
    session = runtime.InferenceSession(model.SerializeToString(), providers=[(CUDA, options)])
    if session.get_providers()[0] != CUDA:
        return float("nan")
    binding = session.io_binding()
    values = {name: runtime.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(model.graph.output[0].name, "cuda")
    return milliseconds(lambda: session.run_with_iobinding(binding))


def time_pytorch(name: str, feed: Mapping[str, Any], precision: str) -> float:
    import torch

    from benchmarks.gpu import eager

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "TF32"
    torch.backends.cudnn.benchmark = True
    dtype = torch.float16 if precision == "float16" else torch.float32
    network = (eager.minilm if name == "MiniLM" else eager.resnet50)("cuda", dtype)
    inputs = [torch.from_numpy(x).cuda() for x in feed.values()]
    with torch.inference_mode():
        return milliseconds(lambda: (network(*inputs), torch.cuda.synchronize()))


def feed_for(name: str, batch: int, dtype: Any) -> dict[str, Any]:
    random = np.random.default_rng(0)
    if name == "MiniLM":
        ids = random.integers(0, 30522, (batch, 128))
        return {"ids": ids, "mask": np.ones_like(ids)}
    return {"images": random.standard_normal((batch, 3, 224, 224)).astype(dtype)}


def cuda_peer() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        peer = __import__("onnxruntime")
    except ImportError:
        return None
    return peer if CUDA in peer.get_available_providers() else None


def main() -> None:
    if CUDA not in ortcore.get_available_providers():
        sys.exit("The GPU benchmark needs a GPU. `ortcore devices` says what is missing.")
    peer, misses = cuda_peer(), []
    print("| Model | Precision | Batch | ortcore ms | PyTorch ms | Ratio | onnxruntime ms |")
    print("| --- " * 7 + "|")
    for name, target in TARGETS.items():
        for precision, dtype in PRECISIONS.items():
            model = networks.encoder(dtype) if name == "MiniLM" else networks.resnet(dtype)
            for batch in (1, 8, 64):
                feed, tf32 = feed_for(name, batch, dtype), precision == "TF32"
                ours = time_session(ortcore, model, feed, tf32)
                eager = time_pytorch(name, feed, precision)
                other = f"{time_session(peer, model, feed, tf32):.3f}" if peer else "absent"
                figures = f"{ours:.3f} | {eager:.3f} | {eager / ours:.2f} | {other}"
                print(f"| {name} | {precision} | {batch} | {figures} |", flush=True)
                if batch == 1 and eager / ours < target:
                    misses.append(f"{name} in {precision} is short of {target} times PyTorch.")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
