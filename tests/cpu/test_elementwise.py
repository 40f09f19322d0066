import numpy as np
import pytest

from tests.support.cpu import NUMBERS, assert_close, run_operator, sample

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
