"""Each case runs the model on onnxruntime, and its rewritten graph on onnx.reference."""

import math
from itertools import permutations

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ortcore_providers import OPSET, STANDARD_REWRITES, apply_rewrites, to_onnx
from tests.support.graphs import load, normal, operators, parse, run_onnxruntime
from tests.support.models import minilm_path


def rewritten(proto, **feed):
    """Count the operators that remain, having checked that the results do not change."""
    graph = apply_rewrites(load(proto).graph, STANDARD_REWRITES)
    with np.errstate(invalid="ignore"):
        results = ReferenceEvaluator(to_onnx(graph, opset=OPSET)).run(None, feed)
    # At the model's own opset, the fused operators that it lacks are written out again.
    written = to_onnx(graph)
    assert written.opset_import[0] == proto.opset_import[0]
    results += run_onnxruntime(written, feed)
    for got, want in zip(results, run_onnxruntime(proto, feed) * 2, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    return operators(graph)


NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "minus_half": -0.5,
    "root2": math.sqrt(2),
    "inverse_root2": math.sqrt(0.5),
    "k": 0.044715,
    "c": math.sqrt(2 / math.pi),
    "eps": 0.01,
    "last": [-1],
    "w": normal(4, seed=1),
    "b": normal(4, seed=2),
}


def on_x(body, **changes):
    proto = parse(f"(float[B, 4, 4] x) => (float[] y) {{ {body} }}", **(NUMBERS | changes))
    return rewritten(proto, x=normal(2, 4, 4))


ERF = "d = Div(x, root2) e = Erf(d) g = Add(e, one)"
CUBIC = "m = Mul(k, p) s = Add(x, m) u = Mul(s, c) t = Tanh(u) g = Add(one, t)"


@pytest.mark.parametrize(
    "body",
    [
        f"{ERF} m = Mul(x, g) y = Mul(m, half)",
        f"{ERF} m = Mul(half, x) y = Mul(g, m)",
        f"{ERF} m = Mul(g, half) y = Mul(x, m)",
        f"{ERF} m = Mul(x, g) y = Div(m, two)",
        "d = Mul(x, inverse_root2) e = Erf(d) h = Mul(e, half) g = Add(half, h) y = Mul(x, g)",
        "n = Neg(x) d = Div(n, root2) e = Erf(d) g = Sub(one, e) h = Mul(x, half) y = Mul(h, g)",
        f"p = Pow(x, three) {CUBIC} h = Mul(x, half) y = Mul(h, g)",
        f"q = Mul(x, x) p = Mul(x, q) {CUBIC} h = Mul(x, g) y = Mul(half, h)",
        """a = Mul(x, c) p = Mul(k, x) q = Mul(p, x) r = Add(one, q) u = Mul(a, r) t = Tanh(u)
        g = Add(one, t) h = Mul(half, x) y = Mul(h, g)""",
    ],
)
def test_every_spelling_of_gelu_is_one_node(body):
    assert on_x(body) == {"Gelu": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"root2": 1.41},
        {"half": 0.501},
        {"one": 2.0},
        {"one": np.ones((1, 1, 1, 1), np.float32)},
        {"half": np.float32([0.5, 0.5, 0.5, 1])},
    ],
    ids=str,
)
def test_what_only_resembles_gelu_is_kept(changes):
    assert "Gelu" not in on_x(f"{ERF} m = Mul(x, g) y = Mul(m, half)", **changes)


def test_gelu_is_kept_apart_if_a_step_has_another_reader():
    assert "Gelu" not in on_x(f"{ERF} m = Mul(x, g) n = Mul(m, half) y = Max(n, e)")


@pytest.mark.parametrize("gate", ["s = Sigmoid(x)", "a = Mul(x, three) s = Sigmoid(a)"])
def test_a_sigmoid_gate_is_swish(gate):
    assert on_x(f"{gate} y = Mul(s, x)") == {"Swish": 1}


CENTRE = "m = ReduceMean(x, last) d = Sub(x, m)"
VARIANCE = "p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, eps)"
NORM = f"{CENTRE} {VARIANCE} s = Sqrt(e) n = Div(d, s)"
AFFINE = "u = Mul(w, n) y = Add(u, b)"


@pytest.mark.parametrize(
    "quotient",
    [
        "s = Sqrt(e) n = Div(d, s)",
        "s = Sqrt(e) r = Reciprocal(s) n = Mul(r, d)",
        "s = Sqrt(e) r = Div(one, s) n = Mul(d, r)",
        "r = Pow(e, minus_half) n = Mul(d, r)",
    ],
)
def test_layer_and_rms_norm_are_one_node(quotient):
    assert on_x(f"{CENTRE} {VARIANCE} {quotient} {AFFINE}") == {"LayerNormalization": 1}
    rms = f"d = Relu(x) {VARIANCE} {quotient} {AFFINE}".replace("Pow(d, two)", "Mul(d, d)")
    assert on_x(rms) == {"Relu": 1, "RMSNormalization": 1, "Add": 1}


