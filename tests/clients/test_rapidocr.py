import numpy as np
import pytest

pytestmark = pytest.mark.clients


def test_drawn_text_is_found_and_read(run_on_both):
    lines = ["The quick brown fox", "Invoice 20417", "Total: 385.60"]
    ours, theirs = (each["read"] for each in run_on_both("rapidocr", "rapidocr_read.py", *lines))
    assert ours["lines"] == theirs["lines"] == lines
    np.testing.assert_array_equal(ours["boxes"], theirs["boxes"])
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
