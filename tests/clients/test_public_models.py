"""Models of other kinds than the clients bring, at other sizes than they were exported with."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import convolutional, public_models
from benchmarks.public_models import noise, text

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


@pytest.fixture
def run(run_on_both, tmp_path):
    def run(title, path, feed):
        np.savez(tmp_path / "feed.npz", **feed)
        both = run_on_both(title, "run_model.py", path, tmp_path / "feed.npz")
        return (each["run"] for each in both)

    return run


def assert_near(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("model", FEEDS)
def test_the_outputs_are_the_same(run, model):
    ours, theirs = run(model.__name__, model(), FEEDS[model])
    for got, want in zip(ours, theirs, strict=True):
        assert_near(got, want, 1e-4)


def test_kokoro_is_the_same_before_and_after_its_spectrum(run, tmp_path):
    """Whole waveforms cannot be compared, and the cause is the model's own.

    It has no random node. But it takes the phase of each bin of an STFT, which jumps from pi to
    -pi with the sign of an imaginary part. In the first and last bins that part is exactly 0, where
    onnxruntime has rounding errors. Its own waveform changes with the last bit of an input.
    """
    model = onnx.load(public_models.kokoro())
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    signal, spectrum, own_spectrum = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in (stft.input[0], stft.output[0], "own_spectrum")
    )
    feed = {"input_ids": PHONEMES[:, :6], "style": noise(1, 256) / 10, "speed": np.float32([2])}

    model.graph.output.append(spectrum)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    waveform, shared_spectrum = session.run(None, feed)
    nudged, _ = session.run(None, {**feed, "style": np.nextafter(feed["style"], np.float32(1))})
    assert np.linalg.norm(nudged - waveform) > 0.01 * np.linalg.norm(waveform)

    # The second half now starts from one spectrum, and the first ends in each runtime's own.
    model.graph.input.append(model.graph.output.pop())
    model.graph.output.extend([signal, own_spectrum])
    stft.output[0] = own_spectrum.name
    onnx.save(model, tmp_path / "kokoro.onnx")
    ours, theirs = run("kokoro", tmp_path / "kokoro.onnx", {**feed, spectrum.name: shared_spectrum})
    assert_near(ours[0], theirs[0], 1e-3)
    assert_near(ours[1], theirs[1], 5e-3)  # It holds sines of up to 1,500 radians.
    frames = np.lib.stride_tricks.sliding_window_view(ours[1][0], 20)[::5]
    exact = np.fft.rfft(frames * np.hanning(21)[:-1])
    assert_near(ours[2].view(np.complex64)[0, ..., 0], exact.astype(np.complex64), 1e-6)
