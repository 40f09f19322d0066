"""Conversions to and from quantised types, against their formulas in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ortcore
from tests.support.cpu import assert_close, run_nodes, run_operator, sample
from tests.support.models import node
from tests.support.windows import run_channels_last, run_reference

CODES = [np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint2]
SHAPE = (5, 37, 101)
# The parameters' shape, the axis and the block size.
GRANULARITIES = [
    ((), 1, 0),
    ((5,), 0, 0),
    ((37,), 1, 0),
    ((101,), -1, 0),
    ((5, 5, 101), 1, 8),
    ((5, 37, 4), 2, 32),
    ((5, 37, 101), 2, 1),
    ((5, 37, 1), 2, 2**62),
]


def codes(shape, dtype, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng(seed)
    return np.asarray(rng.integers(int(limits.min), int(limits.max) + 1, shape)).astype(dtype)


def everywhere(parameter, axis, block):
    if block:
        return parameter.take(np.arange(SHAPE[axis]) // block, axis).astype(np.float32)
    return np.moveaxis(parameter.reshape(-1, 1, 1), 0, axis).astype(np.float32)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("shape", "axis", "block"), GRANULARITIES)
def test_both_directions_at_every_granularity(dtype, shape, axis, block):
    scale, zero = np.abs(sample(shape, seed=1)) / 50 + np.float32(1e-4), codes(shape, dtype)
    scales, zeros = (everywhere(np.asarray(each), axis, block) for each in (scale, zero))
    x, limits = sample(SHAPE, specials=True), ml_dtypes.iinfo(dtype)
    want = np.fmin(np.fmax(np.rint(x / scales) + zeros, int(limits.min)), int(limits.max))

    y = run_operator("QuantizeLinear", x, scale, zero, axis=axis, block_size=block)
    back = run_operator("DequantizeLinear", y, scale, zero, axis=axis, block_size=block)

    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype(np.float32), want)
    np.testing.assert_array_equal(back, (want - zeros) * scales, strict=True)


@pytest.mark.parametrize("dtype", CODES[:4])
def test_ties_go_to_even_before_an_odd_zero_point_is_added(dtype):
    x = np.tile(np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]), 7) * 3
    y = run_operator("QuantizeLinear", x, np.float32(3), dtype(7))
    assert y.tolist() == [5, 5, 7, 7, 9, 9] * 7


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 9001)])
@pytest.mark.parametrize("shift", [-9, 0, 9])
def test_dynamic_quantization_covers_the_range_and_zero(shape, shift):
    x = sample(shape) + np.float32(shift)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) if x.size else np.float32(1)
    zero = np.rint(-low / scale)

    got = run_operator("DynamicQuantizeLinear", x, outputs=3)

    assert_close(got[0], np.clip(np.rint(x / scale) + zero, 0, 255), np.uint8)
    assert (got[1], got[2]) == (scale, zero)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_channels_last_input_is_quantised_in_its_order(shape):
    x, scale = sample((2, 3, 4, 5)), np.abs(sample(shape)) / 40
    got = run_channels_last("QuantizeLinear", x, scale)
    assert_close(got, np.clip(np.rint(x / scale.reshape(-1, 1, 1)), 0, 255), np.uint8)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((4,), {}), ((3,), {"axis": 5}), ((2, 3), {}), ((2, 3), {"block_size": 2})],
)
def test_parameters_that_do_not_fit_are_refused(dtype, shape, attributes):
    with pytest.raises(ortcore.OrtError, match=r"tested.*(shape|axis)"):
        run_operator("DequantizeLinear", codes((2, 3), dtype), sample(shape), **attributes)


@pytest.mark.parametrize("scale_shape", [(), (6,)])
@pytest.mark.parametrize("reader", ["Gather", "MatMul"])
def test_dequantized_weights_give_the_same_however_they_are_read(reader, scale_shape):
    weights = {"w": codes((9, 6), np.int8), "scale": sample(scale_shape)}
    real = weights["w"].astype(np.float32) * weights["scale"]
    x = np.array([[8, -1, 0]]) if reader == "Gather" else np.eye(9, dtype=np.float32)
    operands = ["real", "x"] if reader == "Gather" else ["x", "real"]
    nodes = [node("DequantizeLinear", ["w", "scale"], ["real"]), node(reader, operands, ["y"])]

    (y,) = run_nodes(nodes, {"x": x}, ["y"], weights)

    np.testing.assert_array_equal(y, real[x] if reader == "Gather" else real)


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("shape", [(11, 2, 43), (0, 3, 0)])
@pytest.mark.parametrize("code", [{"bits": 3}, {"radix": 3, "group_size": 39}], ids=str)
def test_packing_matches_the_reference_and_can_be_undone(word, axis, shape, code):
    x = sample(shape, np.uint8) % code.get("radix", 8)

    packed = run_operator("Pack", x, axis=axis, output_type=word, **code)

    assert_close(packed, run_reference("Pack", x, axis=axis, output_type=word, **code))
    assert_close(run_operator("Unpack", packed, np.int64(shape[axis]), axis=axis, **code), x)


def test_a_code_or_a_count_that_does_not_fit_is_refused():
    with pytest.raises(ortcore.OrtError, match="8 is not below 8"):
        run_operator("Pack", np.uint8([8]), bits=3)
    with pytest.raises(ortcore.OrtError, match="1 words do not hold exactly 3"):
        run_operator("Unpack", np.uint8([8]), np.int64(3), bits=3)
