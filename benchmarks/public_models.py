"""Public models of several kinds. Each function returns a path, and exports the first time."""

from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import distribution
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.cache import CACHE, staged

Feed = dict[str, NDArray[Any]]


def export(
    name: str,
    kind: str,
    feed: Feed,
    free_axes: Mapping[str, Mapping[int, str]],
    part: str = "",
    **settings: object,
) -> str:
    """Export the first output of the class `kind` of transformers, by tracing it on `feed`.

    `part` names a submodule to export in place of the whole.
    """
    path = CACHE / name.replace("/", "--") / f"{part or 'model'}.onnx"
    if path.exists():
        return str(path)
    torch, transformers = import_module("torch"), import_module("transformers")
    model = getattr(transformers, kind).from_pretrained(name).get_submodule(part)
    module = torch.nn.Module()
    module.model = model
    module.forward = lambda *inputs: model(**dict(zip(feed, inputs, strict=True)), **settings)[0]
    with staged(path) as draft, torch.no_grad():
        inputs = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(
            module.eval(), inputs, draft, input_names=[*feed], dynamic_axes=free_axes, dynamo=False
        )
    return str(path)


def noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def text(batch: int, length: int, padding: int = 0) -> Feed:
    """Return random tokens, of which the last row ends in this much padding."""
    mask = np.ones((batch, length), np.int64)
    mask[-1, length - padding :] = 0
    words = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": words, "attention_mask": mask}


_FREE_TEXT = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


def distilbert() -> str:
    return export("distilbert/distilbert-base-uncased", "AutoModel", text(2, 9, 3), _FREE_TEXT)


def mpnet() -> str:
    return export("sentence-transformers/all-mpnet-base-v2", "AutoModel", text(2, 9, 3), _FREE_TEXT)


def t5() -> str:
    feed = {**text(2, 9, 3), "decoder_input_ids": text(2, 4)["input_ids"]}
    free = {**_FREE_TEXT, "decoder_input_ids": {0: "batch", 1: "written"}}
    return export("google-t5/t5-small", "AutoModelForSeq2SeqLM", feed, free, use_cache=False)


def dinov2() -> str:
    feed = {"pixel_values": noise(1, 3, 224, 224)}
    return export("facebook/dinov2-small", "AutoModel", feed, {"pixel_values": {0: "batch"}})


def vit() -> str:
    feed, free = {"pixel_values": noise(1, 3, 224, 224)}, {"pixel_values": {0: "batch"}}
    return export("google/vit-base-patch16-224", "AutoModelForImageClassification", feed, free)


def whisper_encoder() -> str:
    feed, free = {"input_features": noise(1, 80, 3000)}, {"input_features": {0: "batch"}}
    return export("openai/whisper-tiny", "AutoModel", feed, free, part="encoder")


def recurrent(cell: str) -> str:
    """Export PyTorch's LSTM or GRU with two bidirectional layers of 256, and seeded weights."""
    path = CACHE / f"{cell}-2x256.onnx"
    if path.exists():
        return str(path)
    torch = import_module("torch")
    torch.manual_seed(0)
    model = getattr(torch.nn, cell)(256, 256, num_layers=2, bidirectional=True).eval()
    with staged(path) as draft, torch.no_grad():
        x, free = torch.zeros(3, 1, 256), {"x": {0: "steps", 1: "batch"}}
        torch.onnx.export(model, (x,), draft, input_names=["x"], dynamic_axes=free, dynamo=False)
    return str(path)


def wav2vec2() -> str:
    feed, free = {"input_values": noise(1, 4000)}, {"input_values": {0: "batch", 1: "samples"}}
    return export("facebook/wav2vec2-base-960h", "AutoModelForCTC", feed, free)


def kokoro() -> str:
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def silero_vad() -> str:
    return str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
