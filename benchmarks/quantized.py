"""Statically quantised models, made with onnxruntime's `quantize_static` the first time."""

import os
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.cache import CACHE, staged
from benchmarks.public_models import Feed


def mobilenet_v2() -> str:
    """Export a MobileNetV2 with seeded random weights, and statistics that keep it in range."""
    path = CACHE / "mobilenet-v2-random.onnx"
    if path.exists():
        return str(path)
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(module.bias, 1.0)  # Keeps rounding errors from snowballing.
    with staged(path) as draft, torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
        image = torch.zeros(1, 3, 224, 224)
        torch.onnx.export(model.eval(), (image,), draft, input_names=["x"], dynamo=False)
    return str(path)


def pictures(count: int, seed: int = 0) -> list[Feed]:
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(count)]


def quantize(
    name: str,
    float_model: Callable[[], str],
    calibration: Callable[[], list[Feed]],
    form: str = "QDQ",
    operators: Sequence[str] | None = None,
) -> str:
    """Quantise `operators`, or all, to uint8 activations and 7-bit weights with a scale each."""
    path = CACHE / f"{name}-{form}.onnx"
    if path.exists():
        return str(path)
    import onnx.version_converter

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    tools, feeds = import_module("onnxruntime.quantization"), iter(calibration())
    with staged(path) as draft, tempfile.TemporaryDirectory() as folder:
        model, prepared = onnx.load(float_model()), Path(folder) / "prepared.onnx"
        if model.opset_import[0].version < 13:  # Earlier opsets have no scales by channel.
            model = onnx.version_converter.convert_version(model, 13)
        tools.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        tools.quantize_static(
            prepared,
            draft,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=tools.QuantFormat[form],
            op_types_to_quantize=operators,
            per_channel=True,
            reduce_range=True,
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
        )
    return str(path)
