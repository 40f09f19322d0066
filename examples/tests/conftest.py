"""The real models that both example providers must run."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import from_hub, minilm_feed, minilm_path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def export_resnet50(path):
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    weights = load_file(from_hub("microsoft/resnet-50", "model.safetensors"))

    def layer(x, name, stride=1):
        w = weights[f"resnet.{name}.convolution.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        statistics = [weights[f"resnet.{name}.normalization.{part}"] for part in parts]
        y = functional.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        return functional.batch_norm(y, *statistics)

    class ResNet50(torch.nn.Module):
        def forward(self, x):
            x = functional.max_pool2d(layer(x, "embedder.embedder", 2).relu(), 3, 2, 1)
            for stage, depth in enumerate([3, 4, 6, 3]):
                for index in range(depth):
                    name = f"encoder.stages.{stage}.layers.{index}"
                    stride = 2 if stage and not index else 1
                    y = layer(x, f"{name}.layer.0").relu()
                    y = layer(layer(y, f"{name}.layer.1", stride).relu(), f"{name}.layer.2")
                    x = (y + (x if index else layer(x, f"{name}.shortcut", stride))).relu()
            x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
            return functional.linear(
                x, weights["classifier.1.weight"], weights["classifier.1.bias"]
            )

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ResNet50().eval(),
            (torch.zeros(1, 3, 224, 224),),
            partial,
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}},
            dynamo=False,
        )
    partial.replace(path)


def with_expected(path, feed):
    import onnxruntime

    return str(path), feed, onnxruntime.InferenceSession(str(path)).run(None, feed)[0]


@pytest.fixture(scope="session")
def minilm():
    return with_expected(minilm_path(), minilm_feed([24, 9]))


@pytest.fixture(scope="session")
def resnet50():
    path = Path.home() / ".cache/ortcore-tests/microsoft-resnet-50.onnx"
    if not path.exists():
        export_resnet50(path)
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return with_expected(path, {"pixel_values": pixels})
