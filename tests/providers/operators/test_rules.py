"""Shape rules, against NumPy where it has the operator and by hand where it does not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from ortcore_providers import InvalidArgument, Node, Window, shape_rule

DEFAULTS = {"auto_pad": "NOTSET", "group": 1, "allowzero": 0, "axis": 0, "keepdims": 1}
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


def apply(operator, *operands, outputs=1, **attributes):
    """Tuples are shapes, and lists are the values of host operands."""
    node = Node(operator, (), (None,) * outputs, DEFAULTS | attributes)
    arrays = [np.array(x) if isinstance(x, list) else x for x in operands]
    return shape_rule(operator)(node, *arrays)


@given(shapes, shapes)
@pytest.mark.parametrize(("operator", "function"), [("Add", np.add), ("MatMul", np.matmul)])
def test_shapes_combine_or_are_refused_as_in_numpy(operator, function, a, b):
    try:
        want = function(np.empty(a, int), np.empty(b, int)).shape
    except ValueError:
        with pytest.raises(ValueError, match=r"broadcast|inner sizes|scalar"):
            apply(operator, a, b)
    else:
        assert apply(operator, a, b)[0] == [want]


@given(st.integers(0, 6), st.integers(-8, 8), st.integers(-8, 8), st.integers(-3, 3).filter(bool))
def test_a_slice_is_clamped_as_the_specification_says(size, start, end, step):
    first, last = (index + size if index < 0 else index for index in (start, end))
    top, bottom = (size, 0) if step > 0 else (size - 1, -1)
    want = range(min(max(first, 0), top), min(max(last, bottom), top), step)
    assert apply("Slice", (size,), [start], [end], [0], [step]) == ([(len(want),)], (want,))


def test_a_step_that_is_never_taken_cannot_overflow_a_stride():
    (taken,) = apply("Slice", (5,), [2], [2**63 - 1], [0], [2**63 - 1])[1]
    assert (taken.start, len(taken), taken.step) == (2, 1, 1)


@pytest.mark.parametrize(
    ("attributes", "size", "before", "after"),
    [
        ({}, 2, 0, 0),
        ({"auto_pad": "SAME_UPPER"}, 3, 0, 1),
        ({"auto_pad": "SAME_LOWER"}, 3, 1, 0),
        ({"ceil_mode": 1}, 3, 0, 0),
        ({"ceil_mode": 1, "pads": (0, 2)}, 3, 0, 2),  # A fourth would start in the padding.
    ],
)
def test_a_window_has_its_padding_resolved(attributes, size, before, after):
    found, window = apply("MaxPool", (1, 1, 6), kernel_shape=(3,), strides=(2,), **attributes)
    assert found[0] == (1, 1, size)
    assert window == Window((3,), (2,), (1,), (before,), (after,))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("Conv", [(1, 3, 5), (2, 4, 3)], {}, "has 3 channels, but the weight takes 4"),
        ("Conv", [(1, 3, 2), (2, 3, 3)], {}, "window of 3 does not fit"),
        ("Conv", [(1, 3, 5), (2, 3, 3), (3,)], {}, r"bias must have shape \[2\]"),
        ("Conv", [(1, 3, 5), (2, 3, 3)], {"strides": (0,)}, "strides"),
        ("Conv", [(1, 3, 5), (2, 3, 3)], {"pads": (-1, 0)}, "pads"),
        ("Conv", [(1, 3, 5), (2, 3, 3)], {"group": 0}, "0 groups"),
        ("Gemm", [(2, 3), (3, 4), (3,)], {"transA": 0, "transB": 0}, "broadcast"),
        ("Reshape", [(2, 3), [4, -1]], {}, "6 elements cannot take"),
        ("Reshape", [(2, 3), [-1, -1]], {}, "one -1"),
        ("Reshape", [(0, 3), [0, -1]], {}, "could be any size"),
        ("Squeeze", [(2, 1), [0]], {}, "must each have size 1"),
        ("Unsqueeze", [(2,), [0, -3]], {}, "twice"),
        ("Transpose", [(2, 3)], {"perm": (0, 0)}, "not an order"),
        ("Concat", [(2, 3), (2, 4)], {}, "differ only along axis 0"),
        ("Split", [(5,), [2, 2]], {"outputs": 2}, "cannot be split"),
        ("Slice", [(5,), [0], [1], [0], [0]], {}, "step is 0"),
        ("Softmax", [(5,)], {"axis": 1}, "out of range"),
        ("Gather", [(0, 3), (2,)], {}, "no elements"),
        ("Expand", [(3,), [-3]], {}, "negative"),
        ("Pad", [(3,), [-2, -2]], {"mode": "constant"}, "remove more"),
        ("Range", [[0], [5], [0]], {}, "delta is 0"),
        ("BatchNormalization", [(1, 3, 2), (3,), (2,)], {}, "one value for each channel"),
    ],
)
def test_bad_operands_are_refused(operator, operands, attributes, message):
    with pytest.raises(ValueError, match=message):
        apply(operator, *operands, **attributes)


def test_a_geometry_has_names_and_still_unpacks():
    sizes = apply("MatMul", (5, 2, 3), (3, 4))[1]
    assert (sizes.batch, sizes.m, sizes.k, sizes.n) == tuple(sizes) == ((5,), 2, 3, 4)
    (padding,) = apply("Pad", (3,), [1, 2], mode="constant")[1]
    assert (padding.before, padding.after) == tuple(padding) == (1, 2)


def test_a_rule_that_leaves_sizes_open_is_not_offered_to_kernels():
    with pytest.raises(InvalidArgument, match=r"'NonZero'.*rule="):
        shape_rule("NonZero")


def test_asking_for_a_rule_that_is_not_there_gives_the_remedy():
    with pytest.raises(InvalidArgument, match=r"'acme\.Magic'.*rule="):
        shape_rule("acme.Magic")


@pytest.mark.parametrize(
    ("attributes", "size", "before", "after"),
    [
        ({}, 7, 0, 0),
        ({"pads": (1, 2), "output_padding": (1,)}, 5, 1, 2),
        ({"auto_pad": "SAME_UPPER"}, 6, 0, 1),
        ({"output_shape": (4,)}, 4, 2, 1),
    ],
)
def test_a_transposed_window_has_its_padding_resolved(attributes, size, before, after):
    found, window = apply(
        "ConvTranspose", (1, 4, 3), (4, 5, 3), strides=(2,), group=2, **attributes
    )
    assert found == [(1, 10, size)]
    assert (window.before, window.after) == ((before,), (after,))
