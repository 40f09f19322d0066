"""The lowerings of reductions, Softmax, the normalisations and the losses."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from tests.support.cpu import FLOATS, run_operator, sample
from tests.support.lowerings import check_lowered, run_lowered

REDUCTIONS = ["L1", "L2", "LogSumExp", "Mean", "Min", "SumSquare"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_family(operator, dtype):
    x = sample((2, 3, 4), dtype) * dtype(300)
    x[0, 0, 0] = -np.inf
    check_lowered(operator, x, axis=1)
    check_lowered(operator, x[:, :0], axis=1, want=x[:, :0])


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_with_constant_and_fed_axes(name, keepdims):
    x, axes = sample((2, 3, 4), np.float16), np.array([0, -1])
    check_lowered(f"Reduce{name}", x, axes, keepdims=keepdims, constant=[1])
    check_lowered(f"Reduce{name}", x, axes, keepdims=keepdims, shapes=["unknown"])


def test_reductions_neither_overflow_nor_lose_infinities():
    inf, settings = np.inf, {"constant": [1], "keepdims": 0}
    x = np.float32([[3e30, 4e30], [3e-30, -4e-30], [0, 0], [-inf, 1], [np.nan, inf]])
    (norms,) = run_lowered("ReduceL2", x, [1], **settings)
    np.testing.assert_allclose(norms, [5e30, 5e-30, 0, inf, np.nan], 1e-6)
    x = np.float32([[1000, 1000], [-inf, -inf], [inf, 1], [np.nan, 1]])
    want = np.float32([1000 + np.log(2), -inf, inf, np.nan])
    check_lowered("ReduceLogSumExp", x, [1], want=want, **settings)


@pytest.mark.parametrize("p", [1, 2])
def test_a_vector_is_normalised_even_if_its_norm_overflows(p):
    x = np.float32([[3e38, -3e38], [3e-30, 4e-30]])
    want = x / np.linalg.norm(x.astype(np.float64), p, axis=1, keepdims=True)
    check_lowered("LpNormalization", x, p=p, want=want.astype(np.float32))


@pytest.mark.parametrize("constant", [[1], []])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_a_mean_of_integers_is_exact_on_the_cpu_and_lowered(dtype, constant):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [each for each in (low, low + 1, -4, -1, 0, 1, 5, high - 1, high) if each >= low]
    rows = list(itertools.product(edges, repeat=3))
    x, want = np.array(rows, dtype), np.array([[int(Fraction(sum(r), 3))] for r in rows], dtype)
    (lowered,) = run_lowered("ReduceMean", x, [1], constant=constant)
    np.testing.assert_array_equal(lowered, want, strict=True)
    np.testing.assert_array_equal(run_operator("ReduceMean", x, np.array([1])), want, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_the_smallest_integer_is_found(dtype):
    x = np.array([[1, np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    check_lowered("ReduceMin", x, want=x[:, 1:2])
    check_lowered("ArgMin", x, axis=1, want=np.array([[1]]))


@pytest.mark.parametrize(
    ("operator", "parameters", "attributes", "axes"),
    [
        ("LayerNormalization", 64, {"epsilon": 0.0}, (3,)),
        ("InstanceNormalization", 2, {"epsilon": 0.0}, (2, 3)),
        ("GroupNormalization", 2, {"epsilon": 0.0, "num_groups": 1}, (1, 2, 3)),
        ("MeanVarianceNormalization", 0, {}, (0, 2, 3)),
    ],
)
def test_normalisations_far_from_zero(operator, parameters, attributes, axes):
    x = sample((2, 2, 3, 64)) + np.float32(1e5)
    wide = x.astype(np.float64)
    want = (wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True)
    affine = [np.ones(parameters, np.float32), np.zeros(parameters, np.float32)] * bool(parameters)
    check_lowered(operator, x, *affine, want=want.astype(np.float32), **attributes)
    check_lowered(operator, x[:0], *affine, want=x[:0], **attributes)


@pytest.mark.parametrize("operator", ["LayerNormalization", "RMSNormalization"])
def test_squares_beyond_float16_are_computed_in_float32(operator):
    x = sample((2, 16), np.float16) * np.float16(5000)
    wide = x.astype(np.float64)
    wide -= wide.mean(1, keepdims=True) * (operator == "LayerNormalization")
    want = wide / np.sqrt(np.square(wide).mean(1, keepdims=True))
    check_lowered(operator, x, np.ones(16, np.float16), want=want.astype(np.float16))


def test_symbolic_sizes():
    x, channels = sample((2, 4, 3)), [abs(sample((4,), seed=seed)) for seed in range(4)]
    check_lowered("BatchNormalization", x, *channels, training_mode=1, outputs=3)
    check_lowered("LpNormalization", x, axis=1)
    check_lowered("GlobalAveragePool", x)
    labels = np.array([[0, 3, -100], [1, 1, 2]])
    check_lowered("SoftmaxCrossEntropyLoss", x, labels, channels[0], ignore_index=-100, outputs=2)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_cumulative_products(length):
    x, settings = sample((2, length)), {"constant": [1], "shapes": ["fixed"]}
    check_lowered("CumProd", x, np.array(1), want=x.cumprod(1), **settings)
    later = np.float32([[row[i + 1 :].prod() for i in range(length)] for row in x])
    check_lowered("CumProd", x, np.array(-1), exclusive=1, reverse=1, want=later, **settings)
