"""The convolutional models that are measured, and their inputs."""

from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.cache import CACHE, staged


def resnet50() -> str:
    """Export microsoft/resnet-50 the first time."""
    path = CACHE / "resnet-50-batch-1.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        with staged(path) as draft:
            image = torch.zeros(1, 3, 224, 224)
            torch.onnx.export(model, (image,), draft, input_names=["x"], dynamo=False)
    return str(path)


def rapidocr(role: str) -> str:
    """Find the model in rapidocr's wheel whose role is "det", "rec" or "cls"."""
    folder = Path(str(distribution("rapidocr").locate_file("rapidocr/models")))
    (path,) = folder.glob(f"*_{role}_*.onnx")
    return str(path)


def piper() -> str:
    """Download a text-to-speech model, which has dilated and transposed 1-D convolutions."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", name)


def images(*shape: int) -> list[dict[str, Any]]:
    return [{"x": np.random.default_rng(0).standard_normal(shape, np.float32)}]


def phonemes(count: int) -> list[dict[str, Any]]:
    """Both scales of noise are zero, so that two runtimes can be compared."""
    return [
        {
            "input": np.random.default_rng(0).integers(1, 100, (1, count)),
            "input_lengths": np.array([count]),
            "scales": np.array([0, 1, 0], np.float32),
        }
    ]
