"""ONNX's Attention and its kin, beyond the small shapes of the node tests."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ortcore
from tests.support.contrib import assert_all_close, normal, reseed
from tests.support.cpu import run_operator
from tests.support.models import node

setup_function = reseed


def assert_as_reference(op_type, *inputs, outputs=1, **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    oracle = ReferenceEvaluator(
        node(op_type, names, [f"y{i}" for i in range(outputs)], **attributes)
    )
    want = oracle.run(None, {name: x for name, x in zip(names, inputs, strict=True) if name})
    got = run_operator(op_type, *inputs, outputs=outputs, **attributes)
    assert_all_close([got] if outputs == 1 else got, want)


OPTIONS = [
    {},
    {"is_causal": 1},
    {"is_causal": 1, "left_window_size": 20},
    {"left_window_size": 3, "right_window_size": 7},
    {"right_window_size": 2**62},
    {"softcap": 2.0, "is_causal": 1},
]


@pytest.mark.parametrize("attributes", OPTIONS, ids=str)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("cache", ["past", "padded"])
def test_attention(cache, queries, attributes):
    mask = normal(3, 1, queries, 140) > -1
    mask[1, 0, 0] = False
    fresh = queries if cache == "past" else 150
    inputs = [normal(3, 4, queries, 20), normal(3, 2, fresh, 20), normal(3, 2, fresh, 9), mask]
    if cache == "past":
        inputs += [normal(3, 2, 150 - queries, 20), normal(3, 2, 150 - queries, 9)]
    else:
        inputs += [None, None, np.int64([150, 31, 0])]
    assert_as_reference("Attention", *inputs, outputs=3 if cache == "past" else 1, **attributes)


@pytest.mark.parametrize("queries", [1, 5])
def test_a_nan_is_not_taken_for_a_masked_row(queries):
    q = normal(1, 1, queries, 8)
    q[0, 0, 0, 0] = np.nan
    y = run_operator("Attention", q, normal(1, 1, 6, 8), normal(1, 1, 6, 8), is_causal=1)
    assert np.isnan(y[0, 0]).all(-1).tolist() == [True] + [False] * (queries - 1)


def test_a_circular_cache_wraps():
    inputs = normal(2, 3, 5, 4), normal(2, 3, 4, 4), np.int64([3, 11])
    assert_as_reference("TensorScatter", *inputs, mode="circular")


@pytest.mark.parametrize(
    ("op_type", "shapes", "last", "message"),
    [
        ("Attention", [(1, 3, 2, 4), (1, 2, 2, 4)], normal(1, 2, 2, 4), "do not fit"),
        ("Attention", [(1, 1, 2, 4)] * 3, normal(2, 3), "does not fit 2 keys"),
        ("Attention", [(1, 1, 2, 4)] * 3 + [None] * 3, np.int64([3]), "holds 3"),
        ("TensorScatter", [(1, 4, 2), (1, 2, 2)], np.int64([3]), "from position 3"),
        ("RotaryEmbedding", [(1, 1, 2, 4), (5, 2), (5, 2)], np.int64([[0, -1]]), "position -1"),
    ],
)
def test_operands_that_do_not_fit_are_refused(op_type, shapes, last, message):
    with pytest.raises(ortcore.OrtError, match=message):
        run_operator(op_type, *(shape and normal(*shape) for shape in shapes), last)
