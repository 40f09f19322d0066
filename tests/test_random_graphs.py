import numpy as np
import pytest
from hypothesis import given, settings

from ortcore_providers import OPSET
from tests.support.cpu import cpu_session
from tests.support.random_graphs import graphs

pytestmark = pytest.mark.slow


@settings(max_examples=400)
@given(graphs([7, 9, 10, 11, 12, 13, 17, 18, 21, OPSET]))
def test_optimised_plain_and_numpy_agree(case):
    proto, feed, expected = case
    for optimize in (True, False):
        results = cpu_session(proto, optimize=optimize).run(None, feed)
        for got, want in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (np.float32, want.shape)
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * max(1, np.abs(want).max()))
