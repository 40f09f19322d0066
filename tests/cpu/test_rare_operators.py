"""Forms that ONNX's node tests leave out, against onnxruntime or NumPy."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from ortcore.errors import InvalidArgument
from tests.support.cpu import NUMBERS, cpu_session, run_operator, sample
from tests.support.models import model, node, ramp, tensor


def single(op_type, inputs, outputs=1, **attributes):
    feed = {f"x{index}": np.asarray(each) for index, each in enumerate(inputs)}
    declared = [
        tensor(k, v.shape, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()
    ]
    names = [f"y{index}" for index in range(outputs)]
    results = [helper.make_empty_tensor_value_info(name) for name in names]
    return model([node(op_type, list(feed), names, **attributes)], declared, results, 21), feed


IMAGE = sample((2, 4, 7, 9))
BOXES = np.abs(sample((2, 40, 4))) * 5
ROIS = np.array([[0, 1, 5, 4], [-3, 2.2, 12, 6.5], [4, 4, 4.2, 4.1]], np.float32)
REPEATS = sample((4, 3), np.uint8).astype(np.int64) % 2
WINDOW = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]}

CASES = [
    *(
        ("GridSample", [IMAGE, 1.5 * sample((2, 3, 5, 2), seed=1)], 1, attributes)
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for align in (0, 1)
        # There onnxruntime pads the point as well as its taps, unlike PyTorch, which ONNX follows.
        if mode != "cubic" or padding != "border"
        for attributes in [{"mode": mode, "padding_mode": padding, "align_corners": align}]
    ),
    *(
        ("GridSample", [sample((2, 9, *sizes)), sample((2, *points), seed=1)], 1, {"mode": mode})
        for sizes, points in [((5, 6), (40, 31, 2)), ((3, 4, 5), (4, 5, 6, 3))]
        for mode in ("nearest", "linear")
    ),
    *(
        ("RoiAlign", [IMAGE, ROIS, [1, 0, 1]], 1, {"output_height": 2, "output_width": 3, **more})
        for more in (
            {"spatial_scale": 0.8},
            {"mode": "max", "sampling_ratio": 2},
            {"mode": "max", "sampling_ratio": 7},
            {"mode": "max"},
            {"coordinate_transformation_mode": "output_half_pixel"},
        )
    ),
    ("MaxRoiPool", [IMAGE, np.c_[np.float32([1, 0, 1]), ROIS]], 1, {"pooled_shape": [2, 3]}),
    ("NonMaxSuppression", [BOXES, sample((2, 3, 40)), [9], np.float32([0.3])], 1, {}),
    (
        "NonMaxSuppression",
        [BOXES, sample((2, 1, 40)), [99], np.float32([0.1]), np.float32([0])],
        1,
        {"center_point_box": 1},
    ),
    (
        "NonMaxSuppression",
        [BOXES * np.float32([1, 1, -1, -1]), sample((2, 1, 40)), [99], np.float32([0.1])],
        1,
        {"center_point_box": 1},
    ),
    ("Col2Im", [sample((2, 12, 32)), [7, 9], [3, 2]], 1, WINDOW),
    (
        "DeformConv",
        [IMAGE, sample((6, 2, 3, 2)), 2 * sample((2, 24, 4, 8)), ramp(6), sample((2, 12, 4, 8))],
        1,
        {"group": 2, "offset_group": 2, **WINDOW},
    ),
    ("LRN", [IMAGE], 1, {"size": 3, "alpha": 0.5}),
    ("LpNormalization", [IMAGE * (IMAGE > 1)], 1, {"p": 1, "axis": 1}),
    ("Einsum", [IMAGE, sample((4, 9, 5))], 1, {"equation": "b...ij, ...jk -> b...ki"}),
    ("Unique", [REPEATS], 4, {"axis": 0, "sorted": 0}),
    ("Unique", [np.array(["b", "a", "b"], object)], 4, {}),
    ("Compress", [ramp(2, 3), [True, False, True, True]], 1, {"axis": -1}),
    ("Compress", [np.array([["a", "é"], ["b", ""]], object), [False, True, True]], 1, {}),
    ("NonZero", [np.float32([[[0, np.nan], [-0.0, 2]], [[1e-30, 0], [0, -1]]])], 1, {}),
    ("NonZero", [np.array([[0, 256], [0, 0]])], 1, {}),
    ("EyeLike", [ramp(3, 4)], 1, {"k": -1, "dtype": 7}),
    ("Equal", [np.array([["é"], [""]], object), np.array(["é", "è", ""], object)], 1, {}),
    ("OneHot", [np.float32([1, -3, 3]), np.float32([3]), np.float32([2, 5])], 1, {"axis": 0}),
    ("OneHot", [[[0, -1], [7, 2]], [3], np.float32([2, 5])], 1, {"axis": 1}),
    ("ReverseSequence", [ramp(3, 4, 2), [4, 1, 2]], 1, {"batch_axis": 0, "time_axis": 1}),
    ("STFT", [sample((2, 50, 1)), 7, ramp(16) / 16], 1, {}),
    ("DFT", [sample((2, 5, 3, 2)), 8, 1], 1, {"inverse": 1}),
    ("MelWeightMatrix", [20, 64, 16000, np.float32(50), np.float32(7000)], 1, {}),
]


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes"), CASES, ids=[c[0] for c in CASES]
)
def test_as_onnxruntime(op_type, inputs, outputs, attributes):
    proto, feed = single(op_type, inputs, outputs, **attributes)
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    for got, want in zip(cpu_session(proto).run(None, feed), wanted, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-4, 1e-4, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", NUMBERS, ids=lambda each: each.__name__)
@pytest.mark.parametrize(("k", "largest"), [(0, 1), (2, 1), (2, 0), (30, 1), (50, 0)])
def test_top_k_is_a_stable_sort(dtype, k, largest):
    x = sample((3, 25, 2), dtype, specials=True).repeat(2, 1)
    ranks = np.unique(x.astype(np.longdouble), return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, 1, "stable")[:, :k]

    values, indices = run_operator("TopK", x, [k], outputs=2, axis=1, largest=largest)

    np.testing.assert_array_equal(indices, order, strict=True)
    assert values.tobytes() == np.take_along_axis(x, order, 1).tobytes()


def test_seeded_draws_repeat_across_sessions_but_not_across_runs():
    proto, _ = single("RandomNormal", [], shape=[20_000], mean=3.0, scale=2.0, seed=1.5)
    first, second = cpu_session(proto), cpu_session(proto)
    (draws,) = first.run(None, {})

    np.testing.assert_array_equal(second.run(None, {})[0], draws)
    assert not np.array_equal(first.run(None, {})[0], draws)
    np.testing.assert_allclose([draws.mean(), draws.std()], [3, 2], atol=0.06)


def test_draws_follow_their_distributions():
    chances = np.full(20_000, 0.25, np.float32)
    uniform = run_operator("RandomUniformLike", chances, low=-1.0, high=3.0, seed=1.0)
    classes = run_operator(
        "Multinomial", np.log(np.float32([[1, 3]])), sample_size=20_000, seed=1.0
    )
    y, kept = run_operator("Dropout", chances, chances[0], True, outputs=2, seed=1)

    assert -1 <= uniform.min() < -0.99 < 2.99 < uniform.max() < 3
    means = [run_operator("Bernoulli", chances, seed=1.0).mean(), classes.mean(), kept.mean()]
    np.testing.assert_allclose(means, [0.25, 0.75, 0.75], atol=0.015)
    np.testing.assert_allclose(y, kept / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("TopK", [ramp(3), [4]], {"outputs": 2}, "k is 4"),
        ("ReverseSequence", [ramp(2, 2), [3, 1]], {}, "index 3"),
        ("RoiAlign", [IMAGE, ROIS[:1], [-1]], {}, "batch index -1"),
        ("RoiAlign", [IMAGE, ROIS[:1] * 1e30, [0]], {}, "samples on a side"),
        ("GridSample", [IMAGE, sample((2, 3, 3, 3))], {}, "takes a grid"),
        ("NonMaxSuppression", [BOXES, sample((2, 3, 41))], {}, "takes boxes"),
        ("NonMaxSuppression", [BOXES, sample((2, 3, 40))], {"center_point_box": 2}, "0 or 1"),
        ("RoiAlign", [IMAGE, ROIS[:1], [0]], {"sampling_ratio": -1}, "sampling_ratio is -1"),
        ("Einsum", [ramp(*[1] * 13)], {"equation": "..."}, "13 axes, where 12 is the most"),
        ("MaxUnpool", [ramp(1, 1, 1), [[[9]]]], {"kernel_shape": [2]}, "index 9"),
        ("OneHot", [[0], 0, [0, 1]], {}, "positive depth"),
        ("STFT", [sample((1, 8, 1)), 0], {}, "the step is 0"),
    ],
)
def test_bad_operands_are_refused(op_type, inputs, attributes, message):
    with pytest.raises(InvalidArgument, match=f"'tested'.*{message}"):
        run_operator(op_type, *inputs, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_points_that_are_far_away_or_nan_sample_zeros(mode):
    grid = np.float32([np.nan, 0, 1e30, 0, 0, -np.inf]).reshape(1, 1, 3, 2)
    assert not run_operator("GridSample", IMAGE[:1], grid, mode=mode).any()
