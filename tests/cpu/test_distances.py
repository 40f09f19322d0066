"""The pairwise kernels, at sizes that leave partial tiles and blocks, against NumPy in float64."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.cpu import assert_close, run_operator, sample


def distances(a, b, **settings):
    return run_operator("CDist", a, b, domain="com.microsoft", **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("rows", "points", "features"), [(1, 3, 1), (38, 601, 7), (0, 2, 3), (2, 2, 0)]
)
def test_distances(rows, points, features, constant, dtype):
    a, b = sample((rows, features), dtype), sample((points, features), dtype, 1)
    squares = ((a.astype(np.float64)[:, None] - b) ** 2).sum(2)
    assert_close(distances(a, b, constant=constant), squares, dtype)
    assert_close(distances(a, b, constant=constant, metric="euclidean"), np.sqrt(squares), dtype)


def test_points_that_are_close_and_far_from_the_origin():
    a = np.float32([[1e6, 1e6], [1e6 + 3, 1e6 + 4]])
    assert distances(a, a, metric="euclidean").tolist() == [[0, 5], [5, 0]]


def test_points_of_another_length_are_refused():
    with pytest.raises(InvalidArgument, match="'tested'"):
        distances(sample((2, 3)), sample((2, 4)))


def test_dot_products_with_support_vectors():
    x, vectors, weights = sample((13, 5)), sample((43, 5), seed=1), sample(43, seed=2)
    lists = {"support_vectors": vectors.ravel().tolist(), "coefficients": weights.tolist()}
    y = run_operator("SVMRegressor", x, domain="ai.onnx.ml", n_supports=43, rho=[0.0], **lists)
    assert_close(y[:, 0], x.astype(np.float64) @ vectors.T @ weights, np.float32)
