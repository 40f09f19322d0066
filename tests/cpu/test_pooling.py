"""The pools, against the reference provider's NumPy."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import assert_close, run_operator, sample
from tests.support.windows import run_channels_last, run_reference


def random_pool(seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 4

    def draw(low, high, count=rank):
        return random.integers(low, high, count, endpoint=True).tolist()

    attributes = {"kernel_shape": draw(1, 3), "strides": draw(1, 3), "dilations": draw(1, 2)}
    if seed % 7 < 2:
        attributes["auto_pad"] = ["SAME_UPPER", "SAME_LOWER"][seed % 7]
    else:
        attributes |= {"pads": draw(0, 2, 2 * rank), "ceil_mode": seed // 4 % 2}
    channels = [1, 3, 16, 21, 70][seed % 5] if rank < 4 else 2
    return (2, channels, *draw(5, 6, rank - 1), *draw(5, 40, 1)), attributes


@pytest.mark.parametrize("seed", range(40))
def test_pools_of_any_geometry(seed):
    shape, attributes = random_pool(seed)
    x = sample(shape, np.float64 if seed % 9 == 8 else np.float32, specials=seed % 3 == 0)
    for op_type, more in [
        ("MaxPool", {}),
        ("AveragePool", {"count_include_pad": 0}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 1 + seed % 3}),
    ]:
        want = run_reference(op_type, x, **attributes, **more)
        assert_close(run_operator(op_type, x, **attributes, **more), want, ulps=8)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint8])
@pytest.mark.parametrize("seed", range(4))
def test_the_indices_of_maxima(seed, dtype):
    shape, attributes = random_pool(seed + 15)
    x = sample(shape, dtype)
    attributes |= {"storage_order": seed // 2, "outputs": 2}
    results = run_operator("MaxPool", x, **attributes), run_reference("MaxPool", x, **attributes)
    for got, want in zip(*results, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    "shape", [(2, 3, 5), (2, 37, 50, 31), (1, 1, 300, 200), (1, 2, 2, 3, 2, 3)]
)
@pytest.mark.parametrize("run", [run_operator, run_channels_last])
def test_global_pools(shape, run):
    x = sample(shape) + np.float32(3)
    wide, over = x.astype(np.float64), {"axis": tuple(range(2, x.ndim)), "keepdims": True}
    assert_close(run("GlobalAveragePool", x), wide.mean(**over), np.float32)
    assert_close(run("GlobalMaxPool", x), wide.max(**over), np.float32)
    assert_close(run("GlobalLpPool", x, p=3), (abs(wide) ** 3).sum(**over) ** (1 / 3), np.float32)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_empty_tensors(op_type):
    assert run_operator(op_type, sample((0, 2, 5)), kernel_shape=[2]).shape == (0, 2, 4)
    assert run_operator(op_type, sample((1, 2, 0)), kernel_shape=[2]).shape == (1, 2, 0)
    assert run_operator(f"Global{op_type}", sample((0, 2, 5))).shape == (0, 2, 1)


def test_a_window_far_larger_than_its_input_costs_only_the_input():
    size = 2**30
    x = sample((1, 9, 3, 3))
    y = run_operator(
        "MaxPool", x, kernel_shape=[size] * 2, strides=[size] * 2, pads=[size // 2] * 4
    )
    np.testing.assert_array_equal(y, x.max((2, 3), keepdims=True), strict=True)


@pytest.mark.parametrize(
    ("shape", "attributes", "message"),
    [
        ((1, 1, 4), {"kernel_shape": [6]}, "does not fit in axis 2"),
        ((1, 1, 4), {"kernel_shape": [2, 2]}, "does not suit an input of rank 3"),
        ((1, 1, 4), {"kernel_shape": [0]}, "kernel's shape"),
        ((1, 1, 4), {"kernel_shape": [2], "pads": [-1, 0]}, "pads"),
        ((4,), {"kernel_shape": [2]}, "rank 1"),
    ],
)
def test_bad_operands_are_refused(shape, attributes, message):
    with pytest.raises(ortcore.OrtError, match=message):
        run_operator("AveragePool", sample(shape), **attributes)
