"""BatchNormalization, InstanceNormalization and GroupNormalization against float64 NumPy."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import FLOATS, assert_close, run_operator, sample
from tests.support.windows import run_channels_last

SHAPES = [(2, 6, 5), (3, 6, 1, 1), (2, 42, 31, 23), (1, 6, 90, 70), (0, 6, 3), (2, 6, 0)]


def parameters(count, channels, dtype=np.float32):
    return [abs(sample(channels, dtype, seed)) for seed in range(1, count + 1)]


def normalized(x, scale, bias, mean, variance):
    scale, bias, mean, variance = (
        v.astype(np.float64).reshape(v.shape + (1,) * (x.ndim - 2))
        for v in (scale, bias, mean, variance)
    )
    return (x.astype(np.float64) - mean) / np.sqrt(variance + 0.25) * scale + bias


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("run", [run_operator, run_channels_last])
def test_batch_normalization(shape, run):
    x, others = sample(shape), parameters(4, shape[1])
    got = run("BatchNormalization", x, *others, epsilon=0.25)
    assert_close(got, normalized(x, *others), np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(7,), (7, 3)])
def test_batch_normalization_of_low_rank_and_mixed_types(shape, dtype):
    x, others = sample(shape, dtype), parameters(4, 3 if len(shape) > 1 else 1)
    got = run_operator("BatchNormalization", x, *others, epsilon=0.25)
    assert_close(got, normalized(x, *others), dtype)


def test_training_uses_and_updates_the_statistics():
    x, (scale, bias, mean, variance) = sample((4, 3, 5)), parameters(4, 3)
    settings = {"epsilon": 0.25, "momentum": 0.75, "training_mode": 1, "outputs": 3}
    got = run_operator("BatchNormalization", x, scale, bias, mean, variance, **settings)
    assert_close(got[0], normalized(x, scale, bias, x.mean((0, 2)), x.var((0, 2))), np.float32)
    assert_close(got[1], 0.75 * mean + 0.25 * x.mean((0, 2)))
    assert_close(got[2], 0.75 * variance + 0.25 * x.var((0, 2)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("groups", [None, 1, 3])
@pytest.mark.parametrize(
    ("run", "dtype"),
    [(run_operator, np.float32), (run_channels_last, np.float32), (run_operator, np.float64)],
)
def test_groups_and_instances_far_from_zero(shape, groups, run, dtype):
    x, (scale, bias) = sample(shape, dtype) + dtype(100), parameters(2, shape[1], dtype)
    if groups:
        got = run("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=0.25)
    else:
        got = run("InstanceNormalization", x, scale, bias, epsilon=0.25)

    want = x
    if x.size:
        grouped = x.astype(np.float64).reshape(len(x), groups or shape[1], -1)
        moments = np.repeat([grouped.mean(2), grouped.var(2)], shape[1] // grouped.shape[1], 2)
        want = normalized(x, scale, bias, *moments)
    # The mean is rounded at a hundred times the spread, and float64 has no wider type to sum in.
    assert_close(got, want, dtype, ulps=500 if dtype is np.float32 else 5000)


def test_bad_operands_are_refused():
    x = sample((1, 6, 2))
    with pytest.raises(ortcore.OrtError, match=r"shape \[5\] where \[6\]"):
        run_operator("BatchNormalization", x, *parameters(4, 5))
    with pytest.raises(ortcore.OrtError, match="cannot form 4 groups"):
        run_operator("GroupNormalization", x, *parameters(2, 6), num_groups=4)
    with pytest.raises(ortcore.OrtError, match="num_groups"):
        run_operator("GroupNormalization", x, *parameters(2, 6), num_groups=0)
