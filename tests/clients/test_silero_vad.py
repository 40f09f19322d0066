import numpy as np
import pytest

pytestmark = pytest.mark.clients


@pytest.mark.parametrize(("rate", "opset"), [(16000, 16), (8000, 16), (16000, 15)])
def test_speech_has_the_same_timestamps(run_on_both, rate, opset):
    both = run_on_both(f"silero-vad, {rate} Hz, opset {opset}", "silero_timestamps.py", rate, opset)
    ours, theirs = (each["detect"] for each in both)
    assert [round(span["start"] / rate) for span in theirs["timestamps"]] == [1, 3]
    assert ours["timestamps"] == theirs["timestamps"]
    np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-4)
