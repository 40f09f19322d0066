import itertools
import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore_providers import InvalidArgument
from tests.support.cpu import FLOATS, INTEGERS, NUMBERS, assert_close, run_operator, sample

BROADCASTS = [
    ((), ()),
    ((37,), (37,)),
    ((5, 19), ()),
    ((1,), (3, 11)),
    ((3, 1, 7), (5, 1)),
    ((2, 3, 1), (2, 1, 9)),
    ((0, 3), (1, 3)),
    ((1, 2, 1, 2, 1, 2, 1, 2, 1, 2), (2, 1, 2, 1, 2, 1, 2, 1, 2, 1)),
    ((3, 131, 67), (131, 1)),
    ((30011,), (30011,)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("shapes", BROADCASTS, ids=str)
def test_operands_broadcast(shapes, dtype):
    a, b = sample(shapes[0], dtype, 1), sample(shapes[1], dtype, 2)
    assert_close(run_operator("Sub", a, b), np.subtract(a, b), ulps=0)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize(
    ("op_type", "oracle"), [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)]
)
def test_arithmetic_takes_every_number(op_type, oracle, dtype):
    a, b = sample((3, 41), dtype, 1, specials=True), sample(41, dtype, 2, specials=True)
    with np.errstate(all="ignore"):
        assert_close(run_operator(op_type, a, b, constant=[1]), oracle(a, b), ulps=0)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize(
    ("op_type", "oracle"),
    [
        ("Min", np.minimum),
        ("Max", np.maximum),
        ("Equal", np.equal),
        ("Less", np.less),
        ("GreaterOrEqual", np.greater_equal),
    ],
)
def test_orderings_treat_nan_as_numpy_does(op_type, oracle, dtype):
    a, b = sample((3, 41), dtype, 1, specials=True), sample(41, dtype, 2, specials=True)
    a[1] = b
    with np.errstate(all="ignore"):
        assert_close(run_operator(op_type, a, b), oracle(a, b), ulps=0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erf = np.vectorize(math.erf, otypes=[float])
UNARY = [
    *[(name, {}, getattr(np, name.lower())) for name in ("Abs", "Sign", "Sqrt", "Reciprocal")],
    *[(name, {}, getattr(np, name.lower())) for name in ("Exp", "Expm1", "Log", "Log1p", "Tanh")],
    *[(name, {}, getattr(np, name.lower())) for name in ("Ceil", "Floor", "Round", "Sin", "Cosh")],
    ("Erf", {}, erf),
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("Sigmoid", {}, sigmoid),
    ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("Swish", {"alpha": 2.0}, lambda x: x * sigmoid(2 * x)),
    ("Gelu", {}, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    ("HardSigmoid", {"alpha": 0.25, "beta": 0.5}, lambda x: np.clip(x / 4 + 0.5, 0, 1)),
    ("LeakyRelu", {"alpha": 0.5}, lambda x: np.where(x < 0, x / 2, x)),
    ("Celu", {"alpha": 2.0}, lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(("op_type", "attributes", "oracle"), UNARY, ids=[u[0] for u in UNARY])
def test_unary_functions(op_type, attributes, oracle, dtype):
    x = sample((7, 29), dtype, specials=True)
    with np.errstate(all="ignore"):
        want = oracle(x.astype(np.float64))
    assert_close(run_operator(op_type, x, **attributes), want, dtype)


@pytest.mark.parametrize("op_type", ["Sin", "Cos", "Floor", "Ceil", "Round"])
def test_float32_functions_at_every_magnitude(op_type):
    x = np.float32([*np.geomspace(1e-30, 1e30, 4001), *np.arange(0, 20_000, 0.25), 2**23 - 0.5])
    x = np.concatenate([x, -x])
    got, want = run_operator(op_type, x), getattr(np, op_type.lower())(x.astype(np.float64))
    assert_close(got, want, np.float32, ulps=2 if op_type in ("Sin", "Cos") else 0)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(dtype):
    lowest = np.iinfo(dtype).min
    a, b = np.array([lowest, -7, 7], dtype), np.array([-1, 2, -2], dtype)
    assert run_operator("Div", a, b).tolist() == [lowest, -3, -3]
    assert run_operator("Mod", a, b).tolist() == [0, 1, -1]
    assert run_operator("Mod", a, b, fmod=1).tolist() == [0, -1, 1]
    for op_type in ("Div", "Mod"):
        with pytest.raises(InvalidArgument, match=r"'tested'.*divided by zero"):
            run_operator(op_type, np.ones(50_000, dtype), np.zeros(50_000, dtype))


def test_integer_powers_are_exact():
    bases, exponents = np.array([3, -1, 2, -3]), np.array([39, -3, -1, 3], np.int32)
    assert run_operator("Pow", bases, exponents).tolist() == [3**39, -1, 0, -27]


@pytest.mark.parametrize("exponent", [np.float32(2), np.int64(3), np.float32(0.5)])
def test_float_powers(exponent):
    x = sample(67, specials=True)
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.float64), np.full(67, exponent, np.float64))
    assert_close(run_operator("Pow", x, exponent), want, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, object])
@pytest.mark.parametrize("shapes", list(itertools.product([(3, 17), (3, 1)], repeat=3)), ids=str)
def test_where_broadcasts_each_operand(shapes, dtype):
    mask, a, b = sample(shapes[0], bool), sample(shapes[1], dtype, 1), sample(shapes[2], dtype, 2)
    assert_close(run_operator("Where", mask, a, b), np.where(mask, a, b), ulps=0)


def test_any_non_zero_byte_is_true():
    odd = np.array([2, 0, 255], np.uint8).view(bool)
    assert run_operator("And", odd, np.array(True)).view(np.uint8).tolist() == [1, 0, 1]
    assert run_operator("Equal", odd, np.array(True)).tolist() == [True, False, True]
    assert run_operator("Cast", odd, to=TensorProto.INT32).tolist() == [1, 0, 1]


def cast(x, dtype):
    return run_operator("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@pytest.mark.parametrize("source", [*NUMBERS, bool])
def test_casts_between_all_numbers(source):
    for target in [*NUMBERS, bool]:
        x = sample(37, source)
        x = np.abs(x * 30).astype(source) if source in FLOATS else x
        with np.errstate(all="ignore"):
            assert_close(cast(x, target), x.astype(target), ulps=0)


@pytest.mark.parametrize("half", FLOATS[2:])
def test_every_half_float_widens_exactly_and_ties_round_to_even(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([wide, ties, np.nextafter(ties, 0), np.float32([65519, 65520, 1e9])])
        assert_close(cast(every, np.float32), wide, ulps=0)
        assert_close(cast(near, half), near.astype(half), ulps=0)


def test_float64_is_rounded_to_float16_only_once():
    assert cast(np.array([1 + 2**-11 + 2**-40]), np.float16).tolist() == [1 + 2**-10]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_beyond_an_integer_type_saturate(dtype):
    limits = np.iinfo(dtype)
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -0.9], np.float32)
    assert cast(x, dtype).tolist() == [0, limits.max, limits.min, limits.max, 0]


def test_casts_to_and_from_strings():
    assert cast(np.float32([0.1, -np.inf, np.nan]), object).tolist() == ["0.1", "-INF", "NaN"]
    assert cast(np.array([str(2**62 + 1), "-3.5"], object), np.int64).tolist() == [2**62 + 1, -3]
    with pytest.raises(InvalidArgument, match=r"'tested'.*string\[1\].*'seven'"):
        cast(np.array(["seven"], object), np.float32)
