"""The lowerings of elementwise operators, against formulas in long double."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.cpu import FLOATS, SPECIALS, sample
from tests.support.lowerings import check_lowered, run_lowered

SIZES = [1e-30, 1e-9, 1e-4, 0.3, 0.49999997, 0.5, 0.9999, 1, 1.0001, 1.5, 2.5, 7, 30, 80, 89, 1e30]
VALUES = [*SPECIALS, *SIZES, *(-size for size in SIZES)]


def softplus(x):
    return np.logaddexp(0, x)


FORMULAS = {
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tanh")},
    **{name: getattr(np, name.lower()) for name in ("Ceil", "Cosh", "Expm1", "Log1p", "Sign")},
    **{name: getattr(np, name.lower()) for name in ("Reciprocal", "Sinh", "Tan")},
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "LeakyRelu": lambda x: np.where(x < 0, np.float32(0.01) * x, x),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Neg": np.negative,
    "Round": np.rint,
    "Sigmoid": lambda x: np.exp(-softplus(-x)),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x: x * np.exp(-softplus(-x)),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operator", FORMULAS)
def test_the_relative_error_is_small_everywhere_and_zeros_keep_their_sign(operator, dtype):
    with np.errstate(all="ignore"):
        x = np.array(VALUES).astype(dtype)
        want = FORMULAS[operator](x.astype(np.float64).astype(np.longdouble))
        want = want.astype(np.float64).astype(dtype).astype(np.float64)
    got = run_lowered(operator, x, shapes="unknown")[0].astype(np.float64)
    limits = ml_dtypes.finfo(dtype)
    np.testing.assert_allclose(got, want, 8 * float(limits.eps), 100 * float(limits.tiny))
    zeros = (x == 0) & (want == 0)
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


@pytest.mark.parametrize("operator", ["Greater", "GreaterOrEqual", "LessOrEqual"])
def test_comparisons_with_nan_are_false(operator):
    x = np.float32([*SPECIALS, 1])
    check_lowered(operator, x[:, None], x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_integers(dtype):
    a, b = sample((3, 4), dtype), sample((4,), dtype, seed=1)
    check_lowered("BitwiseOr", a, b, want=a | b)
    check_lowered("BitwiseNot", a, want=~a)
    check_lowered("Sign", a, want=np.sign(a))


def test_gelu():
    x = np.float32([-30, -3, -1e-5, 0, 0.5, 4, 1e30])
    exact = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    check_lowered("Gelu", x, want=np.float32(exact))
    check_lowered("Gelu", x, approximate="tanh")
