import numpy as np
import pytest

pytestmark = pytest.mark.clients


def test_classifiers_give_the_same_labels_and_scores(run_on_both):
    both = run_on_both("skl2onnx", "skl2onnx_predict.py")
    for kind in ("text", "forest", "linear"):
        (labels, scores, sklearn), (their_labels, their_scores, _) = (
            each[f"{kind}, batch"] for each in both
        )
        np.testing.assert_array_equal(labels, sklearn, kind)
        # Where a forest's votes tie, onnxruntime's choice depends on its number of threads.
        best = np.sort([list(row.values()) for row in their_scores])
        clear = best[:, -1] - best[:, -2] > 1e-5
        assert clear.mean() > 0.99
        np.testing.assert_array_equal(labels[clear], their_labels[clear], kind, strict=True)

        rows, their_rows = (each[f"{kind}, rows"] for each in both)
        assert [label for (label,), _ in rows] == list(sklearn[: len(rows)]), kind
        scores += [row for _, (row,) in rows]
        their_scores += [row for _, (row,) in their_rows]
        for got, want in zip(scores, their_scores, strict=True):
            assert type(got) is dict
            assert got == pytest.approx(want, abs=1e-5), kind
