import numpy as np
import pytest

from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("kind", ["text", "forest", "linear"])
def test_a_classifier_gives_the_same_labels_and_scores(kind):
    ours, theirs = run_on_both("skl2onnx_predict.py", kind)
    np.testing.assert_array_equal(ours["labels"], ours["sklearn"])
    # Where a forest's votes tie, onnxruntime's choice depends on its number of threads.
    best = np.sort([list(row.values()) for row in theirs["scores"][: len(theirs["labels"])]])
    clear = best[:, -1] - best[:, -2] > 1e-5
    assert clear.mean() > 0.99
    np.testing.assert_array_equal(ours["labels"][clear], theirs["labels"][clear], strict=True)
    for got, want in zip(ours["scores"], theirs["scores"], strict=True):
        assert type(got) is dict
        assert got == pytest.approx(want, abs=1e-5)
