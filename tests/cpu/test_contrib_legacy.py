"""The small com.microsoft operators of old files, against onnxruntime."""

import numpy as np
import onnx
import pytest

from ortcore.errors import InvalidArgument
from tests.support.contrib import assert_as_onnxruntime, normal, ours, reseed, theirs
from tests.support.cpu import cpu_session, sample
from tests.support.models import model, node, tensor

setup_function = reseed
fed_or_constant = pytest.mark.parametrize("constant", [(), (1,)], ids=["fed", "constant"])


@fed_or_constant
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("axis", [0, 2, -1, -3])
def test_expand_dims(axis, dtype, constant):
    assert_as_onnxruntime("ExpandDims", sample((2, 3), dtype), np.int32(axis), constant=constant)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_gather_nd(dtype):
    assert_as_onnxruntime("GatherND", normal(2, 3, 4), dtype([[[1, -1]], [[0, 2]]]))


@fed_or_constant
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
@pytest.mark.parametrize("pads", [[1, 2, 0, -1], [[0, 1, 2, 0]]], ids=str)
def test_pad(pads, mode, constant):
    for value in (None, np.float32([7])):
        inputs = normal(3, 4), np.int64(pads), value
        assert_as_onnxruntime("Pad", *inputs, mode=mode, constant=constant)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int64])
@pytest.mark.parametrize("bounds", [(1, 5), ([9], [2], [-3]), (4, 1, 2)], ids=str)
def test_range(bounds, dtype):
    assert_as_onnxruntime("Range", *map(dtype, bounds))


def test_unique_keeps_the_order_of_first_appearance():
    assert_as_onnxruntime("Unique", np.float32([2, 1, 1, 3, 4, 3]), outputs=range(3))


def test_trilu_and_grid_sample():
    assert_as_onnxruntime("Trilu", normal(2, 3, 4), np.int64(1), upper=0)
    for settings in [{}, {"mode": "bicubic"}, {"mode": "nearest", "padding_mode": "border"}]:
        assert_as_onnxruntime("GridSample", normal(2, 3, 4, 5), normal(2, 6, 7, 2), **settings)


def test_sums_of_shorts_wrap_at_32_bits():
    a, b = sample((2, 3, 40), np.int16), sample((40, 5), np.int16, 1)
    assert_as_onnxruntime("MatMulInteger16", a, b, tolerance=0)
    a, b = a.view(np.uint16), b.view(np.uint16)
    want = (a.astype(np.int64) @ b).astype(np.uint32)
    np.testing.assert_array_equal(ours("MatMulInteger16", a, b)[0], want, strict=True)


@pytest.mark.parametrize("constant", [(), (1, 2, 3)])
@pytest.mark.parametrize(
    ("pads", "settings"),
    [
        ([1, 2], {}),
        ([1, 0, 2, 1], {"strides": [2, 3], "output_padding": [1, 1], "dilations": [1, 2]}),
        ([1, 0, 2, 1], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_transposed_convolution_with_dynamic_pads(pads, settings, constant):
    rank = len(pads) // 2
    inputs = normal(2, 3, *[5] * rank), normal(3, 4, *[3] * rank), np.int64(pads), normal(4)
    assert_as_onnxruntime("ConvTransposeWithDynamicPads", *inputs, constant=constant, **settings)


BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.8, 0.7, 0.2], [-0.3, 0.4, 0.9, 1.4], [2, 2, 3, np.nan]])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(1, 1), (3, 7), (9, 1)], ids=str)
def test_crop_and_resize(size, mode):
    inputs = normal(2, 3, 5, 6), BOXES, np.int32([0, 1, 1, 0]), np.int32(size)
    assert_as_onnxruntime("CropAndResize", *inputs, mode=mode, extrapolation_value=9.0)


@pytest.mark.parametrize(
    ("items", "size", "message"),
    [
        ([0, 1, -1, 0], [2, 2], "index -1 is out of range"),
        ([0, 1], [2, 2], "rois of"),
        ([0, 0, 0, 0], [2, 0], "two positive sizes"),
    ],
)
def test_crops_that_do_not_fit_are_refused(items, size, message):
    with pytest.raises(InvalidArgument, match=message):
        ours("CropAndResize", normal(2, 3, 5, 6), BOXES, np.int32(items), np.int32(size))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_max_pool_with_mask(rank, padding):
    mask = np.int32(normal(1, 1, *[6] * rank) > -0.5)
    mask.flat[0] = 0
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "auto_pad": padding}
    if padding == "NOTSET":
        window["pads"] = [1] * rank + [2] * rank
    assert_as_onnxruntime("MaxpoolWithMask", normal(2, 3, *[6] * rank), mask, **window)


def test_each_image_is_pooled_with_its_own_mask():
    x, mask = normal(2, 3, 4, 4), np.int32(normal(2, 1, 4, 4) > -0.5)
    (got,) = ours("MaxpoolWithMask", x, mask, kernel_shape=[2, 2])
    for item in ([0], [1]):
        (want,) = theirs("MaxpoolWithMask", x[item], mask[item], kernel_shape=[2, 2])
        np.testing.assert_array_equal(got[item], want)


def test_word_embeddings():
    words = np.int32([[1, 2, 3, 4, 5], [4, 0, 0, 0, 0], [2, 5, 1, 3, 0], [0, 0, 0, 0, 0]])
    layers = normal(7, 1, 3, 4) / 3, normal(7), normal(6, 4)
    assert_as_onnxruntime("WordConvEmbedding", words[:3], *layers)
    assert not ours("WordConvEmbedding", words, *layers)[0][3].any()
    with pytest.raises(InvalidArgument, match="from 0 to 5"):
        ours("WordConvEmbedding", -words, *layers)


def test_one_value_may_be_two_operands():
    def run(op_type, names, **feed):
        kind = onnx.helper.np_dtype_to_tensor_dtype
        inputs = [tensor(name, x.shape, kind(x.dtype)) for name, x in feed.items()]
        nodes = [node(op_type, list(names), ["y"], domain="com.microsoft")]
        proto = model(nodes, inputs, [onnx.helper.make_empty_tensor_value_info("y")])
        proto.opset_import.add(domain="com.microsoft", version=1)
        return cpu_session(proto).run(None, feed)[0]

    assert run("Range", "aad", a=np.array(1, np.int64), d=np.array(5, np.int64)).size == 0
    x = np.int16([[1, 2], [3, 4]])
    np.testing.assert_array_equal(run("MatMulInteger16", "xx", x=x), x @ x)
