"""Our kernels at sizes that take each of their paths. `ortcore check` has the small cases."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore.errors import InvalidArgument
from ortcore_cuda import _compiler
from ortcore_cuda._kernels.formulas import _ON_FLOATS
from tests.cuda.support import (
    ON_STANDINS,
    assert_close,
    compute,
    counting,
    graph,
    normal,
    reference,
    session,
)
from tests.support.models import node

# Rows for a thread, a warp and a block; the last are strided.
ROWS = [((5, 7), 1), ((9, 70), 1), ((3, 700), 1), ((300, 3), 0)]


def ints(*values):
    return np.array(values, np.int64)


def assert_matches_reference(nodes, feed, **weights):
    proto = graph(nodes, feed, **weights)
    for got, want in zip(session(proto).run(None, feed), reference(proto, feed), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, 1e-5)


@pytest.mark.parametrize(("shape", "axis"), ROWS)
def test_row_kernels_match_numpy(shape, axis):
    x = normal(*shape)
    powers = np.exp(x.astype(np.float64))
    assert_close(compute("Softmax", x, axis=axis), powers / powers.sum(axis, keepdims=True))
    assert_close(compute("ReduceSum", x, ints(axis), keepdims=0), x.sum(axis, np.float64))
    assert_array_equal(compute("ArgMax", x, axis=axis, keepdims=0), x.argmax(axis))


@pytest.mark.parametrize("length", [7, 70, 700])
def test_layer_norm_keeps_its_digits_beside_a_large_offset(length):
    x, scale = normal(3, length) + 1000, normal(length)
    centred = x - x.mean(1, np.float64, keepdims=True)
    want = centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + 1e-5) * scale
    assert_close(compute("LayerNormalization", x, scale), want)


CASES = {
    "Transpose": ([normal(3, 4, 50)], {"perm": [2, 0, 1]}),
    "Slice": ([normal(9, 50), ints(7, 1), ints(0, 99), ints(0, 1), ints(-2, 3)], {}),
    "Concat": ([normal(2, 3), normal(2, 0), normal(2, 400)], {"axis": 1}),
    "Tile": ([normal(2, 3), ints(2, 3)], {}),
    "Pad": ([normal(4, 5), ints(1, 2, 3, 0), np.float32(7)], {}),
    "Gather": ([normal(3, 9, 4), ints(-9, 8, 2)], {"axis": 1}),
    "GatherElements": ([normal(3, 4), ints(2, -1, 0).reshape(3, 1)], {"axis": 1}),
    "Trilu": ([normal(2, 4, 5), np.int64(1)], {"upper": 0}),
    "Range": ([np.float32(1), np.float32(9), np.float32(0.5)], {}),
    "CumSum": ([normal(3, 9), np.int64(1)], {"reverse": 1, "exclusive": 1}),
    "LogSoftmax": ([normal(2, 300)], {}),
    "ReduceMax": ([ints(*range(-80, 0)).reshape(2, 40), ints(1)], {}),
    "GroupNormalization": ([normal(2, 4, 9), normal(4), normal(4, seed=1)], {"num_groups": 2}),
    "AveragePool": ([normal(2, 3, 7, 6)], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    "Mod": ([ints(7, -7, 7, -7), ints(3, 3, -3, -3)], {}),
    "MatMul": ([normal(2, 1, 3, 4), normal(5, 4, 6)], {}),
    "Gemm": ([normal(4, 3), normal(5, 4), normal(3, 1)], {"transA": 1, "transB": 1, "beta": 2.0}),
    "Conv": ([normal(2, 4, 9), normal(6, 2, 3), normal(6)], {"group": 2, "pads": [0, 2]}),
}


@pytest.mark.parametrize("op_type", CASES)
def test_an_operator_matches_the_reference(op_type):
    inputs, attributes = CASES[op_type]
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    assert_matches_reference([node(op_type, list(feed), ["y"], **attributes)], feed)


def test_a_slope_may_stretch_prelus_input():
    feed = {"x": np.float32([[-1, 2, -3]]), "slope": np.float32([[2], [3]])}
    assert_matches_reference([node("PRelu", list(feed), ["y"])], feed)


def test_every_float_formula_compiles_and_matches_in_a_chain():
    binary = {"Add", "Div", "Mod", "Mul", "Pow", "PRelu", "Sub"}
    names = sorted(set(_ON_FLOATS) - {"GeluTanh", "IsNaN", "Swish"})
    nodes = [node("Add", ["x", "z"], ["large"])]
    for name in names:
        inputs = ["large" if name == "Acosh" else "x", *["z"] * (name in binary)]
        nodes.append(node(name, inputs, [name]))
    for index, start in enumerate(range(0, len(names), 10)):
        nodes.append(node("Sum", names[start : start + 10], [f"sum{index}"]))
    nodes.append(node("Concat", [f"sum{i}" for i in range(index + 1)], ["y"], axis=0))
    x = np.linspace(0.1, 0.9, 300, dtype=np.float32)
    assert_matches_reference(nodes, {"x": x, "z": x[::-1] + 1})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_to_16_bits_is_to_nearest_even(dtype):
    ties = 1 + np.arange(2048, dtype=np.float32) / 2048
    x = np.concatenate([ties, normal(500) * 1e-6, np.float32([np.inf, -np.inf, np.nan, -0.0])])
    got = compute("Cast", x, to=10 if dtype is np.float16 else 16)
    assert_array_equal(got.astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "length", "size", "cudnn_version", "on_cudnn"),
    [("float32", 35, 40, 91500, 0), ("float16", 128, 8, 91500, 1), ("float16", 128, 8, 91200, 0)],
)
def test_attention_matches_numpy(dtype, length, size, cudnn_version, on_cudnn, monkeypatch):
    monkeypatch.setenv("STANDIN_CUDNN_VERSION", str(cudnn_version))
    feed = {name: normal(1, 2, length, size, dtype=dtype, seed=ord(name)) for name in "qkv"}
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["s"]),
        node("Softmax", ["s"], ["w"]),
        node("MatMul", ["w", "v"], ["y"]),
    ]
    q, k, v = (x.astype(np.float64) for x in feed.values())
    powers = np.exp(q @ k.mT)
    cuda = session(graph(nodes, feed))
    assert_close(cuda.run(None, feed)[0], powers / powers.sum(-1, keepdims=True) @ v)
    if ON_STANDINS:
        with counting("cuDNN attention", "cuLaunchKernel") as launches:
            cuda.run(None, feed)
        assert launches == [on_cudnn, 1 - on_cudnn]


def test_a_residual_that_broadcasts_is_not_given_to_the_library():
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "r"], ["y"])]
    assert_matches_reference(nodes, {"x": normal(3, 4), "r": normal(2, 3, 1)}, w=normal(4, 5))


@pytest.mark.parametrize("graphs", [0, 1])
@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_an_index_out_of_range_is_an_error_that_the_session_survives(graphs, index):
    table, nodes = normal(5, 3), [node("Gather", ["w", "i"], ["y"], name="lookup")]
    cuda = session(graph(nodes, {"i": ints(0)}, w=table), enable_cuda_graph=graphs)
    for _ in range(2):
        with pytest.raises(InvalidArgument, match=f"'lookup'.* {index},.* 5 elements"):
            cuda.run(None, {"i": ints(0, index)})
        assert_array_equal(cuda.run(None, {"i": ints(4, -5)})[0], table[[4, 0]])


def test_dividing_an_integer_by_zero_is_an_error():
    with pytest.raises(InvalidArgument, match="by zero"):
        compute("Div", ints(1, 2), ints(1, 0))


def test_no_text_or_number_of_a_model_reaches_a_kernel(monkeypatch):
    sources, load = [], _compiler.Functions.load
    monkeypatch.setattr(
        _compiler.Functions, "load", lambda *given: sources.append(given[1]) or load(*given)
    )
    name = '*/ #error "MARKER"\n{0}'
    nodes = [
        node("Elu", [name], [name * 2], name=name, alpha=0.8125),
        node("Neg", [name * 2], ["y"]),
    ]
    assert_matches_reference(nodes, {name: normal(9)})
    (source,) = sources
    assert "MARKER" not in source
    assert "8125" not in source
