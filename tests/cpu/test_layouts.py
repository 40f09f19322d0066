"""A channels-last tensor, which a Transpose from NHWC makes, means the same to every step."""

import numpy as np
import pytest

from tests.support.cpu import assert_close, run_nodes, sample
from tests.support.models import node

NHWC = sample((2, 19, 23, 21))
IMAGE = NHWC.transpose(0, 3, 1, 2)


def run_on_image(op_type, *others, outputs=("y",), **attributes):
    feed = {f"other{i}": other for i, other in enumerate(others)}
    nodes = [
        node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
        node(op_type, ["image", *feed], outputs, **attributes),
    ]
    return run_nodes(nodes, {"x": NHWC, **feed}, outputs, optimize=False)


@pytest.mark.parametrize(
    "shape",
    [(), (23,), (21, 1, 1), (19, 23), (2, 21, 1, 1), (2, 1, 19, 23), IMAGE.shape, (3, 1, 1, 1, 1)],
    ids=str,
)
def test_broadcasting(shape):
    other = sample(shape, seed=1)
    assert_close(run_on_image("Sub", other)[0], IMAGE - other, ulps=0)


@pytest.mark.parametrize("axes", [(1,), (2, 3), (2,), (0, 1), (1, 3), (0, 2, 3)], ids=str)
def test_reductions(axes):
    assert_close(run_on_image("ReduceMax", np.array(axes))[0], IMAGE.max(axes, keepdims=True))


@pytest.mark.parametrize("axis", range(4))
def test_concat_and_split(axis):
    other = sample(IMAGE.shape, seed=1)
    assert_close(run_on_image("Concat", other, axis=axis)[0], np.concatenate([IMAGE, other], axis))
    parts = run_on_image("Split", outputs=["y", "z"], axis=axis, num_outputs=2)
    for got, want in zip(parts, np.array_split(IMAGE, 2, axis), strict=True):
        assert_close(got, want)


def test_steps_that_know_no_layout_and_transposes():
    assert_close(run_on_image("Identity")[0], IMAGE)
    assert_close(run_on_image("Flatten")[0], IMAGE.reshape(2, -1))
    assert_close(run_on_image("Shape")[0], np.array(IMAGE.shape))
    for perm in [(0, 2, 3, 1), (3, 1, 0, 2), (0, 1, 2, 3)]:
        assert_close(run_on_image("Transpose", perm=perm)[0], IMAGE.transpose(perm))
