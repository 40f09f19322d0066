"""A language model as optimum exports it, and the feeds for decoding one token at a time."""

import os
import subprocess
import sys
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.cache import CACHE, staged


def smollm2() -> str:
    folder = CACHE / "SmolLM2-135M-Instruct"
    if not folder.exists():
        with staged(folder) as draft:
            command = [sys.executable, "-m", "optimum.exporters.onnx", str(draft)]
            command += ["--model", f"HuggingFaceTB/{folder.name}"]
            subprocess.check_call(
                [*command, "--task", "text-generation-with-past"], stdout=sys.stderr
            )
    return str(folder / "model.onnx")


def decoding_steps(model: str, positions: Collection[int]) -> list[dict[str, NDArray[Any]]]:
    """Return a feed for the token at each position of one text, with the cache of those before."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # type: ignore[import-untyped]

    session = onnxruntime.InferenceSession(model)
    text = np.random.default_rng(0).integers(1000, 30000, (1, max(positions) + 1))
    caches = {
        entry.name: np.zeros((1, entry.shape[1], 0, entry.shape[3]), np.float32)
        for entry in session.get_inputs()
        if entry.name.startswith("past_key_values")
    }

    def feed(start: int, end: int) -> dict[str, NDArray[Any]]:
        return {
            "input_ids": text[:, start:end],
            "position_ids": np.arange(start, end)[None],
            "attention_mask": np.ones((1, end), np.int64),
            **{name: cache[:, :, :start].copy() for name, cache in caches.items()},
        }

    presents = [name.replace("past_key_values", "present") for name in caches]
    caches.update(zip(list(caches), session.run(presents, feed(0, max(positions))), strict=True))
    return [feed(position, position + 1) for position in positions]
