import numpy as np
import pytest

from tests.support.cpu import assert_close, run_operator, sample

ORACLES = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.abs(x).sum(**how),
    "ReduceL2": lambda x, **how: np.sqrt(np.square(x).sum(**how)),
    "ReduceSumSquare": lambda x, **how: np.square(x).sum(**how),
    "ReduceLogSum": lambda x, **how: np.log(x.sum(**how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.exp(x).sum(**how)),
}
AXES = [(0,), (1,), (-1,), (0, 2), (1, 2), (0, 1, 2)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("op_type", ORACLES)
def test_floats_over_any_axes(op_type, dtype):
    for specials, axes in zip([False, True] * len(AXES), sorted(AXES * 2), strict=True):
        x = (1 + sample((5, 67, 131), np.float64, specials=specials) / 100).astype(dtype)
        with np.errstate(all="ignore"):
            want = ORACLES[op_type](x.astype(np.float64), axis=axes, keepdims=specials)
        got = run_operator(op_type, x, np.array(axes), keepdims=int(specials))
        assert_close(got, want, dtype, ulps=256 if dtype is np.float64 else 8)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceL1"])
def test_integers_wrap(op_type, dtype):
    x = sample((3, 9, 131), dtype) | dtype(1)
    for axes in AXES:
        want = ORACLES[op_type](x, axis=axes, keepdims=True)
        assert_close(run_operator(op_type, x, np.array(axes)), want, dtype)


@pytest.mark.parametrize(
    ("op_type", "nothing"),
    [("ReduceSum", 0), ("ReduceProd", 1), ("ReduceMax", -np.inf), ("ReduceLogSumExp", -np.inf)],
)
def test_empty_tensors(op_type, nothing):
    x = sample((2, 0, 3))
    assert_close(run_operator(op_type, x, np.array([1])), np.full((2, 1, 3), nothing), np.float32)
    assert run_operator(op_type, x, np.array([2])).shape == (2, 0, 1)


def test_long_sums_stay_accurate_and_exponents_do_not_overflow():
    x = np.full(3_000_001, 0.1, np.float32)
    assert_close(run_operator("ReduceMean", x), x[:1], ulps=4)
    got = run_operator("ReduceLogSumExp", np.array([1000.0, 1000.0]))
    assert_close(got, [1000 + np.log(2)])


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("op_type", "oracle"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_first_or_last_extreme_is_found(op_type, oracle, axis, dtype):
    x = sample((3, 40, 301), dtype, specials=True).round()
    assert_close(run_operator(op_type, x, axis=axis, keepdims=0), oracle(x, axis))
    last = x.shape[axis] - 1 - oracle(np.flip(x, axis), axis, keepdims=True)
    assert_close(run_operator(op_type, x, axis=axis, select_last_index=1), last)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_cumulative_sums(axis):
    x = sample((3, 40, 301), np.int64)
    assert_close(run_operator("CumSum", x, np.int32(axis)), x.cumsum(axis))
    want = np.flip(np.flip(x, axis).cumsum(axis), axis) - x
    assert_close(run_operator("CumSum", x, np.int32(axis), exclusive=1, reverse=1), want)
