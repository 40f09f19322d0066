import numpy as np
import pytest

pytestmark = pytest.mark.clients


def test_speech_has_the_same_timestamps(run_on_both):
    ours, theirs = run_on_both("silero-vad", "silero_timestamps.py")
    assert len(theirs) == 3
    for setting, want in theirs.items():
        got = ours[setting]
        assert [round(span["start"] / want["rate"]) for span in want["timestamps"]] == [1, 3]
        assert got["timestamps"] == want["timestamps"]
        np.testing.assert_allclose(got["probabilities"], want["probabilities"], atol=1e-4)
