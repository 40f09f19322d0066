"""An output of a convolution depends on its own window alone, whichever kernel computes it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.cpu import cpu_session, sample
from tests.support.models import model, node, tensor
from tests.support.windows import assert_near, convolve

PADS = [1, 1, 1, 1]
OUTLIERS = [1e9, 3e38, np.inf, -np.inf, np.nan]
MASKS = {
    "causal": [[1, 1, 1], [1, 0, 0], [0, 0, 0]],
    "cross": [[0, 1, 0], [1, 1, 1], [0, 1, 0]],
    "ring": [[1, 1, 1], [1, 0, 1], [1, 1, 1]],
    "corner": [[1, 1, 1], [1, 1, 1], [1, 1, 0]],
}


def convolution(w, *following, pads=PADS, group=1, optimize=True):
    """Return a function of x. The nodes `following` read c and write y."""
    nodes = [node("Conv", ["x", "w"], ["c" if following else "y"], pads=pads, group=group)]
    proto = model([*nodes, *following], [tensor("x", None)], [tensor("y", None)], w=w)
    session = cpu_session(proto, optimize=optimize)
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("x", "outputs", "pads"),
    [
        ((1, 40, 9, 10), 17, [1, 1, 1, 1]),
        ((2, 19, 23, 18), 70, [0, 2, 1, 0]),
        ((1, 17, 101, 90), 33, [1, 1, 5, 1]),
        ((3, 270, 10, 11), 260, [1, 0, 1, 1]),
    ],
)
def test_winograd_is_used_and_stays_within_the_error_bound(x, outputs, pads):
    # Inputs of one sign, as after a Relu, are the worst case.
    x, w = abs(sample(x)), sample((outputs, x[1], 3, 3), seed=1)
    got = convolution(w, pads=pads)(x)
    assert_near(got, convolve(x, w, pads=pads), 3e-6)
    assert (got != convolution(w, pads=pads, optimize=False)(x)).any()


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize(("inputs", "group"), [(3, 1), (21, 1), (64, 1), (32, 2), (32, 32)])
def test_an_outlier_changes_no_bit_outside_its_windows(outlier, inputs, group):
    run = convolution(sample((32, inputs // group, 3, 3), seed=1), group=group)
    clean = sample((2, inputs, 13, 14))
    before = run(clean)
    for row, column in [(1, 1), (4, 7), (7, 4), (6, 6), (12, 13)]:
        x = clean.copy()
        x[0, :, row, column] = outlier
        outside = np.ones(before.shape, bool)
        outside[0, :, row - 1 : row + 2, column - 1 : column + 2] = False
        assert_array_equal(run(x)[outside], before[outside])


@pytest.mark.parametrize("channels", [8, 16, 21, 64])
def test_counts_are_exact_and_a_sum_over_zeros_is_zero(channels):
    cells = np.float32(sample((1, channels, 20, 21)) > 0)
    cells[..., 5:11, 6:13] = 0
    ones = np.ones((channels, channels, 3, 3), np.float32)
    assert_array_equal(convolution(ones)(cells), convolve(cells, ones, pads=PADS))
    assert not convolution(sample(ones.shape))(cells)[..., 6:10, 7:12].any()


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("masked", [np.s_[:], np.s_[69, 20]], ids=["every filter", "one filter"])
def test_a_masked_tap_hides_its_pixel(mask, masked):
    w = sample((70, 21, 3, 3), seed=1)
    w[masked] *= np.float32(MASKS[mask])
    run, clean = convolution(w), sample((1, 21, 12, 12))
    for row, column in [(4, 4), (4, 5), (5, 4), (5, 5)]:
        x = clean.copy()
        x[0, 20, row, column] = 1e9
        hidden = convolve(x - clean, abs(w), pads=PADS) == 0
        assert_array_equal(run(x)[hidden], run(clean)[hidden])


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_an_infinity_stays_one_through_a_residual_and_an_activation(infinity):
    x, w = sample((1, 21, 11, 11)), sample((21, 21, 3, 3), seed=1)
    x[0, 3, 4, 5] = x[0, 20, 10, 10] = infinity
    run = convolution(w, node("Add", ["c", "x"], ["sum"]), node("Relu", ["sum"], ["y"]))
    with np.errstate(invalid="ignore"):
        assert_near(run(x), np.maximum(convolve(x, w, pads=PADS) + x, 0))


def test_the_largest_floats_do_not_overflow_where_their_sums_fit():
    x = np.full((1, 16, 10, 10), np.finfo(np.float32).min)
    w = abs(sample((16, 16, 3, 3))) / 1000
    assert_near(convolution(w)(x), convolve(x, w, pads=PADS))


def test_an_infinite_weight_gives_infinities():
    x, w = sample((1, 16, 12, 12)), sample((16, 16, 3, 3), seed=1)
    w[5, 2, 1, 0] = np.inf
    assert_near(convolution(w, pads=[0] * 4)(x), convolve(x, w))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("inputs", [32, 75, 192])
def test_skipping_zeros_changes_no_sum(kernel, inputs):
    """An infinite weight in one filter makes the kernels multiply every zero, for all filters."""
    x, w = sample((2, inputs, 13, 14)), sample((70, inputs, kernel, kernel), seed=1)
    x *= (sample((2, inputs, 13, 1), seed=2) > 0) & (x > 0)
    x[:, 0] = 0
    skipped = convolution(w)(x)
    assert_near(skipped, convolve(x, w, pads=PADS))
    w[69, 0] = np.inf
    multiplied = convolution(w)(x)
    assert_array_equal(skipped[:, :69], multiplied[:, :69])
    assert np.isnan(multiplied[:, 69]).all()
