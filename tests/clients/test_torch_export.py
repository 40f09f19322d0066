import numpy as np
import pytest

from tests.clients.runner import exported

pytestmark = pytest.mark.clients


# PyTorch cannot trace the vmap with which transformers makes Whisper's mask.
@pytest.mark.parametrize(
    ("model", "exporter"), [("resnet", "dynamo"), ("resnet", "traced"), ("whisper", "dynamo")]
)
def test_an_export_gives_what_pytorch_and_onnxruntime_give(run_on_both, model, exporter):
    folder = exported(f"{model}-{exporter}", "torch_export.py", model, exporter)
    title = f"torch.onnx.export, {model}, {exporter}"
    ours, theirs = run_on_both(title, "run_model.py", folder / "model.onnx", folder / "feed.npz")
    for want in (np.load(folder / "expected.npy"), theirs["run"][0]):
        np.testing.assert_allclose(ours["run"][0], want, atol=1e-4 * np.abs(want).max(), rtol=0)
