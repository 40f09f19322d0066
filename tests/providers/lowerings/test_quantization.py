"""ONNX's quantised operators."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.cpu import sample
from tests.support.lowerings import check_lowered

SCALE = np.float32(0.5)


def test_quantising_rounds_ties_to_even_and_saturates():
    x = np.float32([0.25, 0.75, -0.25, -0.75, 1e9, -np.inf, np.inf, np.nan])
    want = np.int8([1, 3, 1, -1, 127, -128, 127, -128])
    check_lowered(
        "QuantizeLinear", x, SCALE, np.int8(1), want=want, constant=[1, 2], shapes=["unknown"]
    )


@pytest.mark.parametrize(("shape", "block"), [((5,), 0), ((2, 3, 3), 2)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_scales_by_axis_and_by_block(shape, block, dtype):
    scales, zeros = 2 ** sample(shape).round() / 64, sample(shape, dtype)
    check_lowered("QuantizeLinear", sample((2, 5, 3)), scales, zeros, block_size=block)
    values = sample((2, 5, 3), dtype, seed=1)
    check_lowered("DequantizeLinear", values, scales, zeros, block_size=block)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_narrow_weights_need_no_type_of_their_own_on_the_device(dtype):
    x, zeros = (sample(shape, np.int8).astype(dtype) for shape in [(3, 5), (3,)])
    scales = sample((3,))
    want = (x.astype(np.float32) - zeros.astype(np.float32)[:, None]) * scales[:, None]
    check_lowered("DequantizeLinear", x, scales, zeros, want=want, constant=[0, 2], axis=0)


def test_dynamic_quantisation():
    x = np.float32([[0, 2, -3], [-2.5, 1.34, 0.5]])
    want = [np.uint8([[153, 255, 0], [26, 221, 179]]), np.float32(5 / 255), np.uint8(153)]
    check_lowered("DynamicQuantizeLinear", x, want=want, outputs=3)
    want = [np.zeros((2, 3), np.uint8), np.float32(1), np.uint8(0)]
    check_lowered("DynamicQuantizeLinear", x * 0, want=want, outputs=3)


def test_integer_sums_are_exact_beyond_float32():
    a, b = sample((3, 2000), np.uint8) | 128, sample((2000, 2), np.uint8, seed=1) | 128
    a_zero, b_zero = np.uint8([1, 2, 3]), np.uint8([4, 5])
    want = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    check_lowered("MatMulInteger", a, b, a_zero, b_zero, want=want)


def test_quantised_matmul():
    a, b = sample((2, 3, 8), np.uint8), sample((8, 4), np.uint8, seed=1)
    scale, zero = np.float32(1 / 64), np.uint8(120)
    check_lowered("QLinearMatMul", a, scale, zero, b, scale, zero, np.float32(1 / 8), zero)


def test_quantised_convolutions_pad_with_the_zero_point():
    x, w = sample((1, 4, 5, 4), np.uint8), sample((4, 2, 2, 3), np.uint8, seed=1)
    scale, zero, bias = np.float32(1 / 64), np.uint8(120), np.int32([5, -900, 70, 0])
    settings = {"pads": [1, 0, 0, 2], "group": 2, "strides": [2, 1]}
    check_lowered("ConvInteger", x, w, zero, zero, constant=[1], **settings)
    operands = x, scale, zero, w, np.float32([1, 2, 4, 1]) / 128, np.uint8([1, 2, 3, 4]) * 50
    check_lowered("QLinearConv", *operands, SCALE, zero, bias, constant=[3], **settings)
