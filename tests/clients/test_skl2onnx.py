import numpy as np
import pytest

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("kind", ["text", "forest", "linear"])
def test_a_classifier_gives_the_same_labels_and_scores(run_on_both, kind):
    ours, theirs = run_on_both(f"skl2onnx, {kind}", "skl2onnx_predict.py", kind)
    (labels, scores, sklearn), (their_labels, their_scores, _) = ours["batch"], theirs["batch"]
    np.testing.assert_array_equal(labels, sklearn)
    # Where a forest's votes tie, onnxruntime's choice depends on its number of threads.
    best = np.sort([list(row.values()) for row in their_scores])
    clear = best[:, -1] - best[:, -2] > 1e-5
    assert clear.mean() > 0.99
    np.testing.assert_array_equal(labels[clear], their_labels[clear], strict=True)

    assert [label for (label,), _ in ours["rows"]] == list(sklearn[: len(ours["rows"])])
    scores += [row for _, (row,) in ours["rows"]]
    their_scores += [row for _, (row,) in theirs["rows"]]
    for got, want in zip(scores, their_scores, strict=True):
        assert type(got) is dict
        assert got == pytest.approx(want, abs=1e-5)
