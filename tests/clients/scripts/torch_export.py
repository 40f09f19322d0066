"""Saves a model with torch.onnx.export, with inputs and what PyTorch makes of them.

Usage: (resnet | whisper) (dynamo | traced) FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

kind, exporter, folder = *sys.argv[1:3], Path(sys.argv[3])


class Logits(torch.nn.Module):
    def __init__(self, model, names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings).logits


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
    expected = module.eval()(*inputs)
np.save(folder / "expected.npy", expected.numpy())
np.savez(folder / "feed.npz", **{name: value.numpy() for name, value in feed.items()})
program = torch.onnx.export(
    module, inputs, folder / "model.onnx", input_names=list(feed), dynamo=exporter == "dynamo"
)
if exporter == "dynamo":  # Calling its result is where PyTorch itself uses onnxruntime.
    (logits,) = program(*inputs)
    torch.testing.assert_close(logits, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
