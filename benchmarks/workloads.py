"""The models and inputs that are timed. To add a workload, add a row to `WORKLOADS`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import public_models
from benchmarks.cache import CACHE, staged
from benchmarks.convolutional import images, phonemes, piper, rapidocr, resnet50
from benchmarks.decoding import decoding_steps, smollm2
from benchmarks.public_models import Feed
from benchmarks.quantized import mobilenet_v2, pictures, quantize


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], str]  # Fetches or builds the model, and returns its path.
    feeds: Callable[[], list[Feed]]  # One pass runs each of these once, in order.
    target: float  # The speed over onnxruntime that we aim for.
    tolerance: float = 1e-4  # The relative error allowed in each output.
    # For a quantised model, the float model that it was made from. The error is then the fraction
    # by which our results are further from the float model's than onnxruntime's are.
    float_model: Callable[[], str] | None = None
    beats_openvino: bool = False  # Whether the target is also to be faster than OpenVINO.
    unchecked_outputs: int = 0  # How many of the first outputs are left out of the error.


def minilm() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_int8() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def minilm_int4() -> str:
    from benchmarks import four_bit_models  # Imports onnx, which workers must not.

    return four_bit_models.minilm()


def tokens(batch: int, lengths: Iterable[int]) -> list[Feed]:
    """Return a feed for each length, with no padding, so that every token is computed."""
    random = np.random.default_rng(0)
    return [
        {
            "input_ids": random.integers(1000, 30000, (batch, length)),
            "attention_mask": np.ones((batch, length), np.int64),
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
        for length in lengths
    ]


def speech_steps() -> list[Feed]:
    """Return 512 samples a step, each after 64 of context, with the previous step's state."""
    import ortcore

    session = ortcore.InferenceSession(public_models.silero_vad())
    signal, state = public_models.noise(1, 64 + 32 * 512) / 10, np.zeros((2, 1, 128), np.float32)
    feeds: list[Feed] = []
    for start in range(0, 32 * 512, 512):
        feeds.append({"input": signal[:, start:][:, :576], "state": state, "sr": np.array(16000)})
        _, state = session.run(None, feeds[-1])
    return feeds


def one_node() -> str:
    import onnx.parser

    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    with staged(path := CACHE / "one_node.onnx") as draft:
        onnx.save(onnx.parser.parse_model(text), draft)
    return str(path)


def _recurrent(cell: str, batch: int) -> Workload:
    return Workload(
        f"{cell} {batch}x200",
        lambda: public_models.recurrent(cell),
        lambda: [{"x": public_models.noise(200, batch, 256)}],
        target=1.25,
    )


_SHUFFLED_LENGTHS = [5 + 17 * index % 40 for index in range(40)]  # Each of 5 to 44, once.

WORKLOADS = [
    Workload("MiniLM 1x16", minilm, lambda: tokens(1, [16]), target=1.3),
    Workload("MiniLM 1x128", minilm, lambda: tokens(1, [128]), target=1.35),
    Workload("MiniLM 8x256", minilm, lambda: tokens(8, [256]), target=1.3),
    Workload("MiniLM 1x5..44", minilm, lambda: tokens(1, _SHUFFLED_LENGTHS), target=1.3),
    Workload("ResNet-50 1x224x224", resnet50, lambda: images(1, 3, 224, 224), target=1.2),
    Workload("MobileNet-v2 1x224x224", mobilenet_v2, lambda: pictures(1), target=1.3),
    Workload(
        "OCR detector 736x736",
        lambda: rapidocr("det"),
        lambda: images(1, 3, 736, 736),
        target=1.25,
        tolerance=1e-3,
    ),
    Workload(
        "OCR recogniser 2x48x320",
        lambda: rapidocr("rec"),
        lambda: images(2, 3, 48, 320),
        target=1.25,
        tolerance=1e-3,
    ),
    Workload(
        "OCR classifier 6x48x192",
        lambda: rapidocr("cls"),
        lambda: images(6, 3, 48, 192),
        target=1.1,
        tolerance=1e-3,
    ),
    Workload("Piper, 60 phonemes", piper, lambda: phonemes(60), target=1.1),
    Workload(
        "SmolLM2-135M, a token after 16..256",
        smollm2,
        lambda: decoding_steps(smollm2(), range(16, 257, 80)),
        target=1.1,
    ),
    Workload(
        "DistilBERT 1x128",
        public_models.distilbert,
        lambda: [public_models.text(1, 128)],
        target=1.3,
    ),
    Workload(
        "DINOv2-small 224x224",
        public_models.dinov2,
        lambda: [{"pixel_values": public_models.noise(1, 3, 224, 224)}],
        target=1.3,
    ),
    Workload(
        "ViT-base 224x224",
        public_models.vit,
        lambda: [{"pixel_values": public_models.noise(1, 3, 224, 224)}],
        target=1.25,
    ),
    Workload(
        "Whisper-tiny encoder, 30 s",
        public_models.whisper_encoder,
        lambda: [{"input_features": public_models.noise(1, 80, 3000)}],
        target=1.25,
    ),
    Workload(
        "wav2vec2-base, 3 s",
        public_models.wav2vec2,
        lambda: [{"input_values": public_models.noise(1, 3 * 16000)}],
        target=1.25,
    ),
    *(_recurrent(cell, batch) for cell in ("LSTM", "GRU") for batch in (1, 16)),
    Workload("silero-vad step", public_models.silero_vad, speech_steps, target=1.0),
    Workload("One node", one_node, lambda: [{"x": public_models.noise(8)}] * 100, target=1.0),
]


def _statically_quantized(
    name: str, model: Callable[[], str], form: str, target: float
) -> Workload:
    return Workload(
        f"{name} {form} 1x224x224",
        lambda: quantize(name.lower(), model, lambda: pictures(4, seed=1), form),
        lambda: pictures(4),
        target,
        tolerance=0.03,
        float_model=model,
        beats_openvino=form == "QDQ",
    )


# The error of one input is mostly chance, so each of these has several.
QUANTIZED_WORKLOADS = [
    _statically_quantized("ResNet-50", resnet50, "QDQ", 1.15),
    _statically_quantized("ResNet-50", resnet50, "QOperator", 1.15),
    _statically_quantized("MobileNet-v2", mobilenet_v2, "QDQ", 1.0),
    Workload(
        "MiniLM QDQ 1x128",
        lambda: quantize(
            "all-MiniLM-L6-v2", minilm, lambda: tokens(1, [64, 96, 112, 128]), operators=["MatMul"]
        ),
        lambda: tokens(1, [128] * 8),
        target=1.0,
        tolerance=0.03,
        float_model=minilm,
        beats_openvino=True,
    ),
    Workload(
        "MiniLM int8 1x128",
        minilm_int8,
        lambda: tokens(1, [128] * 8),
        target=1.5,
        tolerance=0.03,
        float_model=minilm,
    ),
    Workload(
        "MiniLM 4-bit 1x128",
        minilm_int4,
        lambda: tokens(1, [128] * 8),
        target=1.75,
        tolerance=0.03,
        float_model=minilm,
    ),
]
