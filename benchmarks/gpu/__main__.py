"""Times ortcore against eager PyTorch on a GPU, at equal precision, with IO on the device."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch

import ortcore
from benchmarks.gpu import eager, language_model, networks

CUDA, TORCH, ROCM = (f"{name}ExecutionProvider" for name in ("CUDA", "Torch", "ROCM"))
TARGETS = {"MiniLM": 2.0, "ResNet-50": 1.5}  # Times eager PyTorch's speed, at batch 1.
LLAMA = "4-bit Llama"
PRECISIONS = {"float16": np.float16, "float32": np.float32, "TF32": np.float32}
CONTEXT, CAPACITY = 256, 512
SMALL: dict[str, dict[str, Any]] = {
    "MiniLM": {"layers": 1, "width": 8, "heads": 1, "vocabulary": 50},
    "ResNet-50": {"blocks": (1,), "width": 2, "classes": 10},
    LLAMA: {"layers": 1, "heads": 2, "shared": 1, "size": 16, "wide": 32, "vocabulary": 50},
}


class Case:
    """One model at one precision and batch size. A rehearsal is small, and runs once."""

    def __init__(self, name: str, precision: str, batch: int, rehearse: bool) -> None:
        self.name, self.precision, self.rehearse = name, precision, rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.model = build(name, PRECISIONS[precision], rehearse)
        self.states = language_model.states(self.model) if name == LLAMA else {}
        random = np.random.default_rng(0)
        ids = random.integers(0, 50 if rehearse else 30522, (batch, 8 if rehearse else 128))
        self.feed: dict[str, Any] = {"ids": ids, "mask": np.ones_like(ids)}
        if name == "ResNet-50":
            side = 32 if rehearse else 224
            images = random.standard_normal((batch, 3, side, side))
            self.feed = {"images": images.astype(PRECISIONS[precision])}
        elif name == LLAMA:
            mask = (np.arange(CAPACITY) < CONTEXT).astype(np.int64)[None]
            caches = language_model.empty_caches(self.model, CAPACITY)
            self.feed = {"ids": ids[:, :1].copy(), "mask": mask, **caches}

    def milliseconds(self, run: Callable[[], object]) -> float:
        """The median time of a run, which must wait for its own work."""
        times = []
        for _ in range(1 if self.rehearse else 40):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[len(times) // 4 :])

    def on(self, runtime: Any, provider: str, **options: Any) -> float:
        options["use_tf32"] = int(self.precision == "TF32")
        source, device = (
            self.model.SerializeToString(),
            self.device if provider == TORCH else "cuda",
        )
        session = runtime.InferenceSession(source, providers=[(provider, options)])
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"The session does not use {provider}.")
        place = {"device_type": device, "device_id": 0}
        if runtime is ortcore:  # Two providers may have the same GPU, each with its own memory.
            found = (each for each in ortcore.get_ep_devices() if each.ep_name == provider)
            if device != "cpu":
                place = {
                    "memory_info": next(found).memory_info(ortcore.OrtDeviceMemoryType.DEFAULT)
                }

        def placed(x: Any) -> Any:
            value = runtime.OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype.type, **place)
            value.update_inplace(x)
            return value

        binding, first = session.io_binding(), self.model.graph.output[0].name
        values = {name: placed(x) for name, x in self.feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(first, placed(session.run([first], self.feed)[0]))
        for present, past in self.states.items():
            binding.bind_ortvalue_output(present, values[past])
        return self.milliseconds(lambda: session.run_with_iobinding(binding))

    def eagerly(self) -> float:
        dtype = torch.float16 if self.precision == "float16" else torch.float32
        network = (eager.minilm if self.name == "MiniLM" else eager.resnet50)(self.device, dtype)
        inputs = [torch.from_numpy(x).to(self.device) for x in self.feed.values()]
        wait = torch.get_device_module(self.device).synchronize
        backends, tf32 = torch.backends, self.precision == "TF32"
        backends.cuda.matmul.allow_tf32 = tf32
        try:
            with (
                torch.inference_mode(),
                backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32),
            ):
                return self.milliseconds(lambda: (network(*inputs), wait()))
        finally:  # The PyTorch provider would avoid TF32 by computing in float64.
            backends.cuda.matmul.allow_tf32 = False


@functools.lru_cache(1)
def build(name: str, dtype: Any, small: bool) -> onnx.ModelProto:
    makers: Mapping[str, Callable[..., onnx.ModelProto]] = {
        "MiniLM": networks.encoder,
        "ResNet-50": networks.resnet,
        LLAMA: language_model.llama,
    }
    return makers[name](dtype, **(SMALL[name] if small else {}))


def contenders(rehearse: bool) -> dict[str, Callable[[Case], float]]:
    """Return the table's columns. The first is the provider that the targets are for."""
    columns: dict[str, Callable[[Case], float]] = {}
    if torch.version.hip:
        # A captured graph would copy the language model's caches.
        columns["ROCm"] = lambda case: case.on(ortcore, ROCM, enable_hip_graph=int(not case.states))
    elif not rehearse or CUDA in ortcore.get_available_providers():
        columns["CUDA"] = lambda case: case.on(ortcore, CUDA, enable_cuda_graph=1)
    columns["Torch"] = lambda case: case.on(ortcore, TORCH, device=case.device)
    columns["Eager"] = lambda case: math.nan if case.name == LLAMA else case.eagerly()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        peer = __import__("onnxruntime")
    except ImportError:
        return columns
    if CUDA in peer.get_available_providers():
        # onnxruntime cannot capture a model that has shape arithmetic on the CPU.
        columns["onnxruntime"] = lambda case: case.on(peer, CUDA)
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first", action="store_true", help="only batch 1, with no TF32 or targets"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny models, and PyTorch's CPU")
    given = parser.parse_args()
    if not given.rehearse and not torch.cuda.is_available():
        sys.exit("The GPU benchmark needs a GPU, and PyTorch's build for it.")
    if given.rehearse:
        print("This is a rehearsal on unequal models and no GPU, so the times mean nothing.")
    columns, status = contenders(given.rehearse), 0
    ours, precisions = next(iter(columns)), [*PRECISIONS][: 2 if given.first else 3]
    titles = ["Model", "Precision", "Batch", *[f"{each} ms" for each in columns], f"Eager / {ours}"]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|", flush=True)
    for precision, name, batch in itertools.product(precisions, SMALL, (1, 8, 64)):
        if batch > 1 and (given.first or given.rehearse or name == LLAMA):
            continue
        case, times = Case(name, precision, batch, given.rehearse), dict.fromkeys(columns, math.nan)
        problems = []
        for title, measure in columns.items():
            try:
                times[title] = measure(case)
            except Exception as error:
                traceback.print_exc()
                if title != "onnxruntime":  # It is only there to compare with.
                    problems.append(f"on {title}: {error}")
        ratio = times["Eager"] / times[ours]
        figures = ["" if math.isnan(x) else f"{x:.3f}" for x in (*times.values(), ratio)]
        print(f"| {name} | {precision} | {batch} | {' | '.join(figures)} |", flush=True)
        is_judged = ours == "CUDA" and batch == 1 and not (given.first or given.rehearse)
        if is_judged and ratio < TARGETS.get(name, 0):
            problems.append(f"to be {TARGETS[name]} times as fast as eager PyTorch.")
        for problem in problems:  # At once, since the time may run out.
            print(f"FAILED {name} in {precision} {problem}", flush=True)
            status = 1
    sys.exit(status)


if __name__ == "__main__":
    main()
