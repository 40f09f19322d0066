import numpy as np
import pytest

from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients


@pytest.mark.parametrize(("rate", "opset"), [(16000, 16), (8000, 16), (16000, 15)])
def test_speech_has_the_same_timestamps(rate, opset):
    ours, theirs = run_on_both("silero_timestamps.py", rate, opset)
    assert [round(span["start"] / rate) for span in theirs["timestamps"]] == [1, 3]
    assert ours["timestamps"] == theirs["timestamps"]
    np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-4)
