"""The rewrites that a provider opts into, against onnxruntime on the original model."""

import numpy as np
import pytest

from ortcore_providers import (
    DECODER_REWRITES,
    MOVEMENT_REWRITES,
    QDQ_REWRITES,
    STANDARD_REWRITES,
    ElementType,
    Epilogue,
    QdqGroup,
    apply_rewrites,
    fold_into_convolution,
    rewrite,
    to_onnx,
)
from tests.cpu.test_decoding import layer, layer_feed
from tests.support.graphs import load, normal, operators, parse, run_onnxruntime
from tests.support.models import relative_error

FOLD = [fold_into_convolution([ElementType.FLOAT, ElementType.FLOAT16])]


def rewritten(proto, feed, *passes, tolerance=1e-5):
    """Count the operators that remain, having checked that the results do not change."""
    graph = load(proto).graph
    for rules in passes:
        graph = apply_rewrites(graph, rules)
    got, want = run_onnxruntime(to_onnx(graph), feed), run_onnxruntime(proto, feed)
    assert max(map(relative_error, got, want)) < tolerance
    return operators(graph)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_a_chain_of_scales_and_shifts_folds(op_type):
    text = f"""(float[2, 4, 5] x) => (float[] y) {{
        c = {op_type}<group=2>(x, w)  d = Add(k, c)
        e = BatchNormalization(d, g, s, m, v)  y = Div(e, k)
    }}"""
    vectors = {name: abs(normal(4, seed=ord(name))) + 0.5 for name in "gsmv"}
    proto = parse(text, w=normal(4, 2, 3), k=normal(4, 1, seed=1), **vectors)
    assert rewritten(proto, {"x": normal(2, 4, 5)}, FOLD) == {op_type: 1}


@pytest.mark.parametrize(
    ("x", "weight", "gain", "mean", "folds"),
    [
        (1, 2, 3, 1, True),
        (1e-3, 300, 300, 0, False),  # The weights would overflow.
        (300, 1, 300, 299, False),  # The bias would overflow.
        (6e4, 1e-3, 1e-4, 0, False),  # The weights would be subnormal.
    ],
)
def test_a_fold_keeps_to_the_range_of_float16(x, weight, gain, mean, folds):
    text = """(float16[1, 1, 1] x) => (float16[] y) {
        c = Conv(x, w)  y = BatchNormalization(c, g, s, m, v)
    }"""
    vectors = dict(zip("gsmv", np.float16([[gain], [0], [mean], [1]]), strict=True))
    proto = parse(text, w=np.float16([[[weight]]]), **vectors)
    left = rewritten(proto, {"x": np.float16([[[x]]])}, FOLD, tolerance=2e-3)
    assert ("BatchNormalization" not in left) == folds


def test_a_pad_becomes_the_pads_of_a_convolution():
    text = "(float[1, 2, 5] x) => (float[] y) { p = Pad(x, widths)  y = Conv<pads=[1, 0]>(p, w) }"
    proto = parse(text, widths=np.int64([0, 0, 1, 0, 0, 2]), w=normal(3, 2, 3))
    assert rewritten(proto, {"x": normal(1, 2, 5)}, MOVEMENT_REWRITES) == {"Conv": 1}


QDQ_PARAMETERS = {"s": 0.05, "z": np.uint8(100), "one": 1.0}


def test_the_movements_of_a_qdq_model_become_standard_nodes_on_bytes():
    text = """(float[1, 2, 6] x) => (float[] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  p = Pad(a, widths, one)
        m = MaxPool<kernel_shape=[2]>(a)  r = QuantizeLinear(m, s, z)  b = DequantizeLinear(r, s, z)
        c = Concat<axis=2>(p, b)  t = Transpose(c)  u = QuantizeLinear(t, s, z)
        y = DequantizeLinear(u, s, z)
    }"""
    proto = parse(text, widths=np.int64([0, 0, 1, 0, 0, 2]), **QDQ_PARAMETERS)
    left = rewritten(proto, {"x": normal(1, 2, 6)}, QDQ_REWRITES)
    assert (left["QuantizeLinear"], left["DequantizeLinear"]) == (2, 1)  # One is the Pad's value.


@pytest.mark.parametrize(
    ("middle", "found"),
    [
        ("c = Add(a, x)", ("Add", [True, False], None)),
        ("t = Mul(a, a)  c = Relu(t)", ("Mul", [True, True], (100, 255))),
        ("t = Mul(a, a)  c = Clip(t, , one)", ("Mul", [True, True], (0, 120))),
        ("t = Mul(a, a)  c = Clip(t, limit)", ("Clip", [False, False], None)),
        ("c = Add(a, a)  other = Neg(c)", None),
    ],
)
def test_a_qdq_group_is_found_from_its_last_node(middle, found):
    outputs = "y, other" if "other" in middle else "y"
    text = f"""(uint8[4] q, float[4] x, float limit) => ({outputs}) {{
        a = DequantizeLinear(q, s, z)  {middle}  y = QuantizeLinear(c, s, z)
    }}"""
    groups = []
    rule = rewrite("QuantizeLinear")(lambda *found: groups.append(QdqGroup.ending_at(*found)))
    apply_rewrites(load(parse(text, **QDQ_PARAMETERS)).graph, [rule])
    (group,) = groups
    assert found == (group and (group.node.op_type, list(map(bool, group.inputs)), group.bounds))


def test_the_fused_nodes_of_a_decoder_are_written_back_as_onnx():
    left = rewritten(layer(), layer_feed(2, 4, 9, 2), STANDARD_REWRITES, DECODER_REWRITES)
    assert (left["ortcore.RotateHalves"], left["ortcore.GroupedAttention"]) == (2, 1)


@pytest.mark.parametrize(
    ("body", "left", "has_addend", "activation"),
    [
        ("s = Add(z, p)  y = Relu(s)", [], True, "Relu"),
        ("y = Sum(p, z)", [], True, None),
        ("y = Sum(p, z, z)", ["Sum"], False, None),
        ("y = Add(p, p)", ["Add"], False, None),
        ("s = Add(p, z)  y = Add(s, z)", ["Add"], True, None),
        ("r = Relu(p)  y = Add(r, z)", ["Add"], False, "Relu"),
        ("r = Relu(p)  y = Mul(r, p)", ["Relu", "Mul"], False, None),
        ("y = Tanh(p)", ["Tanh"], False, None),
    ],
)
def test_an_epilogue_absorbs_one_addend_and_then_one_activation(body, left, has_addend, activation):
    def attributes(node):
        return {"activation": "Relu"} if node.op_type == "Relu" else None

    epilogue = Epilogue(["Neg"], ["Relu", "Tanh"], attributes, lambda *_: 2)
    proto = parse(f"(float[3] x, float[3] z) => (float[] y) {{ p = Neg(x)  {body} }}")
    graph = apply_rewrites(load(proto).graph, epilogue.rewrites())
    fused, *rest = graph.nodes
    assert [node.op_type for node in rest] == left
    assert fused.inputs[1:] == ((None, graph.inputs[1]) if has_addend else ())
    assert fused.attributes.get("activation") == activation
