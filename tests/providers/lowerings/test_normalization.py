"""The lowerings of Softmax, the normalisations and the losses."""

import pytest

from tests.support.cpu import FLOATS, sample
from tests.support.lowerings import check_lowered


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(dtype):
    check_lowered("Softmax", sample((2, 3, 4), dtype), axis=1)
    check_lowered("Flatten", sample((2, 3, 4), dtype), axis=-1)
