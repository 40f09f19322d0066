"""The fast paths of exported decoders, against the plain operators and onnxruntime."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from tests.support.cpu import cpu_session
from tests.support.graphs import normal, parse, run_onnxruntime
from tests.support.models import relative_error
from tests.support.steps import step_names

LAYER = """(float[b,s,6,10] q, float[b,s,2,10] k, float[b,2,s,10] v, float[b,2,p,10] past_k,
    float[b,2,p,10] past_v, float[?,1,s,10] cos, float[?,1,s,10] sin, float[b,1,s,?] masks)
    => (float[?,?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v) {{
    {rotate_q} {rotate_k}
    all_k = Concat<axis=2>(past_k, k_turned)  all_v = Concat<axis=2>(past_v, v)
    {repeat_k} {repeat_v}
    keys = Shape<start=2, end=3>(k_repeated)  mask = Slice(masks, i0, keys, i3)
    kt = Transpose<perm=[0, 1, 3, 2]>(k_repeated)  p = MatMul(q_turned, kt)
    m = Add(p, mask)  w = Softmax(m)  y = MatMul(w, v_repeated)
}}"""
ROTATE = """X_t = Transpose<perm=[0, 2, 1, 3]>(X)
    X_a = Slice(X_t, i0, i5, i3)  X_b = Slice(X_t, i5, end, i3)  X_n = Neg(X_b)
    X_h = Concat<axis=-1>(X_n, X_a)  X_c = Mul(X_t, cos)  X_s = Mul(sin, X_h)
    X_turned = Add(X_c, X_s)"""
REPEAT = """X_batch = Shape<end=1>(all_X)  X_tokens = Shape<start=2, end=3>(all_X)
    X_wide = Concat<axis=0>(X_batch, i2, i3, X_tokens, i10)
    X_kept = Equal(X_wide, unknown)  X_sizes = Where(X_kept, ones, X_wide)
    X_lifted = Unsqueeze(all_X, i2)  X_expanded = Expand(X_lifted, X_sizes)
    X_merged = Concat<axis=0>(X_batch, i6, X_tokens, i10)
    X_repeated = Reshape(X_expanded, X_merged)"""


def layer(rotate=ROTATE, repeat=REPEAT):
    parts = {f"rotate_{x}": rotate.replace("X", x) for x in "qk"}
    parts |= {f"repeat_{x}": repeat.replace("X", x) for x in "kv"}
    numbers = {f"i{n}": np.int64([n]) for n in (0, 1, 2, 3, 4, 5, 6, 10)}
    lists = {"end": np.int64([2**63 - 1]), "unknown": np.full(5, -1), "ones": np.full(5, 1)}
    return parse(LAYER.format(**parts), **numbers, **lists)


def layer_feed(batch, tokens, past, angles):
    shapes = {"q": (batch, tokens, 6, 10), "k": (batch, tokens, 2, 10), "v": (batch, 2, tokens, 10)}
    shapes |= dict.fromkeys(["past_k", "past_v"], (batch, 2, past, 10))
    shapes |= dict.fromkeys(["cos", "sin"], (angles, 1, tokens, 10))
    shapes["masks"] = (batch, 1, tokens, past + tokens + 2)
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def check(proto, *sizes):
    feed = layer_feed(*sizes)
    for optimize in (False, True):
        got = cpu_session(proto, optimize=optimize).run(None, feed)
        assert max(map(relative_error, got, run_onnxruntime(proto, feed))) < 2e-6


@pytest.mark.parametrize(
    "sizes", [(1, 1, 70, 1), (3, 1, 5, 3), (2, 67, 0, 1), (2, 4, 9, 2)], ids=str
)
def test_a_layer_rotates_and_shares_its_heads_in_place(sizes):
    steps = Counter(step_names(layer()))
    assert (steps["RotateHalves"], steps["FusedAttention"]) == (2, 1)
    assert not steps.keys() & {"Expand", "Transpose", "Neg"}
    check(layer(), *sizes)


@pytest.mark.parametrize(
    "edits",
    [
        {"i5": "i4"},
        {"(X_n, X_a)": "(X_a, X_n)"},
        {"Neg(X_b)": "Neg(X_a)"},
        {"Slice(X_t, i5, end, i3)": "Slice(X_t, i1, i6, i3)"},
    ],
    ids=str,
)
def test_what_only_resembles_a_rotation_is_left_alone(edits):
    proto = layer(rotate=ROTATE.replace(*next(iter(edits.items()))))
    assert "RotateHalves" not in step_names(proto)
    check(proto, 2, 3, 4, 1)


def test_heads_that_repeat_in_another_order_are_left_alone():
    proto = layer(repeat=REPEAT.replace("i2, i3", "i3, i2").replace("(all_X, i2)", "(all_X, i1)"))
    assert "Expand" in step_names(proto)
    check(proto, 2, 3, 4, 1)


def narrowed(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def product(weights, transposed):
    text = f"""(float[?,?] x, float[?,?] r) => (float[?,?] y) {{
        p = Gemm<transB={transposed}>(x, w, b)  s = Add(p, r)  y = Relu(s)
    }}"""
    stored = np.ascontiguousarray(weights.T) if transposed else weights
    return parse(text, w=stored, b=normal(weights.shape[1]))


def weight_nbytes(session):
    return sum(weight.nbytes for weight in session.explain().weights)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("depth", "columns"), [(1301, 77), (67, 1003), (700, 144)])
def test_weights_that_fit_bfloat16_take_half_the_bytes_and_lose_nothing(depth, columns, transposed):
    weights = narrowed(normal(depth, columns))
    proto = product(weights, transposed)
    fast, plain = cpu_session(proto), cpu_session(proto, optimize=False)
    assert weight_nbytes(fast) < 0.55 * weight_nbytes(plain)
    for rows in (0, 1, 3, 4, 7, 301):
        feed = {"x": normal(rows, depth), "r": normal(rows, columns)}
        want = np.maximum(feed["x"].astype(float) @ weights + normal(columns) + feed["r"], 0)
        np.testing.assert_allclose(fast.run(None, feed)[0], want, rtol=0, atol=3e-4)
    feed = {"x": normal(1, depth), "r": np.zeros((1, columns), np.float32)}
    np.testing.assert_allclose(fast.run(None, feed)[0], plain.run(None, feed)[0], rtol=1e-6)


def test_one_weight_that_needs_its_last_bit_keeps_it():
    weights = narrowed(normal(300, 300))
    weights[-1, -1] = 1000 + 2**-14
    feed = {"x": np.eye(300, dtype=np.float32)[-1:], "r": np.zeros((1, 300), np.float32)}
    proto = parse("(float[?,?] x, float[?,?] r) => (float[?,?] y) { y = MatMul(x, w) }", w=weights)
    np.testing.assert_array_equal(cpu_session(proto).run(None, feed)[0], weights[-1:])
