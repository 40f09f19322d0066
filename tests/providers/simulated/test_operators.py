"""The simulated device's kernels and the shape rules under them, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper

import ortcore
from tests.support.models import model, node, tensor

RANDOM = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def check(op_type, *inputs, outputs=1, tolerance=1e-5, **attributes):
    """Every operand is fed at run time, so that nothing can be folded away."""
    feed = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = [f"y{i}" for i in range(outputs)]
    operands = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    declared = [
        tensor(k, x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)) for k, x in feed.items()
    ]
    proto = model(
        [node(op_type, operands, names, **attributes)],
        declared,
        [helper.make_empty_tensor_value_info(name) for name in names],
        opset=23,
    ).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(proto, options).run(None, feed)

    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.disable_reference_fallback", "1")
    session = ortcore.InferenceSession(proto, options, providers=["SimulatedExecutionProvider"])
    for got, want in zip(session.run(None, feed), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


SPECIAL = np.array([-30, -2.5, -1.5, -0.0, 1e-3, 0.5, 3, 30], np.float32)
UNARY = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsNaN LeakyRelu Log LogSoftmax"
UNARY += " Neg Reciprocal Relu Round Sigmoid Sign Sin Softmax Softplus Sqrt Tanh"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow Sub Sum"


@pytest.mark.parametrize("op_type", UNARY.split())
def test_unary_operators(op_type):
    check(op_type, SPECIAL)


@pytest.mark.parametrize("op_type", BINARY.split())
def test_binary_operators_broadcast(op_type):
    check(op_type, floats(2, 1, 3), floats(4, 1))


@pytest.mark.parametrize("name", ["L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"])
@pytest.mark.parametrize(("axes", "keepdims"), [(None, 1), (ints(-1, 0), 0), (ints(), 0)])
def test_reductions(name, axes, keepdims):
    check(f"Reduce{name}", floats(2, 3, 4), axes, keepdims=keepdims)


CASES = [
    ("ArgMax", [np.float32([[1, 3, 3], [2, 2, 0]])], {"axis": -1, "select_last_index": 1}),
    ("ArgMin", [floats(3, 4)], {"keepdims": 0}),
    ("BatchNormalization", [floats(2, 3, 4), floats(3), floats(3), floats(3), floats(3) ** 2], {}),
    ("Cast", [SPECIAL], {"to": 6}),
    ("Cast", [SPECIAL], {"to": 9}),
    ("Clip", [SPECIAL, None, np.array(1, np.float32)], {}),
    ("Concat", [floats(2, 0), floats(2, 3), floats(2, 1)], {"axis": -1}),
    ("ConstantOfShape", [ints(2, 3)], {"value": helper.make_tensor("v", 7, [1], [5])}),
    ("CumSum", [floats(3, 4), np.array(-1)], {"exclusive": 1, "reverse": 1}),
    ("Div", [ints(7, -7, 7, -7), ints(2, 2, -2, -2)], {}),
    ("Expand", [floats(3, 1), ints(2, 1, 4)], {}),
    ("Flatten", [floats(2, 3, 4)], {"axis": -1}),
    ("Gather", [floats(3, 4), np.array([[0, -1], [2, 1]], np.int32)], {"axis": 1}),
    ("GatherElements", [floats(3, 4), np.array([[0, -1], [2, 1]])], {"axis": 1}),
    ("Gelu", [SPECIAL], {"approximate": "tanh"}),
    ("Gemm", [floats(3, 2), floats(4, 3), floats(4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("Gemm", [floats(2, 3), floats(3, 4), floats(2, 1)], {"beta": -2.0}),
    ("GlobalAveragePool", [floats(2, 3, 4, 5)], {}),
    ("GlobalMaxPool", [floats(2, 3, 4)], {}),
    ("GroupNormalization", [floats(2, 4, 3), floats(4), floats(4)], {"num_groups": 2}),
    ("InstanceNormalization", [floats(2, 3, 4, 2), floats(3), floats(3)], {}),
    ("LayerNormalization", [floats(2, 3, 4), floats(3, 4)], {"axis": 1, "outputs": 3}),
    ("MatMul", [floats(2, 1, 3, 4), floats(5, 4, 2)], {}),
    ("MatMul", [floats(4), floats(2, 4, 3)], {}),
    ("MatMul", [floats(2, 0), floats(0, 3)], {}),
    ("PRelu", [floats(2, 3, 4), floats(3, 1)], {}),
    ("RMSNormalization", [floats(2, 3, 4), floats(4)], {}),
    ("Range", [np.array(10), np.array(-3), np.array(-4)], {}),
    ("Slice", [floats(4, 5), ints(-1, 1), ints(-99, 2**62), ints(1, 0), ints(-2, 2)], {}),
    ("Softmax", [floats(3, 4, dtype=np.float16)], {"axis": 0, "tolerance": 1e-3}),
    ("Split", [floats(2, 7)], {"axis": 1, "num_outputs": 3, "outputs": 3}),
    ("Split", [floats(3, 2), ints(0, 3)], {"outputs": 2}),
    ("Tile", [floats(2, 3), ints(2, 2)], {}),
    ("Transpose", [floats(2, 3, 4)], {}),
    ("Trilu", [floats(2, 3, 4), np.array(-1)], {"upper": 0}),
    ("Where", [floats(2, 1) > 0, floats(3), floats(2, 3)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_operators_with_attributes(op_type, inputs, attributes):
    check(op_type, *inputs, **attributes)


@st.composite
def windows(draw):
    """The spatial sizes of an input, and attributes whose window fits in it."""
    rank = draw(st.integers(1, 3))

    def numbers(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel = numbers(2, 3)
    attributes = {"kernel_shape": kernel, "strides": numbers(1, 2)}
    if auto_pad := draw(st.sampled_from([None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])):
        return numbers(5, 8), attributes | {"auto_pad": auto_pad}
    return numbers(5, 8), attributes | {"pads": numbers(0, 1, 2 * rank), "dilations": numbers(1, 2)}


@given(windows(), st.integers(1, 3), st.booleans())
def test_convolutions(window, groups, biased):
    sizes, attributes = window
    w = floats(2 * groups, 2, *attributes["kernel_shape"])
    bias = floats(2 * groups) if biased else None
    check("Conv", floats(2, 2 * groups, *sizes), w, bias, group=groups, **attributes)


@given(windows(), st.sampled_from(["MaxPool", "AveragePool"]), st.booleans(), st.booleans())
def test_pools(window, op_type, ceil_mode, count_padding):
    sizes, attributes = window
    if op_type == "AveragePool" and not ceil_mode:
        attributes["count_include_pad"] = int(count_padding)
    check(op_type, floats(1, 2, *sizes), ceil_mode=int(ceil_mode), **attributes)


@given(
    st.sampled_from(["constant", "edge", "reflect", "wrap"]),
    st.lists(st.integers(-1, 2), min_size=4, max_size=4),
)
def test_padding_and_cropping(mode, pads):
    check("Pad", floats(5, 2, 6), ints(*pads), np.array(7, np.float32), ints(0, -1), mode=mode)


@given(
    st.sampled_from(["nearest", "linear"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.sampled_from([0.25, 0.5, 1, 2, 4]),
    st.booleans(),
)
def test_resizing(mode, transformation, rounding, scale, by_size):
    # onnxruntime finds these coordinates in float32, and so breaks ties at random.
    assume((mode, transformation) != ("nearest", "align_corners"))
    scales, sizes = np.float32([1, 1, scale, 2]), ints(1, 2, 4 * scale, 6)
    check(
        "Resize",
        *(floats(1, 2, 4, 3), None, *((None, sizes) if by_size else (scales,))),
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=rounding,
    )
