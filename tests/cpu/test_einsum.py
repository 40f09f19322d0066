"""Einsum against NumPy's in float64."""

import numpy as np
import pytest

from ortcore.errors import OrtError
from tests.support.cpu import run_operator, sample


def check(equation, shapes):
    operands = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    want = np.einsum(equation, *(x.astype(float) for x in operands))
    got = run_operator("Einsum", *operands, equation=equation)
    assert (got.shape, got.dtype) == (want.shape, np.float32), equation
    np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max(initial=1), err_msg=equation)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 17, 40), (2, 3, 35, 40)]),
        ("bhij,bjhd->bihd", [(2, 3, 17, 35), (2, 35, 3, 40)]),
        ("bhwc,hkc->bhwk", [(3, 5, 5, 9), (5, 4, 9)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i...i", [(3, 2, 4, 3)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
        ("cA", [(2, 3)]),
        (",i->i", [(), (5,)]),
        ("ij,ij->ij", [(1, 3), (2, 1)]),
        ("ij,jk->ik", [(2, 1), (5, 3)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij->i", [(70, 3001)]),
        ("ij->j", [(301, 70)]),
        ("ij->", [(70, 301)]),
    ],
)
def test_forms(equation, shapes):
    check(equation, shapes)


def test_random_equations():
    random = np.random.default_rng(0)
    for _ in range(120):
        sizes = dict(zip("abcde", random.choice([1, 2, 3, 7, 19], 5), strict=True))
        ranks = random.integers(0, 4, random.integers(1, 5))
        terms = ["".join(random.choice(list(sizes), rank)) for rank in ranks]
        used = random.permutation(sorted(set("".join(terms))))
        result = "".join(used[: random.integers(0, len(used) + 1)])
        check(f"{','.join(terms)}->{result}", [[sizes[c] for c in term] for term in terms])


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,ij", "has size 3, but another"),
        ("ii,jk", "has size 3, but another"),
        ("ijk,jk", "2 axes, but its term has 3"),
        ("ij,jk->ii", "repeated or unknown"),
        ("ij", "1 terms for 2 inputs"),
    ],
)
def test_what_does_not_fit_is_refused(equation, message):
    with pytest.raises(OrtError, match=message):
        run_operator("Einsum", sample((2, 3)), sample((3, 4)), equation=equation)