@pytest.mark.parametrize(
    ("changes", "rest"),
    [
        ({"last": [1, 2], "w": normal(4, 4), "b": normal(1, 4, 4)}, {}),
        ({"w": normal(1, 1, 4)}, {}),
        ({"w": normal(4, 1)}, {"Mul": 1, "Add": 1}),
        ({"b": normal(1, 1, 1, 4)}, {"Add": 1}),
    ],
)
def test_layer_norm_takes_only_weights_of_its_own_shape(changes, rest):
    assert on_x(f"{NORM} {AFFINE}", **changes) == {"LayerNormalization": 1} | rest


@pytest.mark.parametrize(("shifted", "fused"), [("m", True), ("other", False)])
def test_tensorflows_layer_norm_is_one_node(shifted, fused):
    body = f"""{CENTRE} {VARIANCE} s = Sqrt(e) r = Reciprocal(s) f = Mul(r, w) u = Mul(x, f)
        other = ReduceMax(x, last) o = Mul({shifted}, f) h = Sub(b, o) y = Add(u, h)"""
    assert (on_x(body) == {"LayerNormalization": 1}) == fused


def test_a_second_scale_is_not_taken_for_the_first():
    assert on_x(f"{NORM} u = Mul(n, w) y = Mul(u, b)") == {"LayerNormalization": 1, "Mul": 1}


@pytest.mark.parametrize(
    "changes", [{"last": [1]}, {"two": 4.0}, {"eps": np.float32([1, 2, 3, 4])}]
)
def test_what_only_resembles_layer_norm_is_kept(changes):
    assert on_x(f"{NORM} {AFFINE}", **changes)["ReduceMean"] == 2


