"""Models of other kinds than the clients bring, at other sizes than they were exported with."""

import numpy as np
import onnx
import pytest

from benchmarks import convolutional, public_models
from benchmarks.public_models import noise, text
from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients

PHONEMES = np.array([[0, 50, 83, 54, 56, 57, 35, 16, 65, 56, 87, 58, 54, 46, 0]])
FEEDS = {
    public_models.distilbert: text(3, 21, padding=5),
    public_models.mpnet: text(3, 21, padding=5),
    public_models.t5: {**text(3, 21, padding=5), "decoder_input_ids": text(3, 6)["input_ids"]},
    public_models.dinov2: {"pixel_values": noise(1, 3, 224, 224)},
    public_models.wav2vec2: {"input_values": noise(2, 9000)},
    # The first and last scales are those of its random noise.
    convolutional.piper: {
        "input": PHONEMES,
        "input_lengths": [15],
        "scales": np.float32([0, 1, 0]),
    },
}


def run(path, feed, folder):
    np.savez(folder / "feed.npz", **feed)
    return run_on_both("run_model.py", path, folder / "feed.npz")


def assert_near(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("model", FEEDS)
def test_the_outputs_are_the_same(model, tmp_path):
    ours, theirs = run(model(), FEEDS[model], tmp_path)
    for got, want in zip(ours, theirs, strict=True):
        assert_near(got, want, 1e-4)


def test_kokoro_is_the_same_before_and_after_its_spectrum(tmp_path):
    # It takes the phase of bins that hold only rounding errors, so no two waveforms are alike
    # unless they start from one spectrum. That is of a sine of up to 2,000 radians.
    model = onnx.load(public_models.kokoro())
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = onnx.helper.make_tensor_value_info(stft.output[0], onnx.TensorProto.FLOAT, None)
    feed = {"input_ids": PHONEMES[:, :6], "style": noise(1, 256) / 10, "speed": np.float32([2])}
    path = tmp_path / "kokoro.onnx"

    model.graph.output.append(spectrum)
    onnx.save(model, path)
    ours, theirs = run(path, feed, tmp_path)
    assert np.isfinite(ours[0]).all()
    assert_near(ours[-1], theirs[-1], 5e-3)

    model.graph.node.remove(stft)
    model.graph.input.append(model.graph.output.pop())
    onnx.save(model, path)
    ours, theirs = run(path, {**feed, spectrum.name: theirs[-1]}, tmp_path)
    assert_near(ours[0], theirs[0], 1e-3)
