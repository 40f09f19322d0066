"""What ONNX forbids or leaves open, but onnxruntime runs sensibly, runs on every provider."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import ortcore
from ortcore._loading import load_model
from ortcore.errors import InvalidArgument, InvalidGraph
from tests.support.models import ramp, tensor

pytestmark = pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def build(body, opset, feed, shapes="fixed", **weights):
    """`shapes` is "fixed", "open" for ranks alone, or a shape for each input."""
    imports = f'"": {opset}, ' * bool(opset) + '"ai.onnx.ml": 3'
    proto = onnx.parser.parse_model(
        f"<ir_version: 8, opset_import: [{imports}]> g () => (y) {{ {body} }}"
    )
    for index, (name, x) in enumerate(feed.items()):
        shape = x.shape if shapes == "fixed" else [None] * x.ndim
        shape = shape if isinstance(shapes, str) else shapes[index]
        proto.graph.input.append(tensor(name, shape, helper.np_dtype_to_tensor_dtype(x.dtype)))
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return proto


def on_onnxruntime(proto, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)[0]


@pytest.fixture(params=["CPU", "Reference", "Simulated"])
def run(request):
    providers = [f"{request.param}ExecutionProvider"]
    return lambda proto, feed: ortcore.InferenceSession(proto, None, providers).run(None, feed)[0]


def assert_as_onnxruntime(run, body, opset, feed, **weights):
    want = on_onnxruntime(build(body, opset, feed, "open", **weights), feed)
    for shapes in ("fixed", "open"):
        got = run(build(body, opset, feed, shapes, **weights), feed)
        assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<"]
)
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[7, 2], strides=[7, 2]",
        "kernel_shape=[7, 7], strides=[2, 3]",
        "kernel_shape=[9, 2], strides=[4, 1], pads=[1, 0, 1, 1]",
        "kernel_shape=[4, 2], strides=[3, 1], dilations=[2, 1]",
        "kernel_shape=[7, 2]",
        "kernel_shape=[9, 2], strides=[2, 2], ceil_mode=1",
        'kernel_shape=[7, 2], strides=[2, 2], auto_pad="VALID"',
        'kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER", pads=[0, 0, 0, 0]',
        'kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER", pads=[1, 1, 2, 1]',
        'kernel_shape=[3, 3], auto_pad="VALID", pads=[1, 1, 1, 1]',
    ],
)
def test_pools_with_wide_windows_or_two_kinds_of_padding(run, pool, window):
    assert_as_onnxruntime(run, f"y = {pool}{window}>(x)", 19, {"x": normal(2, 3, 6, 5)})


def test_a_window_that_overhangs_by_two_strides_is_refused(run):
    feed = {"x": ramp(1, 1, 3)}
    with pytest.raises(InvalidArgument, match="window of 7 does not fit"):
        run(build("y = MaxPool<kernel_shape=[7], strides=[2]>(x)", 19, feed, "open"), feed)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "VALID"])
def test_a_convolution_ignores_pads_beside_auto_pad(run, op_type, mode):
    feed, w = {"x": normal(1, 1, 6)}, normal(1, 1, 3)
    plain, padded = (
        build(f'y = {op_type}<strides=[2], auto_pad="{mode}"{pads}>(x, w)', 19, feed, w=w)
        for pads in ("", ", pads=[1, 2]")
    )
    assert_allclose(run(padded, feed), on_onnxruntime(plain, feed), atol=1e-5, strict=True)


@pytest.mark.parametrize("order", ["past, x", "x, past", "past, x, past"])
@pytest.mark.parametrize("shapes", ["fixed", "open", [[1, "p", 9], ["b", "s", "d"]]], ids=str)
def test_concat_ignores_the_sizes_of_a_placeholder(run, order, shapes):
    feed = {"past": normal(1, 0, 9), "x": normal(2, 3, 4)}
    joined = f"Concat<axis=1>({order})"
    assert_array_equal(run(build(f"y = {joined}", 17, feed, shapes), feed), feed["x"], strict=True)
    measured = build(f"t = {joined} y = Shape(t)", 17, feed, shapes)
    assert run(measured, feed).tolist() == [2, 3, 4]


def test_concat_still_refuses_parts_that_do_not_fit(run):
    feed = {"past": normal(0, 2, 4), "x": normal(2, 3, 4)}
    with pytest.raises(InvalidGraph, match="Concat"):
        run(build("y = Concat<axis=1>(past, x)", 17, feed), feed)
    with pytest.raises(InvalidArgument, match="Concat"):
        run(build("y = Concat<axis=1>(past, x)", 17, feed, "open"), feed)


@pytest.mark.parametrize(
    ("shapes", "hint"),
    [
        ([["b", "p", 4], ["b", "s", 4]], [None, None, 4]),
        ([[2, 1, 4], ["b", "s", "d"]], [2, None, 4]),
        ([[2, "p", 4], ["b", "s", "d"]], [None, None, None]),
        ([[7, 0, 9], [2, 3, 4]], [2, 3, 4]),
    ],
)
def test_concat_hints_only_what_holds_with_placeholders(shapes, hint):
    proto = build("y = Concat<axis=1>(a, b)", 17, {"a": ramp(), "b": ramp()}, shapes)
    shape = load_model(proto).graph.outputs[0].shape
    assert [size if isinstance(size, int) else None for size in shape] == hint


@pytest.mark.parametrize(
    "call",
    [
        "Affine<alpha=2.0, beta=-1.0>(x)",
        "Affine(x)",
        "Crop<border=[1, 2, 0, 1]>(x)",
        "Crop<border=[1, 2, 1, 1], scale=[2, 3]>(x)",
        "DynamicSlice(x, one, three)",
        "DynamicSlice(x, one, three, three)",
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)",
        "LayerNormalization(x, row)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
        "MemcpyFromHost(x)",
        "MemcpyToHost(x)",
        "ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "Scale<scale=3.0>(x)",
        "ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "ThresholdedRelu<alpha=0.5>(x)",
    ],
)
def test_withdrawn_and_early_operators(run, call):
    weights = {"one": np.int64([1]), "three": np.int64([3]), "row": normal(5)}
    assert_as_onnxruntime(run, f"y = {call}", 7, {"x": normal(2, 3, 6, 5)}, **weights)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("Crop<border=[1, 1]>(x)", "four margins"),
        ("Crop<border=[1, 1, 0, 0], scale=[4, 4]>(x)", "Crop"),
        ("ScaledTanh(x)", "required attribute"),
        ("Affine<gamma=1.0>(x)", "unknown attribute 'gamma'"),
    ],
)
def test_a_faulty_withdrawn_operator_is_refused(run, call, cause):
    feed = {"x": ramp(1, 1, 4, 4)}
    with pytest.raises((InvalidGraph, InvalidArgument), match=cause):
        run(build(f"y = {call}", 7, feed), feed)


@pytest.mark.parametrize("sizes", [[2, 3, 6, 8], [2, 3, 3, 4]], ids=str)
@pytest.mark.parametrize(
    "mode",
    ['mode="linear"', 'mode="cubic"', 'nearest_mode="ceil"', 'nearest_mode="round_prefer_ceil"'],
)
def test_tensorflows_resize_coordinates(run, mode, sizes):
    body = f'y = Resize<{mode}, coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, e, s)'
    feed = {"x": normal(2, 3, 6, 5)}
    assert_as_onnxruntime(run, body, 11, feed, e=np.float32([]), s=np.int64(sizes))


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize(
    ("call", "operand"),
    [
        (">(x, , k)", np.float32([1, 1, 0.7, 1.7])),
        (">(x, , , k)", np.int64([2, 3, 4, 8])),
        (", axes=[3, 2]>(x, , , k)", np.int64([3, 11])),
    ],
    ids=["scales", "sizes", "axes"],
)
def test_an_empty_nearest_mode_rounds_as_opset_10_did(run, coordinates, call, operand):
    body = f'y = Resize<nearest_mode="", coordinate_transformation_mode="{coordinates}"{call}'
    assert_as_onnxruntime(run, body, 18, {"x": normal(2, 3, 6, 5)}, k=operand)


@pytest.mark.parametrize("call", ["ArgMax", "ArgMin<axis=-1, keepdims=0>"])
def test_the_extreme_of_a_scalar_is_at_index_0(call):
    feed = {"x": np.array(3, np.float32)}
    proto = build(f"y = {call}(x)", 18, feed, [None])
    (got,) = ortcore.InferenceSession(proto).run(None, feed)
    assert_array_equal(got, on_onnxruntime(proto, feed), strict=True)


@pytest.mark.parametrize(
    ("call", "x", "weights"),
    [
        (
            "MaxpoolWithMask<kernel_shape=[4, 2], strides=[2, 1]>(x, m)",
            normal(1, 1, 3, 3),
            {"m": np.ones((1, 1, 3, 3), np.int32)},
        ),
        (
            "DynamicQuantizeMatMul(x, w, s, , b)",
            normal(3, 4),
            {"w": np.int8(9 * normal(4, 3)), "s": np.float32([0.1]), "b": normal(3, 1)},
        ),
    ],
    ids=["a wide window", "a bias of [N, 1]"],
)
def test_microsofts_operators_in_other_forms(call, x, weights):
    proto = build(f"y = com.microsoft.{call}", 18, {"x": x}, **weights)
    proto.opset_import.add(domain="com.microsoft", version=1)
    (got,) = ortcore.InferenceSession(proto).run(None, {"x": x})
    assert_allclose(got, on_onnxruntime(proto, {"x": x}), atol=1e-5, strict=True)


def test_a_model_that_imports_only_the_ml_domain(run):
    body = "t = ai.onnx.ml.Binarizer(x) y = Identity(t)"
    assert_as_onnxruntime(run, body, None, {"x": normal(2, 3)})


@pytest.mark.parametrize(
    ("call", "operand"),
    [
        ("ArgMax<keepdims=2>(k)", normal(2, 3)),
        ("Compress(x, k)", np.array([[True, False, True]])),
        ("ConstantOfShape(k)", np.int64([[3, 2]])),
        ("CumSum(x, k)", np.int64([1])),
        ("Expand(x, k)", np.int64([[2, 1, 3]])),
        ("PRelu(x, k)", normal(1, 2, 3)),
        ("PRelu(x, k)", normal(4, 2, 1)),
        ("ReduceMean(x, k)", np.int64([1, -1])),
        ("Resize(x, , k)", np.float32([[1, 2]])),
        ('Resize<mode="linear", nearest_mode="">(x, , k)', np.float32([1, 2])),
        ("ai.onnx.ml.OneHotEncoder<cats_int64s=[1, 2]>(k)", np.float32([1.5, 2, 0])),
        ("Resize(x, k, k)", np.float32([1, 2])),
        ("ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0], intercepts=[1.0]>(k)", normal(2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operands_and_attributes_in_other_forms_than_onnx_allows(run, call, operand):
    assert_as_onnxruntime(run, f"y = {call}", 18, {"x": normal(2, 3)}, k=operand)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(("name", "want"), [("Sum", -3), ("Mean", -3), ("L2", 3), ("Max", -3)])
def test_a_scalar_is_reduced_along_its_first_or_last_axis(run, name, want, axis):
    feed = {"x": np.float32(-3)}
    got = run(build(f"y = Reduce{name}(x, axes)", 18, feed, axes=np.int64([axis])), feed)
    assert_array_equal(got, np.float32(want), strict=True)
    with pytest.raises(InvalidArgument, match="out of"):
        run(build(f"y = Reduce{name}(x, axes)", 18, feed, axes=np.int64([1])), feed)


def test_squeeze_with_empty_axes_removes_none_as_onnx_says(run):
    feed, none = {"x": ramp(1, 3, 1)}, np.int64([])
    assert run(build("y = Squeeze(x, axes)", 17, feed, axes=none), feed).shape == (1, 3, 1)
    assert run(build("y = Squeeze(x, axes)", 17, {}, axes=none, **feed), {}).shape == (1, 3, 1)