@pytest.mark.parametrize("p", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("q", [(0, 2, 1), (1, 2, 0), (2, 0, 1)], ids=str)
def test_two_transposes_are_at_most_one(p, q):
    body = f"a = Transpose<perm = {list(p)}>(x) t = Transpose<perm = {list(q)}>(a) y = Relu(t)"
    assert on_x(body)["Transpose"] == ([p[i] for i in q] != [0, 1, 2])


@pytest.mark.parametrize(("source", "computed"), [("x", False), ("z", True)])
def test_a_shape_becomes_constant_only_if_it_is_provably_the_operands_own(source, computed):
    proto = parse(
        f"""(float[N, 6] x, float[N] z) => (float[] y) {{ n = Shape<end = 1>({source})
        s = Concat<axis = 0>(n, rest) y = Reshape(x, s) }}""",
        rest=[-1, 2],
    )
    assert ("Shape" in rewritten(proto, x=normal(2, 6), z=normal(3))) == computed


def test_a_size_of_zero_still_copies_the_operands():
    proto = parse(
        """(float[N, M] x, float[K] z) => (float[] y) { n = Shape(z) s = Concat<axis = 0>(n, rest)
        a = Reshape(x, s) r = Relu(a) y = Reshape<allowzero = 1>(r, s) }""",
        rest=[-1],
    )
    assert rewritten(proto, x=normal(2, 6), z=normal(3))["Reshape"] == 2


SWAP = "Transpose<perm = [0, 2, 1, 3]>"
SPLIT = f"""
    bq = Shape<end = 2>(q) sq = Concat<axis = 0>(bq, heads) q4 = Reshape(q, sq) qt = {SWAP}(q4)
    bk = Shape<end = 2>(k) sk = Concat<axis = 0>(bk, heads) k4 = Reshape(k, sk)
    bv = Shape<end = 2>(v) sv = Concat<axis = 0>(bv, wide) v4 = Reshape(v, sv) vt = {SWAP}(v4)"""
KEYS = "kt = Transpose<perm = [0, 2, 3, 1]>(k4)"
FOLDED_KEYS = f"""kh = {SWAP}(k4) mn = Shape<start = 2>(kh) s3 = Concat<axis = 0>(last, mn)
    k3 = Reshape(kh, s3) t3 = Transpose<perm = [0, 2, 1]>(k3) sh = Shape(kh)
    s4 = Gather(sh, order) kt = Reshape(t3, s4)"""
MERGE = f"""o = MatMul(p, vt) ot = {SWAP}(o) bo = Shape<end = 2>(ot)
    so = Concat<axis = 0>(bo, last) y = Reshape(ot, so)"""
EAGER = "a = MatMul(qt, kt) s = Div(a, three) t = Add(s, mask) p = Softmax(t)"
SDPA = """qs = Mul(qt, half) ks = Mul(half, kt) s = MatMul(qs, ks) t = Add(mask, s)
    raw = Softmax<axis = 3>(t) nan = IsNaN(raw) p = Where(nan, zero, raw)"""


def attention(body, mask=(2, 1, 1, 5), key_batch=2, **changes):
    feed = {
        "q": normal(2, 7, 12),
        "k": normal(key_batch, 5, 12),
        "v": normal(key_batch, 5, 18),
        "mask": normal(*mask),
    }
    feed["mask"].flat[0] = -np.inf
    weights = {name: NUMBERS[name] for name in ("zero", "half", "three", "last")}
    weights |= {"heads": [3, 4], "wide": [-1, 6], "order": [0, 1, 3, 2]} | changes
    sizes = ", ".join("?" * len(mask))
    inputs = f"float[B, S, 12] q, float[B, T, 12] k, float[B, T, 18] v, float[{sizes}] mask"
    return rewritten(parse(f"({inputs}) => (float[] y) {{ {body} }}", **weights), **feed)


@pytest.mark.parametrize("keys", [KEYS, FOLDED_KEYS], ids=["transposed", "folded"])
@pytest.mark.parametrize(
    "core", [EAGER, SDPA, "s = MatMul(qt, kt) p = Softmax(s)"], ids=["eager", "sdpa", "bare"]
)
def test_attention_is_one_node_with_its_heads_and_shape_arithmetic(keys, core):
    assert attention(f"{SPLIT} {keys} {core} {MERGE}") == {"ortcore.Attention": 1}


@pytest.mark.parametrize("mask", [(5,), (7, 5), (3, 7, 5), (2, 1, 7, 1)], ids=str)
def test_attention_broadcasts_and_keeps_fully_masked_rows_nan(mask):
    assert attention(f"{SPLIT} {KEYS} {EAGER} {MERGE}", mask, 1) == {"ortcore.Attention": 1}


def test_attention_zeroes_fully_masked_rows_if_the_model_does():
    assert attention(f"{SPLIT} {KEYS} {SDPA} {MERGE}", (2, 1, 7, 1)) == {"ortcore.Attention": 1}


@pytest.mark.parametrize("mask", [(5,), (2, 7, 5)], ids=str)
def test_attention_sums_a_bias_and_a_mask(mask):
    body = """kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt) d = Div(s, three)
        biased = Add(bias, d) masked = Add(biased, mask) p = Softmax(masked) y = MatMul(p, v)"""
    found = attention(body, mask, bias=normal(2, 1, 5))
    assert found == {"Add": 1, "Unsqueeze": 1, "ortcore.Attention": 1}


def test_heads_stay_apart_if_more_happens_to_them():
    body = f"{SPLIT} {KEYS} qr = Relu(qt) {EAGER.replace('qt', 'qr')} {MERGE}"
    found = attention(body)
    assert (found["ortcore.Attention"], found["Transpose"]) == (1, 4)


def test_attention_with_heads_folded_into_the_batch():
    body = f"kt = Transpose<perm = [0, 2, 1]>(k) {EAGER.replace('qt', 'q')} y = MatMul(p, v)"
    assert attention(body, (2, 7, 5)) == {"Unsqueeze": 1, "ortcore.Attention": 1}


@pytest.mark.parametrize(
    ("core", "changes"),
    [
        (EAGER.replace("Softmax", "Softmax<axis = 2>"), {}),
        (EAGER + " y2 = ReduceMax(p) ", {}),
        (EAGER, {"three": np.float32([1, 2, 3, 4, 5])}),
        (EAGER, {"mask": (1, 2, 1, 1, 5)}),
        (SDPA, {"zero": 1.0}),
    ],
)
def test_what_only_resembles_attention_is_kept(core, changes):
    end = "o = MatMul(p, vt) y = Add(o, y2)" if "y2" in core else "y = MatMul(p, vt)"
    assert "ortcore.Attention" not in attention(f"{SPLIT} {KEYS} {core} {end}", **changes)


def test_minilm_is_fused_throughout():
    model = load(minilm_path())
    graph = apply_rewrites(model.graph, STANDARD_REWRITES)
    found = operators(graph)
    assert (found["LayerNormalization"], found["Gelu"], found["ortcore.Attention"]) == (13, 6, 6)
    assert (found["Transpose"], found["Reshape"], found["Shape"]) == (0, 0, 1)
    assert {o for node in graph.nodes for o in node.origins or [node]} == set(model.graph.nodes)
    model.close()
