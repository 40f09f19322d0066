import numpy as np
import pytest

from tests.clients.runner import run_on_both, run_script

pytestmark = pytest.mark.clients


def test_float_embeddings_are_the_same():
    ours, theirs = run_on_both("fastembed_embed.py", "onnx/model.onnx")
    assert ours[0] @ ours[1] > ours[0] @ ours[2] + 0.3
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_quantised_embeddings_are_as_near_to_the_float_ones():
    # A last bit can move a value to the next of 256 levels, so the two runtimes cannot agree.
    exact, _ = run_script("onnxruntime", "fastembed_embed.py", "onnx/model.onnx")
    ours, theirs = run_on_both("fastembed_embed.py", "onnx/model_quantized.onnx")
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(theirs - exact)
