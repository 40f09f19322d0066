import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortcore_providers import InvalidArgument, OrtError
from tests.support.cpu import assert_close, run_operator, sample

WIDTHS = [np.uint8, np.float16, np.float32, np.int64, np.complex128, object]
HUGE = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def assert_same(got, want):
    assert_close(got, want, ulps=0)


@pytest.mark.parametrize("dtype", [*WIDTHS, ml_dtypes.int4])
@pytest.mark.parametrize("perm", list(itertools.permutations(range(3))), ids=str)
def test_transpose(perm, dtype):
    x = sample((5, 37, 70), dtype)
    assert_same(run_operator("Transpose", x, perm=perm), x.transpose(perm))


bounds = st.integers(-9, 9) | st.sampled_from([HUGE, -HUGE - 1])


@given(st.lists(st.tuples(st.integers(0, 6), bounds, bounds, bounds), min_size=1, max_size=3))
def test_slice(axes):
    sizes, starts, ends, steps = zip(*axes, strict=True)
    steps = [step or 1 for step in steps]
    x = sample(sizes)
    # ONNX clamps a start before the first element to it, where Python gives nothing.
    clamped = [max(start, -size) for start, size in zip(starts, sizes, strict=True)]
    want = x[tuple(map(slice, clamped, ends, steps))]
    assert_same(run_operator("Slice", x, ints(*starts), ints(*ends), None, ints(*steps)), want)


pads = st.integers(-2, 11)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@given(st.lists(st.tuples(st.integers(1, 4), pads, pads), min_size=1, max_size=3))
def test_pad_crops_and_then_pads(mode, axes):
    x = sample([size - min(front, 0) - min(back, 0) for size, front, back in axes])
    kept = x[tuple(slice(-min(front, 0), -min(front, 0) + size) for size, front, _ in axes)]
    want = np.pad(kept, [(max(front, 0), max(back, 0)) for _, front, back in axes], mode)
    _, fronts, backs = zip(*axes, strict=True)
    assert_same(run_operator("Pad", x, ints(*fronts, *backs), mode=mode), want)


def test_strings_are_padded_with_empty_ones():
    assert run_operator("Pad", np.array(["é"], object), ints(1, 1)).tolist() == ["", "é", ""]


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_split_concat_and_gather(axis, dtype):
    x = sample((7, 7, 307), dtype)
    sizes = [2, 0, x.shape[axis] - 2]
    parts = run_operator("Split", x, ints(*sizes), outputs=3, axis=axis)
    for got, want in zip(parts, np.split(x, [2, 2], axis), strict=True):
        assert_same(got, want)
    assert_same(run_operator("Concat", *parts, axis=axis, constant=[0]), x)
    for indices in (np.int32([[0, -1, 3], [6, 6, -7]]), np.int64(2), ints()):
        assert_same(run_operator("Gather", x, indices, axis=axis), x.take(indices, axis))


@pytest.mark.parametrize("shape", [(3, 1, 5), (0, 1, 5), (40, 1, 301)], ids=str)
def test_expand_tile_and_trilu(shape):
    x = sample(shape)
    wide = np.broadcast_to(x, (2, shape[0], 4, shape[2]))
    assert_same(run_operator("Expand", x, ints(2, 1, 4, 1)), wide)
    assert_same(run_operator("Tile", x, ints(2, 3, 2)), np.tile(x, (2, 3, 2)))
    assert_same(run_operator("Trilu", wide, np.int64(-1)), np.triu(wide, -1))
    assert_same(run_operator("Trilu", wide, np.int64(HUGE), upper=0), wide)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("reduction", "ufunc"), [("add", np.add), ("max", np.maximum)])
def test_elements_are_gathered_and_scattered(axis, reduction, ufunc):
    x, updates = sample((6, 50, 70), np.int32), sample((5, 49, 33), np.int32, 1)
    indices = np.random.default_rng(0).integers(-6, 6, updates.shape)
    places = list(np.indices(indices.shape))
    places[axis] = indices
    assert_same(run_operator("GatherElements", x, indices, axis=axis), x[tuple(places)])
    got = run_operator("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    ufunc.at(x, tuple(places), updates)
    assert_same(got, x)


def test_range_spans_all_of_int64():
    got = run_operator("Range", np.int64(-HUGE), np.int64(HUGE), np.int64(2**62))
    assert got.tolist() == list(range(-HUGE, HUGE, 2**62))


X = sample((2, 3))
REFUSED = [
    ("Gather", [X, ints(2)], "index 2 is out of range"),
    ("Gather", [X, ints(-HUGE - 1)], "out of range"),
    ("Gather", [X[:0], ints(0)], "out of range"),
    ("GatherElements", [X, np.zeros((1, 4), np.int64)], "do not fit"),
    ("GatherND", [X, ints(0, 0, 0)], "do not fit"),
    ("GatherND", [X, ints(0, 3)], "index 3"),
    ("ScatterND", [X, ints(5), X[0]], "index 5"),
    ("ScatterND", [X, ints(0), X], r"updates have the shape \[2, 3\], not \[3\]"),
    ("Reshape", [X, ints(4, -1)], r"cannot be reshaped to \[4, -1\]"),
    ("Reshape", [X, ints(2**62, 4, 6)], "overflows"),
    ("Squeeze", [X, ints(0)], "has size 2"),
    ("Unsqueeze", [X, ints(1, -3)], "repeat"),
    ("Slice", [X, ints(0), ints(1), ints(2)], "axis 2"),
    ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], "zero"),
    ("Expand", [X, ints(2, 2)], "do not broadcast"),
    ("Expand", [X, ints(-1, 1, 1)], "negative"),
    ("Tile", [X, ints(HUGE, 1)], "overflows"),
    ("Pad", [X, ints(HUGE, 0, HUGE, 0)], "overflows"),
    ("Pad", [X, ints(-3, 0, 0, 0)], "crop more"),
    ("ConstantOfShape", [ints(2**40, 2**40)], "overflows"),
    ("Range", [np.int64(0), np.int64(1), np.int64(0)], "zero"),
    ("Range", [np.float32(0), np.float32(np.inf), np.float32(1)], "overflows"),
]


@pytest.mark.parametrize(("op_type", "inputs", "reason"), REFUSED)
def test_bad_operands_are_refused_by_name(op_type, inputs, reason):
    with pytest.raises(InvalidArgument, match=f"{op_type} node 'tested' .inputs: .*{reason}"):
        run_operator(op_type, *inputs)


def test_an_output_too_large_for_memory_is_an_error():
    with pytest.raises(OrtError, match="'tested'"):
        run_operator("ConstantOfShape", ints(2**50))
