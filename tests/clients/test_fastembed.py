import numpy as np
import pytest

pytestmark = pytest.mark.clients


def test_float_embeddings_are_the_same_and_quantised_ones_as_near_to_them(run_on_both):
    def embed(title, file):
        return (each["embed"] for each in run_on_both(title, "fastembed_embed.py", file))

    ours, exact = embed("fastembed, float", "onnx/model.onnx")
    assert ours[0] @ ours[1] > ours[0] @ ours[2] + 0.3
    np.testing.assert_allclose(ours, exact, atol=1e-5, strict=True)

    # A last bit can move a value to the next of 256 levels, so the two runtimes cannot agree.
    ours, theirs = embed("fastembed, quantised", "onnx/model_quantized.onnx")
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(theirs - exact)
