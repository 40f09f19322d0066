"""MatMul and Gemm, packed and not, fused and not, against NumPy in float64."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from ortcore import OrtError
from tests.support.cpu import cpu_session
from tests.support.graphs import normal, parse
from tests.support.models import model, node, tensor
from tests.support.steps import step_names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def compute(op_type, operands, constant, **attributes):
    """Run one node. If `constant`, all operands but the first are stored in the model."""
    named = dict(zip("abc", operands, strict=False))
    feed = {"a": named.pop("a")} | ({} if constant else named)
    element_type = np_dtype_to_tensor_dtype(operands[0].dtype)
    proto = model(
        [node(op_type, ["a", *named], ["y"], **attributes)],
        [tensor(name, None, element_type) for name in feed],
        [tensor("y", None, element_type)],
        opset=29,
        **(named if constant else {}),
    )
    (y,) = cpu_session(proto).run(None, feed)
    assert y.dtype == operands[0].dtype
    return y


def assert_near(got, want, depth):
    """Summing `depth` products of unit variance makes `depth` roundings of sqrt(depth) each."""
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=5e-7 * (depth + 4))


both_ways = pytest.mark.parametrize("constant", [False, True], ids=["fed", "stored"])

SHAPES = [
    ((1, 1), (1, 1)),
    ((1, 70), (70, 259)),
    ((13, 37), (37, 83)),
    ((301, 5), (5, 17)),
    ((9, 2100), (2100, 66)),
    ((50, 33), (33, 1)),
    ((7,), (7,)),
    ((7,), (7, 65)),
    ((7,), (2, 7, 3)),
    ((2, 3, 40), (40,)),
    ((2, 3, 7, 19), (19, 70)),
    ((7, 19), (3, 19, 70)),
    ((2, 1, 7, 5), (3, 5, 9)),
    ((3, 7, 5), (1, 1, 5, 90)),
    ((0, 5), (5, 70)),
    ((3, 0), (0, 70)),
    ((3, 5), (5, 0)),
    ((0, 3, 5), (1, 5, 2)),
]


@both_ways
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_matmul_broadcasts_as_numpy_does(left, right, dtype, constant):
    a, b = normal(*left, dtype=dtype), normal(*right, seed=1, dtype=dtype)

    y = compute("MatMul", [a, b], constant)

    assert_near(y, np.asarray(a.astype(float) @ b), left[-1])


@both_ways
def test_nan_and_infinity_reach_their_own_row_and_column_only(constant):
    a, b = normal(9, 21), normal(21, 67)
    a[8, 20], a[2, 3], b[0, 66], a[4, 0] = np.nan, -np.inf, np.inf, 0

    assert_near(compute("MatMul", [a, b], constant), np.einsum("ik,kj", a.astype(float), b), 21)


@both_ways
@pytest.mark.parametrize("c_shape", [None, (), (70,), (1, 70), (11, 1), (11, 70)], ids=str)
def test_gemm_honours_every_attribute(c_shape, constant):
    a, b = normal(11, 23), normal(23, 70)
    c = [] if c_shape is None else [np.asarray(normal(*c_shape))]
    for flip_a, flip_b, (alpha, beta) in itertools.product([0, 1], [0, 1], [(1, 1), (0.5, -2)]):
        operands = [a.T.copy() if flip_a else a, b.T.copy() if flip_b else b, *c]
        settings = {"transA": flip_a, "transB": flip_b, "alpha": alpha * 1.0, "beta": beta * 1.0}

        y = compute("Gemm", operands, constant, **settings)

        assert_near(y, alpha * (a.astype(float) @ b) + beta * sum(c), 23)


@both_ways
def test_gemm_takes_vectors_and_batches(constant):
    b, c = normal(6, 70), normal(70)
    for a, flip in [(normal(6), 1), (normal(2, 3, 6), 0), (normal(2, 6, 3), 1)]:
        left = a.swapaxes(-1, -2) if flip and a.ndim > 1 else a
        assert_near(
            compute("Gemm", [a, b, c], constant, transA=flip), left @ b.astype(float) + c, 6
        )


@both_ways
def test_gemm_does_not_read_c_if_beta_is_zero(constant):
    a, b, c = normal(3, 4), normal(4, 70), np.full(70, np.nan, np.float32)

    assert_near(compute("Gemm", [a, b, c], constant, beta=0.0), a.astype(float) @ b, 4)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_matmuls_are_exact_and_wrap(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b, c = (random.integers(limits.min, limits.max, s, dtype) for s in [(5, 9), (9, 70), 70])

    np.testing.assert_array_equal(compute("MatMul", [a, b], False), a @ b)
    np.testing.assert_array_equal(compute("Gemm", [a, b.T.copy(), c], True, transB=1), a @ b + c)
    a, b, c = a % 9, b % 9, c % 9
    scaled = compute("Gemm", [a, b, c], False, alpha=0.5, beta=3.0)
    np.testing.assert_array_equal(scaled, (0.5 * (a @ b) + 3 * c).astype(dtype))


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_summed_in_float32(dtype, constant):
    a, b = np.ones((2, 4096), dtype), np.ones((4096, 70), dtype)  # A half would stall by 2048.

    np.testing.assert_array_equal(compute("MatMul", [a, b], constant), np.full((2, 70), 4096))


@both_ways
@pytest.mark.parametrize(
    ("op_type", "shapes", "message"),
    [
        ("MatMul", [(2, 5), (4, 70)], "B has 4 rows"),
        ("MatMul", [(), (4, 70)], "scalar|shape"),
        ("MatMul", [(2, 1, 4), (3, 4, 5)], "broadcast"),
        ("Gemm", [(2, 4), (4, 70), (3, 70)], "broadcast"),
        ("Gemm", [(1, 4), (4, 70), (3, 70)], "broadcast"),
        ("Gemm", [(4,), (4, 70), (1, 70)], "broadcast"),
    ],
    ids=str,
)
def test_sizes_that_do_not_fit_are_refused(op_type, shapes, message, constant):
    with pytest.raises(OrtError, match=f"{op_type}.*({message})"):
        compute(op_type, [np.zeros(shape, np.float32) for shape in shapes], constant)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "Relu(s)": lambda s: np.maximum(s, 0),
    "LeakyRelu<alpha=0.25>(s)": lambda s: np.where(s < 0, s / 4, s),
    "Clip(s, low, high)": lambda s: np.clip(s, -1, 2),
    "Clip(s, , high)": lambda s: np.minimum(s, 2),
    "Sigmoid(s)": sigmoid,
    "HardSigmoid<alpha=0.25, beta=0.75>(s)": lambda s: np.clip(s / 4 + 0.75, 0, 1),
    "HardSwish(s)": lambda s: s * np.clip(s / 6 + 0.5, 0, 1),
    "Swish<alpha=0.5>(s)": lambda s: s * sigmoid(s / 2),
    "Tanh(s)": np.tanh,
    "Gelu(s)": lambda s: s * (1 + np.vectorize(math.erf)(s / 2**0.5)) / 2,
    'Gelu<approximate="tanh">(s)': lambda s: (
        s * sigmoid((8 / np.pi) ** 0.5 * (s + 0.044715 * s**3))
    ),
}


def check_fusion(text, feed, wanted, steps, **weights):
    """The model gives `wanted` with and without optimisation, and with it runs just `steps`."""
    proto = parse(text, opset=24, **weights)
    for optimize in (False, True):
        outputs = cpu_session(proto, optimize=optimize).run(None, feed)
        for got, want in zip(outputs, wanted, strict=True):
            assert_near(got, want, 37)
    assert step_names(proto) == steps


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_residual_and_activation_join_the_matmul(activation, rows):
    x, r, w, b = normal(1, rows, 37), normal(1, rows, 83), normal(37, 83), normal(83)
    text = f"""(float[1, n, 37] x, float[1, n, 83] r) => (float[1, n, 83] y) {{
        p = MatMul(x, w)  q = Add(b, p)  s = Add(q, r)  y = {activation}
    }}"""
    want = ACTIVATIONS[activation](x.astype(float) @ w + b + r)

    check_fusion(text, {"x": x, "r": r}, [want], ["Linear"], w=w, b=b, low=-1.0, high=2.0)


@pytest.mark.parametrize(
    ("rows", "shape"),
    [
        (5, (1, 1, 70)),
        (5, (1, 5, 1)),
        (5, (1, 1, 1)),
        (5, (3, 5, 70)),
        (1, (2, 4, 70)),
        (5, (0, 5, 70)),
    ],
    ids=str,
)
def test_a_residual_may_turn_out_to_broadcast(rows, shape):
    x, r, w = normal(rows, 37), normal(*shape), normal(37, 70)
    text = """(float[n, 37] x, float[a, b, c] r) => (float[?, ?, ?] y) {
        p = MatMul(x, w)  s = Add(p, r)  y = Relu(s)
    }"""

    check_fusion(text, {"x": x, "r": r}, [np.maximum(x.astype(float) @ w + r, 0)], ["Linear"], w=w)


def test_a_residual_that_is_also_the_input_is_not_overwritten_early():
    x, w = normal(29, 150), normal(150, 150) / 2
    text = """(float[n, 150] x) => (float[m, 150] y) {
        h = Neg(x)  p = MatMul(h, w)  s = Add(p, h)  t = Neg(s)  y = Concat<axis=0>(t, t)
    }"""
    want = np.tile(x.astype(float) @ w + x, (2, 1))

    check_fusion(text, {"x": x}, [want], ["Neg", "Linear", "Neg", "Concat"], w=w)


def test_nothing_is_added_before_an_activation_that_it_follows():
    x, w, b = normal(5, 37), normal(37, 70), normal(70)
    text = "(float[n, 37] x) => (float[n, 70] y) { p = MatMul(x, w)  s = Relu(p)  y = Add(s, b) }"

    check_fusion(
        text, {"x": x}, [np.maximum(x @ w.astype(float), 0) + b], ["Linear", "Add"], w=w, b=b
    )


def test_a_matmul_that_others_read_is_kept_as_it_is():
    x, w = normal(5, 37), normal(37, 70)
    text = "(float[n, 37] x) => (float[n, 70] p, float[n, 70] y) { p = MatMul(x, w)  y = Relu(p) }"
    product = x.astype(float) @ w

    check_fusion(text, {"x": x}, [product, np.maximum(product, 0)], ["Linear", "Relu"], w=w)


def test_transposes_of_the_last_two_axes_are_read_in_place():
    a, b = normal(2, 37, 9), normal(2, 21, 37)
    text = """(float[2, 37, 9] a, float[2, 21, 37] b) => (float[2, 9, 21] y) {
        s = Transpose<perm=[0, 2, 1]>(a)  t = Transpose<perm=[0, 2, 1]>(b)  y = MatMul(s, t)
    }"""

    check_fusion(text, {"a": a, "b": b}, [a.mT.astype(float) @ b.mT], ["MatMul"])
