"""A fusion gives the values that the separate operators would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cuda.support import ON_STANDINS, counting, graph, normal, session
from tests.support.models import node


def test_a_chain_rounds_between_a_mul_and_an_add():
    x = normal(300)
    feed = {"x": x, "z": -(x * x)}  # A fused multiply-add would give the square's rounding error.
    nodes = [node("Mul", ["x", "x"], ["square"]), node("Add", ["square", "z"], ["y"])]
    assert_array_equal(session(graph(nodes, feed)).run(None, feed)[0], 0)


def after_matmul(x, activation, **attributes):
    """Apply an activation to a column of values, which a matmul and a bias leave as they are."""
    nodes = [node("Gemm", ["x", "w", "b"], ["p"]), node(activation, ["p"], ["y"], **attributes)]
    feed = {"x": x[:, None]}
    proto = graph(nodes, feed, w=np.ones((1, 1), x.dtype), b=np.zeros(1, x.dtype))
    return session(proto).run(None, feed)[0][:, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_relu_after_a_matmul_keeps_nan(dtype):
    assert_array_equal(after_matmul(dtype([-1, np.nan, 2]), "Relu"), [0, np.nan, 2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
def test_a_gelu_after_a_matmul_keeps_its_digits(dtype, tolerance):
    x = np.arange(-3.5, 3.5, 0.125)
    want = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_allclose(after_matmul(x.astype(dtype), "Gelu", approximate="tanh"), want, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("search", ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"])
@pytest.mark.parametrize("has_strict_engine", [False, True])
def test_a_relu_after_a_convolution_keeps_nan(dtype, search, has_strict_engine, monkeypatch):
    if has_strict_engine:
        monkeypatch.setenv("STANDIN_STRICT_NAN", "1")
    feed = {"x": dtype([[[[-3, np.nan], [2, 0]]]])}
    nodes = [node("Conv", ["x", "w", "b"], ["c"]), node("Relu", ["c"], ["y"])]
    proto = graph(nodes, feed, w=np.ones((1, 1, 1, 1), dtype), b=np.ones(1, dtype))
    cuda = session(proto, cudnn_conv_algo_search=search)
    assert_array_equal(cuda.run(None, feed)[0], [[[[0, np.nan], [3, 1]]]])
    if ON_STANDINS and dtype is np.float32:
        with counting("cuLaunchKernel", "cuDNN engine 3") as launches:
            cuda.run(None, feed)
        falls_back = search == "DEFAULT"
        assert launches == [falls_back or not has_strict_engine, falls_back]
