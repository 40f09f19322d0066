import numpy as np
import pytest

from ortcore_providers import StridedView, merge_axes, strides_of

X = np.arange(24).reshape(2, 3, 4)  # Each element is its own offset.


@pytest.mark.parametrize(
    ("view", "want"),
    [
        (StridedView.transposed(X.shape, (1, 2, 0)), X.transpose(1, 2, 0)),
        (StridedView.sliced(X.shape, [range(1, 2), range(3), range(3, -1, -2)]), X[1:, :, ::-2]),
        (StridedView.part(X.shape, 1, 1, 2), X[:, 1:]),
        (StridedView((2, 3, 4), strides_of((3, 1), (2, 3, 4))), X // 4 % 3),
    ],
)
def test_a_view_walks_the_elements_that_numpy_gives(view, want):
    assert tuple(view.shape) == want.shape
    sizes, strides = zip(*merge_axes(view.shape, view.strides), strict=True)
    offsets = [view.start + np.dot(index, strides).item() for index in np.ndindex(sizes)]
    assert offsets == want.ravel().tolist()


def test_axes_merge_only_if_every_operand_allows_it():
    shape = (2, 1, 3, 4)
    assert merge_axes(shape, strides_of(shape)) == [(24, [1])]
    assert merge_axes(shape, strides_of(shape), strides_of((4,), shape)) == [
        (6, [4, 0]),
        (4, [1, 1]),
    ]
