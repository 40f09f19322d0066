"""Integer products and convolutions, against exact arithmetic in NumPy."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import assert_close, run_operator, sample
from tests.support.windows import convolve

PAIRS = [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8), (np.int8, np.uint8)]
SHAPES = [
    ((7,), (7,)),
    ((1, 64), (64, 130)),
    ((2, 35, 37), (37, 19)),
    ((5,), (3, 5, 17)),
    ((3, 1, 6, 9), (4, 9, 70)),
    ((2, 4, 8), (8,)),
    ((3, 0), (0, 5)),
    ((0, 4), (4, 5)),
]


def centred(x, zero):
    return x.astype(np.int64) - zero


def requantized(sums, factor, zero):
    limits = np.iinfo(zero.dtype)
    steps = np.rint(sums.astype(np.float32) * factor) + zero
    return np.clip(steps, limits.min, limits.max).astype(zero.dtype)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
@pytest.mark.parametrize("constant", [(), (1,)])
def test_matmuls_are_exact(left, right, a_shape, b_shape, constant):
    a, b = sample(a_shape, left), sample(b_shape, right, 1)
    a_zero, b_zero = sample((), left, 2), sample((), right, 3)

    plain = run_operator("MatMulInteger", a, b, constant=constant)
    shifted = run_operator("MatMulInteger", a, b, a_zero, b_zero, constant=constant)

    assert_close(plain, centred(a, 0) @ centred(b, 0), np.int32)
    assert_close(shifted, centred(a, a_zero) @ centred(b, b_zero), np.int32)


@pytest.mark.parametrize("pair", [(64, 64), (64, 65), (-64, -64), (-128, -1), (-128, -128)])
@pytest.mark.parametrize("row", [0, 10])
def test_one_pair_of_weights_at_the_edge_of_16_bits_does_not_saturate(pair, row):
    a, b = np.full((5, 12), 255, np.uint8), np.ones((12, 70), np.int8)
    b[row : row + 2, 69] = pair
    assert_close(run_operator("MatMulInteger", a, b, constant=[1]), centred(a, 0) @ b, np.int32)


@pytest.mark.parametrize(
    ("a_shape", "by_row", "b_shape", "by_column"),
    [
        ((9, 9), (9,), (9, 70), (70,)),
        ((2, 3, 5, 6), (2, 3, 5, 1), (2, 3, 6, 7), (2, 3, 1, 7)),
        ((2, 5, 6), (5, 1), (3, 1, 6, 7), (7,)),
    ],
)
@pytest.mark.parametrize("result", [np.uint8, np.int8])
def test_parameters_by_row_and_by_column(a_shape, by_row, b_shape, by_column, result):
    a, a_zero = sample(a_shape, np.int8), sample(by_row, np.int8, 1)
    b, b_zero = sample(b_shape, np.uint8, 2), sample(by_column, np.uint8, 3)
    a_scale, b_scale, y_scale = sample(by_row, seed=4), sample(by_column, seed=5), np.float32(256)
    rows = by_row if len(by_row) > 1 else (-1, 1)
    sums = centred(a, a_zero.reshape(rows)) @ centred(b, b_zero)
    operands = a, a_scale, a_zero, b, b_scale, b_zero, y_scale, result(31)

    got = run_operator("QLinearMatMul", *operands, constant=[3])

    assert_close(got, requantized(sums, a_scale.reshape(rows) * b_scale / y_scale, result(31)))


CONVOLUTIONS = [
    ((2, 3, 9, 11), (5, 3, 3, 2), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
    ((1, 8, 6, 7), (70, 8, 1, 1), {}),
    ((1, 8, 6, 7), (4, 8, 1, 1), {"pads": [1, 0, 0, 0]}),
    ((2, 6, 17), (9, 2, 3), {"group": 3, "dilations": [2], "pads": [3, 1]}),
    ((2, 70, 7, 6), (70, 1, 3, 3), {"group": 70, "pads": [1, 1, 1, 1], "strides": [1, 2]}),
    ((1, 3, 5, 5), (6, 1, 2, 2), {"group": 3}),
    ((1, 2, 4, 5, 3), (3, 2, 2, 3, 1), {"pads": [1, 0, 0, 0, 1, 1]}),
    ((1, 40, 45, 41), (2, 40, 3, 3), {}),
    ((0, 2, 4), (3, 2, 2), {}),
]


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("x_shape", "w_shape", "attributes"), CONVOLUTIONS)
def test_convolutions_are_exact(left, right, x_shape, w_shape, attributes):
    x, w, filters = sample(x_shape, left), sample(w_shape, right, 1), w_shape[0]
    x_zero, w_zero = sample((), left, 2), sample(filters, right, 3)
    by_filter = (-1, *[1] * (len(w_shape) - 2))
    w_scale, bias = sample(filters, seed=4), sample(filters, np.int16).astype(np.int32)
    symmetric = convolve(centred(x, x_zero), w, **attributes)
    sums = convolve(
        centred(x, x_zero), centred(w, w_zero.reshape(*by_filter, 1)), bias, **attributes
    )
    operands = x, np.float32(0.5), x_zero, w, w_scale, w_zero, np.float32(256), left(9), bias

    for packed in (False, True):
        got = run_operator("ConvInteger", x, w, x_zero, constant=[1] * packed, **attributes)
        assert_close(got, symmetric, np.int32)
        got = run_operator("QLinearConv", *operands, constant=[3] * packed, **attributes)
        assert_close(got, requantized(sums, w_scale.reshape(by_filter) / 512, left(9)))


@pytest.mark.parametrize(
    ("op_type", "shapes", "message"),
    [
        ("MatMulInteger", [(2, 3), (4, 5)], "3 columns, but B has 4 rows"),
        ("MatMulInteger", [(2, 3), (3, 5), (3,)], "broadcast"),
        ("MatMulInteger", [(2, 3), (3, 5), (), (2, 5)], "broadcast"),
        ("ConvInteger", [(1, 3, 5), (2, 2, 1)], "do not fit 3 channels"),
        ("ConvInteger", [(1, 3, 5), (2, 3, 1), (), (3,)], "w_zero_point"),
        ("ConvInteger", [(1, 3, 5), (2, 3, 1), (0,)], "x_zero_point"),
    ],
)
@pytest.mark.parametrize("constant", [(), (1,)])
def test_operands_that_do_not_fit_are_refused(op_type, shapes, message, constant):
    with pytest.raises(ortcore.OrtError, match=message):
        run_operator(op_type, *(sample(shape, np.uint8) for shape in shapes), constant=constant)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_few_large_weights_among_small_ones_do_not_saturate(rows):
    a, b = np.full((rows, 203), 255, np.uint8), sample((203, 70), np.int8) // 4
    b[8:10, 3], b[50:52, 69], b[200:202, 20] = 127, -128, 65
    got = run_operator("MatMulInteger", a, b, constant=[1])
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b, strict=True)
