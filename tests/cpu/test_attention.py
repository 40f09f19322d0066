"""Fused attention against the plain operators and NumPy in float64, and MiniLM as a whole."""

import numpy as np
import onnxruntime
import pytest

from ortcore import OrtError
from tests.support.cpu import cpu_session
from tests.support.graphs import normal, parse
from tests.support.models import minilm_feed, minilm_path, relative_error
from tests.support.steps import step_names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def attention(q, k, v, mask, zero_nan=False):
    scores = q.astype(float) @ k.mT / 4 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("...qk,...kd->...qd", np.nan_to_num(weights) if zero_nan else weights, v)


def attention_model(zero_nan=False):
    guard = "bad = IsNaN(raw)  w = Where(bad, zero, raw)" if zero_nan else "w = Identity(raw)"
    text = f"""(float[?,?,?,?] q, float[?,?,?,?] k, float[?,?,?,?] v, float[?,?,?,?] mask)
        => (float[?,?,?,?] y) {{
        t = Transpose<perm=[0, 1, 3, 2]>(k)  p = MatMul(q, t)  s = Div(p, four)  m = Add(s, mask)
        raw = Softmax(m)  {guard}  y = MatMul(w, v)
    }}"""
    return parse(text, four=4.0, zero=0.0)


def check(proto, feed, want):
    for optimize in (False, True):
        (y,) = cpu_session(proto, optimize=optimize).run(None, feed)
        assert y.shape == want.shape
        # Each output is a mean of values of unit variance, with weights good to about 1e-6.
        np.testing.assert_allclose(y, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 301), (7, 3), (67, 150), (201, 270), (0, 5), (3, 0)]
)
@pytest.mark.parametrize("mask_axes", ["", "bk", "qk", "bhqk", "q"])
def test_attention_takes_any_broadcast_mask(queries, keys, mask_axes):
    sizes = {"b": 2, "h": 3, "q": queries, "k": keys}
    mask = normal(*(size if axis in mask_axes else 1 for axis, size in sizes.items()))
    feed = {"q": normal(2, 3, queries, 21), "k": normal(2, 3, keys, 21, seed=1)}
    feed |= {"v": normal(2, 3, keys, 13), "mask": mask}

    check(attention_model(), feed, attention(**feed))


@pytest.mark.parametrize("terms", [[-np.inf], [np.nan], [3, -3]])
def test_a_mask_of_zeros_is_passed_over_only_where_it_is_all_zeros(terms):
    keys = 271
    mask = sum(
        np.where(np.eye(keys, k=offset), term, 0).astype(np.float32)
        for offset, term in enumerate(terms)
    )
    feed = {"q": normal(1, 1, 9, 4), "k": normal(1, 1, keys, 4), "v": normal(1, 1, keys, 3)}
    feed["mask"] = mask.reshape(keys, 1, 1, keys)

    check(attention_model(), feed, attention(**feed))


