"""MatMulNBits treats a weight of zero as a float matmul does, however many rows it is given."""

import numpy as np
import pytest

from tests.support.cpu import run_operator, sample


@pytest.mark.parametrize(("bits", "byte", "weight"), [(2, 0xAA, 2), (4, 0x88, 8), (8, 0x80, 128)])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_an_outlier_reaches_only_the_columns_that_weigh_it(bits, byte, weight, rows):
    b = sample((4, 1, 4 * bits), np.uint8)
    b[:3, 0, 0] = byte  # The default zero point, so these columns ignore the first input.
    b[3, 0, 0] = 0
    settings = {"K": 32, "N": 4, "bits": bits, "block_size": 32, "domain": "com.microsoft"}

    def multiply(first):
        a = sample((rows, 32), seed=1)
        a[:, 0] = first
        return run_operator("MatMulNBits", a, b, np.ones(4, "f"), constant=(1, 2), **settings)

    np.testing.assert_array_equal(multiply(1e9)[:, :3], multiply(0)[:, :3])
    np.testing.assert_allclose(multiply(1e9)[:, 3], -1e9 * weight, rtol=1e-5)
    assert (multiply(np.inf)[:, 3] == -np.inf).all()
