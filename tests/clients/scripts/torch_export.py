"""Runs what torch.onnx.export makes of a model. Usage: (resnet | whisper) (dynamo | traced)."""

import sys

import numpy as np
import onnxruntime
import torch
from report import cached, report

kind, exporter = sys.argv[1:]


class Logits(torch.nn.Module):
    def __init__(self, model, names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings).logits


def export(folder):
    import transformers

    torch.manual_seed(0)
    if kind == "resnet":
        feed = {"pixel_values": torch.randn(1, 3, 224, 224)}
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        module = Logits(model, list(feed))
    else:
        feed = {
            "input_features": torch.randn(1, 80, 3000) / 2,
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363, 440, 1002]]),
        }
        model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        module = Logits(model, list(feed), use_cache=False)
    inputs = tuple(feed.values())
    with torch.no_grad():
        np.save(folder / "expected.npy", module.eval()(*inputs).numpy())
    np.savez(folder / "feed.npz", **{name: value.numpy() for name, value in feed.items()})
    torch.onnx.export(
        module, inputs, folder / "model.onnx", input_names=list(feed), dynamo=exporter == "dynamo"
    )


folder = cached(f"{kind}-{exporter}", export)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(folder / "model.onnx", options)
feed, expected = dict(np.load(folder / "feed.npz")), np.load(folder / "expected.npy")
report(lambda: {"logits": session.run(None, feed)[0], "pytorch": expected})
