"""Resize, the samplers, and the operators that crop or assemble images."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.cpu import sample
from tests.support.lowerings import check_lowered, run_lowered, why_not_lowered

X = sample((2, 2, 5, 6))
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]


@pytest.mark.parametrize("transform", [*TRANSFORMS, "asymmetric"])
@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=lambda settings: settings["mode"],
)
def test_resize_to_sizes(transform, settings):
    settings = {**settings, "axes": [3, 2], "coordinate_transformation_mode": transform}
    check_lowered("Resize", X[:1], None, None, np.array([3, 10]), shapes=["symbolic"], **settings)


@pytest.mark.parametrize("constant", [(), (2,)])
@pytest.mark.parametrize("scale", [2, 0.7])
def test_resize_by_scales(scale, constant):
    x, scales = sample((1, 9)), np.float32([1, scale])
    exact = (np.arange(int(9 * scale)) + 0.5) / scale - 0.5
    want = np.interp(exact, np.arange(9), x[0])[None].astype(np.float32)
    check_lowered("Resize", x, None, scales, want=want, ulps=32, constant=constant, mode="linear")


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio(policy):
    sizes = np.array([7, 4])
    check_lowered("Resize", X[:1], None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy=policy)


def test_resize_crops_and_extrapolates():
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    operands = X[0, 0], np.float32([0.25, -0.5, 1.0, 0.75]), None, np.array([1, 4])
    check_lowered("Resize", *operands, mode="linear", **settings)


def test_resize_loses_no_precision_far_along_an_axis():
    x = sample((1, 100_003))
    want = np.interp((np.arange(70_001) + 0.5) * 100_003 / 70_001 - 0.5, np.arange(100_003), x[0])
    operands, want = (x, None, None, np.array([1, 70_001])), want[None].astype(np.float32)
    check_lowered("Resize", *operands, want=want, mode="linear", shapes=["fixed"])


def test_a_nan_stays_in_its_own_image():
    x = np.float32([[1, 3], [np.nan, np.inf], [5, 5]])
    operands = x, None, None, np.array([3, 3])
    want = np.float32([[1, 2, 3], [np.nan, np.nan, np.inf], [5, 5, 5]])
    check_lowered("Resize", *operands, want=want, mode="linear")


def test_resized_integers_are_rounded_and_saturated():
    x, scales = np.uint8([0, 0, 255, 255]), np.float32([2])
    check_lowered("Resize", x, None, scales, mode="cubic", shapes=["fixed"])


def test_resize_of_an_empty_batch():
    operands = X[:0], None, np.float32([1, 1, 2, 2])
    check_lowered("Resize", *operands, want=np.zeros((0, 2, 10, 12), np.float32), mode="linear")


@pytest.mark.parametrize("target", [(np.float32([0]),), (None, np.array([-1]))])
def test_resize_refuses_a_bad_target(target):
    with pytest.raises(InvalidArgument):
        run_lowered("Resize", sample((4,)), None, *target)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("padding", "corners"), [("zeros", 0), ("border", 1), ("reflection", 0)])
def test_grid_sample(mode, padding, corners):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    grid = sample((2, 3, 2, 2), seed=1).clip(-0.99 if mode == "cubic" else -9, 0.99)
    check_lowered("GridSample", X, grid, ulps=64, shapes=["symbolic"], **settings)


def test_grid_sample_gives_zero_outside_whatever_the_pixels_are():
    x, grid = np.full((1, 1, 3), np.inf, np.float32), np.float32([[[9], [np.nan], [-1e30]]])
    check_lowered("GridSample", x, grid, want=np.zeros((1, 1, 3), np.float32))


@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(corners):
    check_lowered("AffineGrid", sample((2, 3, 4)), np.array([2, 1, 2, 3, 4]), align_corners=corners)


@pytest.mark.parametrize(
    ("mode", "transform"), [("avg", "half_pixel"), ("max", "output_half_pixel")]
)
def test_roi_align(mode, transform):
    boxes = np.float32([[0, 1, 8, 7], [-6, 3, 20, 4.5]])
    settings = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 0.5}
    settings |= {"mode": mode, "coordinate_transformation_mode": transform}
    check_lowered("RoiAlign", X, boxes, np.array([1, 0]), ulps=32, **settings)


def test_roi_align_declines_samples_that_grow_with_the_boxes():
    assert "outgrow" in why_not_lowered("RoiAlign", X, np.float32([[0, 0, 1, 1]]), np.array([0]))


def test_center_crop_pad():
    check_lowered("CenterCropPad", X, np.array([2, 9]), axes=[-2, 3])


def test_col2im():
    settings = {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    check_lowered("Col2Im", sample((2, 12, 6)), np.array([4, 6]), np.array([2, 3]), **settings)


def test_max_unpool():
    x, indices = sample((1, 2, 1, 2)), np.array([1, 6, 12, 11]).reshape(1, 2, 1, 2)
    check_lowered("MaxUnpool", x, indices, kernel_shape=[2, 2], strides=[2, 2])