@pytest.mark.parametrize("queries", [1, 9])
def test_heads_and_batches_broadcast(queries):
    feed = {"q": normal(1, 3, queries, 8), "k": normal(2, 1, 5, 8), "v": normal(1, 1, 5, 4)}
    feed["mask"] = normal(2, 1, 1, 5)

    check(attention_model(), feed, attention(**feed))


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("queries", [1, 19])
def test_nan_and_infinity_spread_as_in_the_plain_operators(queries, zero_nan):
    q, k, v = normal(6, 1, queries, 8), normal(6, 1, 200, 8), normal(6, 1, 200, 5)
    mask = np.zeros((6, 1, 1, 200), np.float32)
    mask[0] = -np.inf
    mask[1, ..., :170] = -np.inf
    mask[2] = np.finfo(np.float32).min
    mask[3, ..., 150] = np.inf
    q[4, 0, -1, 0] = v[4, 0, 7, 2] = k[5, 0, 199, 0] = np.nan
    proto = attention_model(zero_nan)

    check(proto, {"q": q, "k": k, "v": v, "mask": mask}, attention(q, k, v, mask, zero_nan))
    assert step_names(proto) == ["FusedAttention"]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("k", (2, 3, 5, 9), "K's have 9"),
        ("v", (2, 3, 6, 8), "V has 6"),
        ("v", (2, 2, 5, 8), "broadcast"),
        ("mask", (1, 1, 1, 4), "broadcast"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(name, shape, message):
    feed = {key: normal(2, 3, 5, 8) for key in "qkv"} | {"mask": normal(1, 1, 1, 5)}

    with pytest.raises(OrtError, match=message):
        cpu_session(attention_model()).run(None, feed | {name: normal(*shape)})


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 11), (2, 210)])
def test_self_attention_is_one_matmul_and_reads_its_heads_in_place(batch, length):
    text = """(float[b, n, 37] x, float[b, 1, 1, n] mask) => (float[b, n, 60] y) {
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, split)
        k1 = MatMul(x, wk)  k2 = Reshape(k1, split)
        v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, split)
        q = Transpose<perm=[0, 2, 1, 3]>(q2)  t = Transpose<perm=[0, 2, 3, 1]>(k2)
        v = Transpose<perm=[0, 2, 1, 3]>(v2)
        p = MatMul(q, t)  s = Div(p, four)  m = Add(s, mask)  w = Softmax(m)  o = MatMul(w, v)
        j = Transpose<perm=[0, 2, 1, 3]>(o)  y = Reshape(j, join)
    }"""
    wq, wk, wv = (normal(37, 60, seed=seed) / 6 for seed in range(3))
    bq, bv = normal(60), normal(60, seed=1)
    shapes = {"split": [0, 0, 3, 20], "join": [0, 0, 60]}
    proto = parse(text, wq=wq, wk=wk, wv=wv, bq=bq, bv=bv, four=4.0, **shapes)
    x, mask = normal(batch, length, 37), normal(batch, 1, 1, length)
    projections = [x.astype(float) @ w + b for w, b in [(wq, bq), (wk, 0), (wv, bv)]]
    heads = [each.reshape(batch, length, 3, 20).swapaxes(1, 2) for each in projections]
    want = attention(*heads, mask).swapaxes(1, 2).reshape(batch, length, 60)

    check(proto, {"x": x, "mask": mask}, want)
    assert step_names(proto) == ["Linear", "FusedAttention"]


def test_minilm_agrees_with_onnxruntime_on_padded_batches():
    ours, theirs = cpu_session(minilm_path()), onnxruntime.InferenceSession(minilm_path())
    for lengths in [[1], [9], [3, 29, 17], [150, 61]]:
        feed = minilm_feed(lengths)

        assert relative_error(ours.run(None, feed)[0], theirs.run(None, feed)[0]) < 1e-4


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (4, 1), (1, 1)])
def test_the_mask_may_stretch_a_single_query_or_key(queries, keys):
    feed = {"q": normal(2, 3, queries, 8), "k": normal(2, 3, keys, 8), "v": normal(2, 3, 5, 4)}
    feed["mask"] = normal(2, 1, 4, 5)

    check(attention_model(), feed, attention(**feed))


def test_what_follows_a_stretched_query_sees_its_real_length():
    text = """(float[2,3,n,8] q, float[2,3,8,5] t, float[2,3,5,4] v, float[1,1,m,5] mask)
        => (float[?,?,?,?] y, bool[4] same) {
        p = MatMul(q, t)  s = Add(p, mask)  w = Softmax(s)  y = MatMul(w, v)
        before = Shape(q)  after = Shape(y)  same = Equal(before, after)
    }"""
    feed = {"q": normal(2, 3, 1, 8), "t": normal(2, 3, 8, 5), "v": normal(2, 3, 5, 4)}
    y, same = cpu_session(parse(text)).run(None, feed | {"mask": normal(1, 1, 6, 5)})

    assert (y.shape, same.tolist()) == ((2, 3, 6, 4), [True, True, False, False])
