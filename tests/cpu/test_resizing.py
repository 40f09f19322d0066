"""Resize against onnx.reference, and DepthToSpace and SpaceToDepth against NumPy."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import assert_close, run_operator, sample
from tests.support.windows import run_channels_last, run_reference

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMS += ["asymmetric", "tf_crop_and_resize"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
MODES = [{"mode": "nearest", "nearest_mode": rounding} for rounding in ROUNDINGS] + [
    {"mode": mode, "antialias": antialias, "exclude_outside": exclude, "cubic_coeff_a": -0.5}
    for mode in ("linear", "cubic")
    for antialias in (0, 1)
    for exclude in (0, 1)
]
# No coordinate is a tie that only rounding errors would decide.
ROI = np.float32([0, 0, 0.13, -0.27, 1, 1, 0.89, 1.21])


def scales(*values):
    return np.float32(values)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
def test_every_mode_in_both_layouts(mode, transform):
    x = sample((2, 9, 8, 11))
    attributes = {**mode, "coordinate_transformation_mode": transform, "extrapolation_value": 7.0}
    for target in [(scales(1, 1, 2, 0.41),), (None, np.int64([2, 9, 1, 22]))]:
        want = run_reference("Resize", x, ROI, *target, **attributes)
        for run in (run_operator, run_channels_last):
            assert_close(run("Resize", x, ROI, *target, **attributes), want, ulps=32)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("axes", [[3, 1], [-4, 2]])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_chosen_axes_and_aspect_ratios(mode, axes, policy):
    inputs = sample((4, 8, 4, 16)), None, None, np.int64([7, 13])
    attributes = {"mode": mode, "axes": axes, "keep_aspect_ratio_policy": policy}
    want = run_reference("Resize", *inputs, **attributes)
    for run in (run_operator, run_channels_last):
        assert_close(run("Resize", *inputs, **attributes), want)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.uint8, np.int32])
@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_other_numbers(mode, dtype):
    inputs = sample((3, 6), dtype), None, scales(2, 4)
    want = run_reference("Resize", *inputs, mode=mode)
    assert_close(run_operator("Resize", *inputs, mode=mode), want, ulps=16)


@pytest.mark.parametrize("dtype", [object, bool, np.int64, np.float32])
def test_nearest_only_moves_elements(dtype):
    x = sample((70, 90), dtype)
    y = run_operator("Resize", x, None, scales(2, 3))
    np.testing.assert_array_equal(y, x.repeat(2, 0).repeat(3, 1), strict=True)


def test_a_scale_means_the_decimal_that_it_stands_for():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = np.arange(10, dtype=np.float32)
    assert len(run_operator("Resize", x, None, scales(0.7), **attributes)) == 7
    assert run_operator("Resize", x, None, scales(0.6), **attributes).tolist() == [0, 1, 3, 5, 6, 8]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_empty_tensors(mode):
    assert run_operator("Resize", sample((0, 3)), None, scales(2, 2), mode=mode).shape == (0, 6)
    assert run_operator("Resize", sample((2, 3)), None, scales(1, 0.1), mode=mode).shape == (2, 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((scales(1, 2, 3),), "3 scales"),
        ((scales(1, 0),), "not positive"),
        ((scales(1, np.nan),), "not positive"),
        ((scales(1, 1e30),), "would have"),
        ((None, np.int64([0, -1])), "cannot be resized to -1"),
        ((None, np.int64([2, 3])), "0 elements cannot be resized to 2"),
    ],
)
def test_bad_targets_are_refused(inputs, message):
    with pytest.raises(ortcore.OrtError, match=message):
        run_operator("Resize", sample((0, 3)), None, *inputs)


@pytest.mark.parametrize("run", [run_operator, run_channels_last])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("batch", [0, 2])
def test_depth_to_space_and_back(batch, mode, run):
    deep = sample((batch, 45, 4, 7))
    if mode == "DCR":
        blocks = deep.reshape(batch, 3, 3, 5, 4, 7).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = deep.reshape(batch, 5, 3, 3, 4, 7).transpose(0, 1, 4, 2, 5, 3)
    wide = blocks.reshape(batch, 5, 12, 21)
    np.testing.assert_array_equal(
        run("DepthToSpace", deep, blocksize=3, mode=mode), wide, strict=True
    )
    np.testing.assert_array_equal(
        run("SpaceToDepth", wide, blocksize=3, mode=mode), deep, strict=True
    )


@pytest.mark.parametrize("op_type", ["DepthToSpace", "SpaceToDepth"])
def test_blocks_must_divide(op_type):
    with pytest.raises(ortcore.OrtError, match="does not divide"):
        run_operator(op_type, sample((1, 6, 4, 3)), blocksize=2)
