"""The primitives that lowerings end in, and operators that reach the GPU through them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ortcore.errors import InvalidArgument
from ortcore_cuda._kernels import KERNELS
from ortcore_providers import PRIMITIVES
from tests.cuda.support import compute, graph, normal, reference, session
from tests.support.models import node


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def test_every_primitive_has_a_kernel():
    assert set(PRIMITIVES) - set(KERNELS.operators) == {"Reshape", "Shape"}


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((3, 1), 1, 1), ((2, 37, 3), 1, 37), ((2, 700), 1, 5), ((9, 4), 0, 1)]
)
def test_top_k_keeps_ties_in_order_and_counts_nan_as_the_largest(shape, axis, k, largest):
    x = integers(-4, 5, *shape, dtype=np.float32)
    x[x == 4], x[x == 3], x[x == -1] = np.nan, np.inf, -0.0
    ranks = np.nan_to_num(x, nan=9, posinf=8)
    want = np.argsort(-ranks if largest else ranks, axis, stable=True).take(range(k), axis)
    nodes = [node("TopK", ["x", "k"], ["y", "i"], axis=axis, largest=largest)]
    cuda = session(graph(nodes, {"x": x}, k=[k]), enable_cuda_graph=1)
    for _ in range(2):
        values, indices = cuda.run(None, {"x": x})
        assert_array_equal(indices, want)
        assert_array_equal(values, np.take_along_axis(x, want, axis))


@pytest.mark.parametrize(
    ("reduction", "combine"),
    [("none", lambda _, b: b), ("add", np.add), ("mul", np.multiply), ("max", np.maximum)],
)
@pytest.mark.parametrize(("axis", "shape"), [(0, (70, 3)), (1, (4, 1))])
def test_a_scatter_applies_repeated_indices_in_order(reduction, combine, axis, shape):
    x, updates, indices = normal(5, 5), normal(*shape), integers(-5, 5, *shape)
    updates[0, 0], want = np.nan, x.copy()
    for place in np.ndindex(shape):
        target = (indices[place], place[1]) if axis == 0 else (place[0], indices[place])
        want[target] = combine(want[target], updates[place])
    got = compute("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    assert_array_equal(got, want)


@pytest.mark.parametrize("graphs", [0, 1])
def test_a_scatter_out_of_range_is_an_error_that_the_session_survives(graphs):
    feed = {"x": np.float32([0, 0, 0]), "i": np.int64([0, -1]), "u": np.float32([1, 2])}
    nodes = [node("ScatterElements", list(feed), ["y"], name="put")]
    cuda = session(graph(nodes, feed), enable_cuda_graph=graphs)
    for index in (3, -4, 2**63 - 1, -(2**63)):
        with pytest.raises(InvalidArgument, match=f"'put'.* {index},.* 3 elements"):
            cuda.run(None, feed | {"i": np.int64([0, index])})
        assert_array_equal(cuda.run(None, feed)[0], [1, 0, 2])


def test_integer_arithmetic_is_exact():
    bases, exponents = np.int64([3, -2, -1, 1, 2, 0]), np.int64([39, 3, -3, -2, -1, 0])
    assert_array_equal(compute("Pow", bases, exponents), [3**39, -8, -1, 1, 0, 1])
    x, counts = np.uint8([255, 255, 129]), np.uint8([8, 200, 1])
    assert_array_equal(compute("BitShift", x, counts, direction="LEFT"), [0, 0, 2])
    assert_array_equal(compute("BitShift", x, counts, direction="RIGHT"), [0, 0, 64])
    a, b = (integers(-(2**31), 2**31, *s, dtype=np.int32) for s in ((2, 1, 3, 9), (4, 9, 5)))
    assert_array_equal(compute("MatMul", a, b), a @ b)
    x = integers(0, 200, 2, 40, dtype=np.uint8)
    assert_array_equal(compute("ReduceMin", x, np.int64([1]), keepdims=0), x.min(1))


def test_float64_keeps_its_digits():
    x = np.linspace(0.5, 9, 20)
    nodes = [node("Log", ["x"], ["l"]), node("Mod", ["l", "m"], ["y"], fmod=1)]
    (y,) = session(graph(nodes, {"x": x}, m=0.3)).run(None, {"x": x})
    assert_allclose(y, np.fmod(np.log(x), 0.3), atol=1e-14)


BYTES, HALF = integers(0, 256, 1, 2, 4, 4, dtype=np.uint8), np.float32(0.5)
# The run's input, the constant inputs, and the attributes.
LOWERED = {
    "ConvTranspose": (normal(1, 2, 3, 4), [normal(2, 3, 2, 2)], {"strides": [2, 2]}),
    "Resize": (normal(1, 2, 3, 4), [None, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
    "ScatterND": (normal(4, 3), [np.int64([[2], [0], [2]]), normal(3, 3)], {"reduction": "add"}),
    "LSTM": (normal(3, 2, 4), [normal(1, 20, 4), normal(1, 20, 5)], {"hidden_size": 5}),
    "GRU": (normal(3, 2, 4), [normal(1, 15, 4), normal(1, 15, 5)], {"hidden_size": 5}),
    "QuantizeLinear": (normal(3, 4) * 90, [HALF, np.uint8(128)], {}),
    "DequantizeLinear": (BYTES, [HALF, np.uint8(128)], {}),
    "MatMulInteger": (BYTES, [BYTES[0, 0], np.uint8(7), np.uint8(9)], {}),
    "QLinearConv": (
        BYTES,
        [HALF, np.uint8(128), BYTES[..., :1, :2], HALF, np.uint8(99), HALF * 99, np.uint8(128)],
        {},
    ),
}


@pytest.mark.parametrize("op_type", LOWERED)
def test_a_lowered_operator_stays_on_the_gpu(op_type):
    x, constants, attributes = LOWERED[op_type]
    names = ["" if value is None else f"w{index}" for index, value in enumerate(constants)]
    weights = {name: value for name, value in zip(names, constants, strict=True) if name}
    proto = graph([node(op_type, ["x", *names], ["y"], **attributes)], {"x": x}, **weights)
    (want,), cuda = reference(proto, {"x": x}), session(proto, enable_cuda_graph=1)
    for _ in range(2):
        assert_allclose(cuda.run(None, {"x": x})[0], want, rtol=1e-5, atol=1e-5, strict=True)
