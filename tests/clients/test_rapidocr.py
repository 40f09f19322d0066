import numpy as np
import pytest

from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients


def test_drawn_text_is_found_and_read():
    lines = ["The quick brown fox", "Invoice 20417", "Total: 385.60"]
    ours, theirs = run_on_both("rapidocr_read.py", *lines)
    assert ours["lines"] == theirs["lines"] == lines
    np.testing.assert_array_equal(ours["boxes"], theirs["boxes"])
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
