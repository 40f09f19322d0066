"""The operators that write or reorder elements by index."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.cpu import sample
from tests.support.lowerings import check_lowered, run_lowered

X = sample((3, 4, 2))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
def test_scatter_nd(reduction):
    indices = np.array([[0, -1], [2, 1], [-2, 0] if reduction == "none" else [2, -3]])
    operands = X, indices, sample((3, 2), seed=1)
    check_lowered("ScatterND", *operands, constant=[1], reduction=reduction)


def test_scatter_nd_with_no_updates():
    check_lowered("ScatterND", X, np.zeros((0, 1), np.int64), X[:0], want=X, constant=[1])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 2, 1]), ("circular", [3, 6, 1])])
def test_tensor_scatter(mode, starts):
    check_lowered("TensorScatter", X, sample((3, 2, 2), seed=1), np.array(starts), mode=mode)


@pytest.mark.parametrize(("time_axis", "lengths"), [(0, [3, 1, 2, 0]), (1, [4, 0, 3])])
def test_reverse_sequence(time_axis, lengths):
    want = X.copy()
    for item, length in zip(want.swapaxes(0, 1 - time_axis), lengths, strict=True):
        item[:length] = item[:length][::-1].copy()
    axes = {"time_axis": time_axis, "batch_axis": 1 - time_axis}
    check_lowered("ReverseSequence", X, np.array(lengths), want=want, **axes)


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("ScatterND", [np.array([[0, 4]]), X[0, :1]]),  # As a flat index, it would be in range.
        ("TensorScatter", [X[:, :2], np.array([0, -1, 0])]),
        ("TensorScatter", [X[:, :2], np.array([0, 3, 0])]),
        ("ReverseSequence", [np.array([1, -1, 1, 1])]),
    ],
)
def test_an_index_out_of_range_is_refused(op_type, operands):
    with pytest.raises(InvalidArgument):
        run_lowered(op_type, X, *operands)
