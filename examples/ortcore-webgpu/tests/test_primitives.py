"""What the kernels make up for in WGSL: wide and narrow integers, exact remainders, and sorts."""

import numpy as np
import onnx
import pytest

import ortcore
from ortcore.testing import assert_runs_on
from ortcore_providers import InvalidArgument

NAME = "WebGpuExecutionProvider"
RANDOM = np.random.default_rng(0)


def run(operator, *arrays, outputs=1, **attributes):
    inputs, results = list("abc"[: len(arrays)]), list("yz"[:outputs])
    helper = onnx.helper
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(inputs, arrays, strict=True)
    ]
    node = helper.make_node(operator, inputs, results, **attributes)
    untyped = [helper.make_empty_tensor_value_info(name) for name in results]
    model = helper.make_model(helper.make_graph([node], "g", declared, untyped))
    session = ortcore.InferenceSession(model, providers=[NAME])
    assert_runs_on(session, NAME)
    found = session.run(None, dict(zip(inputs, arrays, strict=True)))
    return found[0] if outputs == 1 else found


def integers(dtype, count=501):
    """Of every magnitude, with the type's ends first."""
    limits = np.iinfo(dtype)
    x = RANDOM.integers(limits.min, limits.max, count, dtype, endpoint=True)
    x >>= RANDOM.integers(0, limits.bits, count, dtype)
    x[:2] = limits.min, limits.max
    return x


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int8, np.uint16])
def test_integer_arithmetic_is_exact_over_the_whole_range(dtype):
    a, b = integers(dtype), np.roll(integers(dtype), 1)
    b[b == 0] = 3
    expected = {"Sub": a - b, "Mul": a * b, "Mod": a % b, "Div": (a - np.fmod(a, b)) // b}
    for operator, want in (expected | {"Less": a < b}).items():
        np.testing.assert_array_equal(run(operator, a, b), want, operator, strict=True)


def test_shifts_cross_the_two_words():
    a, count = integers(np.int64, 700), np.arange(700) % 70
    np.testing.assert_array_equal(run("BitShift", a, count, direction="LEFT"), a << count)
    np.testing.assert_array_equal(run("BitShift", a, count, direction="RIGHT"), a >> count)


def test_a_large_float_is_cast_to_int64_exactly():
    x = (integers(np.int64) // 2).astype(np.float32) + np.float32(0.75)
    np.testing.assert_array_equal(run("Cast", x, to=onnx.TensorProto.INT64), x.astype(np.int64))


def test_an_integer_divisor_of_zero_is_an_error():
    with pytest.raises(InvalidArgument, match="divisor of zero"):
        run("Div", np.array([4, 5]), np.array([2, 0]))


def test_a_float_remainder_is_exact_for_a_huge_quotient():
    a, b = np.float32(RANDOM.standard_normal((2, 500)) * 10 ** RANDOM.uniform(-20, 30, (2, 500)))
    np.testing.assert_array_equal(run("Mod", a, b, fmod=1), np.fmod(a, b))


@pytest.mark.parametrize("operator", ["Atan", "Log"])
def test_functions_keep_their_digits(operator):
    x = np.float32([*np.geomspace(1e-30, 1e30, 999), *np.linspace(0.01, 3, 999), 0, np.inf, -1])
    with np.errstate(all="ignore"):
        want = {"Atan": np.arctan, "Log": np.log}[operator](np.float64(x))
    np.testing.assert_allclose(run(operator, x), want, rtol=3e-6)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable_and_counts_nan_as_largest(largest):
    x = np.float32(RANDOM.integers(0, 300, (2, 1037, 3)))
    x[:, ::400] = np.nan
    keys = np.nan_to_num(x, nan=np.inf)
    order = np.argsort(-keys if largest else keys, 1, kind="stable")[:, :1036]
    values, indices = run("TopK", x, np.array([1036]), outputs=2, axis=1, largest=largest)
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


def test_rows_longer_than_lavapipes_loops():
    x, indices = RANDOM.integers(-(2**40), 2**40, 70001), RANDOM.integers(-9, 9, 70001)
    sums = np.zeros(9, np.int64)
    scattered = run("ScatterElements", sums, indices, x, reduction="add")
    np.add.at(sums, indices, x)
    np.testing.assert_array_equal(scattered, sums)
    np.testing.assert_array_equal(run("CumSum", x, np.array(0)), x.cumsum())
    assert run("ArgMax", x) == x.argmax()


def test_a_scatter_out_of_range_is_an_error():
    with pytest.raises(InvalidArgument, match="outside -3 to 2"):
        run("ScatterElements", np.zeros(3, bool), np.array([2**32]), np.ones(1, bool))
