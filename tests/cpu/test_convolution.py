"""Conv and ConvTranspose against float64 NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import ortcore
from tests.support.cpu import assert_close, run_operator, sample
from tests.support.windows import assert_near, convolve, run_reference

# Groups, and each group's input and output channels: thin, ragged, wide, grouped and depthwise.
CHANNELS = [(1, 1, 1), (1, 3, 13), (1, 37, 70), (1, 16, 64), (3, 5, 18), (4, 1, 2)]
CHANNELS += [(3, 1, 1), (21, 1, 1), (70, 1, 1), (2, 19, 2), (1, 9, 24)]


def random_window(seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 4

    def draw(low, high, count=rank):
        return random.integers(low, high, count, endpoint=True).tolist()

    kernel = draw(1, [7, 4, 3, 2][rank - 1])
    attributes = {"strides": draw(1, 3), "dilations": draw(1, 2), "pads": draw(0, 3, 2 * rank)}
    room = [*draw(0, 3, rank - 1), *draw(0, [200, 40, 12, 2][rank - 1], 1)]
    sizes = [
        (k - 1) * d + 1 + r for k, d, r in zip(kernel, attributes["dilations"], room, strict=True)
    ]
    return 1 + seed % 3 // 2, sizes, kernel, attributes


@pytest.mark.parametrize("seed", range(72))
def test_conv_of_any_geometry(seed):
    batch, sizes, kernel, attributes = random_window(seed)
    group, inputs, outputs = CHANNELS[seed % len(CHANNELS)]
    x, w = (
        sample((batch, group * inputs, *sizes)),
        sample((group * outputs, inputs, *kernel), seed=1),
    )
    bias = sample(len(w), seed=2) if seed % 5 else None
    want = convolve(x, w, bias, group, **attributes)

    for constant in [(), (1,)]:
        got = run_operator("Conv", x, w, bias, group=group, constant=constant, **attributes)
        assert_near(got, want)


@pytest.mark.parametrize("seed", range(72))
def test_conv_transpose_of_any_geometry(seed):
    batch, sizes, kernel, attributes = random_window(seed)
    group, inputs, outputs = CHANNELS[seed % len(CHANNELS)]
    sizes = [size + 3 if len(sizes) < 4 else 2 for size in sizes]
    attributes["pads"] = [pad // (2 if len(sizes) < 4 else 3) for pad in attributes["pads"]]
    attributes["output_padding"] = [seed % stride for stride in attributes["strides"]]
    x, w = (
        sample((batch, group * inputs, *sizes)),
        sample((group * inputs, outputs, *kernel), seed=1),
    )
    bias = sample(group * outputs, seed=2) if seed % 5 else None
    want = run_reference("ConvTranspose", x, w, bias, group=group, **attributes)

    for constant in [(), (1,)]:
        got = run_operator(
            "ConvTranspose", x, w, bias, group=group, constant=constant, **attributes
        )
        assert_near(got, want)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_automatic_padding(op_type, mode):
    x, w = sample((1, 2, 7, 8)), sample((2, 2, 4, 1), seed=1)
    attributes = {"auto_pad": mode, "strides": [1, 2]}
    want = run_reference(op_type, x, w, **attributes)
    assert_near(run_operator(op_type, x, w, **attributes), want)


@pytest.mark.parametrize("shape", [[8, 12], [9, 13], [10, 14], [1, 3, 6, 11]])
def test_an_output_shape_crops_or_extends(shape):
    x, w = sample((1, 2, 4, 6)), sample((2, 3, 3, 3), seed=1)
    attributes = {"output_shape": shape, "strides": [2, 2]}
    want = run_reference("ConvTranspose", x, w, **attributes)
    assert_near(run_operator("ConvTranspose", x, w, **attributes), want)


@pytest.mark.parametrize(("channels", "kernel"), [((600, 250), 1), ((200, 130), 2)])
def test_filters_larger_than_the_cache(channels, kernel):
    x, w = sample((1, channels[1], 17, 19)), sample((*channels, kernel, kernel), seed=1)
    assert_near(run_operator("Conv", x, w, constant=[1]), convolve(x, w))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_other_floats(dtype, constant):
    x, w, bias = sample((2, 4, 6, 5), dtype), sample((6, 2, 3, 2), dtype, 1), sample(6, dtype, 2)
    got = run_operator("Conv", x, w, bias, group=2, pads=[1, 0, 0, 1], constant=constant)
    want = convolve(x, w, bias.astype(np.float64), 2, pads=[1, 0, 0, 1])
    assert_close(got, want, dtype, ulps=16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((0, 2, 5), (3, 2, 2)),
        ((1, 0, 5), (3, 0, 2)),
        ((1, 2, 5), (0, 2, 2)),
        ((1, 2, 0), (3, 2, 2)),
    ],
)
def test_empty_tensors(x, w, dtype):
    x, w, bias = sample(x, dtype), sample(w, dtype), sample(w[0], dtype)
    got = run_operator("Conv", x, w, bias, pads=[1, 2], constant=[1])
    assert_near(got, convolve(x, w, bias, pads=[1, 2]))


@pytest.mark.parametrize("side", [3, 5, 7])
@pytest.mark.parametrize("shape", [(2, 19, 6, 29), (1, 300, 9, 150)])
def test_dense_depthwise_windows(shape, side):
    x, w = sample(shape), sample((shape[1], 1, side, side), seed=1)
    attributes = {"group": shape[1], "pads": [side // 2] * 4}
    assert_near(run_operator("Conv", x, w, **attributes), convolve(x, w, **attributes))


def test_a_nan_reaches_only_its_windows():
    x, w = sample((1, 3, 9, 9)), sample((5, 3, 2, 3), seed=1)
    x[0, 1, 4, 0] = math.nan
    assert_near(run_operator("Conv", x, w, pads=[1] * 4), convolve(x, w, pads=[1] * 4))


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("x", "attributes", "message"),
    [
        ((1, 3, 5, 5), {}, "has 3 channels, but the weight takes 2"),
        ((1, 2, 5), {}, "does not suit an input of rank 3"),
        ((1, 2, 5, 2), {}, "does not fit in axis 3"),
        ((1, 2, 5, 5), {"group": 3}, "cannot form 3 groups"),
        ((1, 2, 5, 5), {"group": 0}, "cannot form 0 groups"),
        ((1, 2, 5, 5), {"strides": [1, 0]}, "strides"),
        ((1, 2, 5, 5), {"dilations": [1]}, "dilations"),
        ((1, 2, 5, 5), {"pads": [0, 0, 2**62, 2**62]}, "pads"),
        ((1, 2, 5, 5), {"kernel_shape": [3, 2]}, "kernel_shape"),
        ((1, 2, 5, 5), {"auto_pad": "SOME"}, "SOME"),
    ],
)
def test_bad_operands_are_refused(x, attributes, message, constant):
    with pytest.raises(ortcore.OrtError, match=message):
        run_operator("Conv", sample(x), sample((4, 2, 3, 3)), constant=constant, **attributes)


def test_a_bias_of_the_wrong_length_is_refused():
    with pytest.raises(ortcore.OrtError, match=r"bias has the shape \[3\]"):
        run_operator("Conv", sample((1, 2, 5)), sample((4, 2, 3)), sample(3))
