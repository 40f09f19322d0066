import numpy as np
import pytest

from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients


# PyTorch cannot trace the vmap with which transformers makes Whisper's mask.
@pytest.mark.parametrize(
    ("model", "exporter"), [("resnet", "dynamo"), ("resnet", "traced"), ("whisper", "dynamo")]
)
def test_an_export_gives_what_pytorch_and_onnxruntime_give(model, exporter):
    ours, theirs = run_on_both("torch_export.py", model, exporter)
    for want in (ours["pytorch"], theirs["logits"]):
        np.testing.assert_allclose(ours["logits"], want, atol=1e-4 * np.abs(want).max(), rtol=0)
