import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ortcore._simplify import simplify
from ortcore.errors import OutOfMemory
from ortcore_providers import Constant, ElementType, Graph, Node, Tensor, TensorType, Value, to_onnx
from tests.support.graphs import load, normal, operators, parse, run_onnxruntime
from tests.support.models import minilm_path

HEAD = "(float[N, 4] x, bool c) => (float[] y)"
FEED = {"x": normal(3, 4), "c": np.array(True)}


def simplified(body, head=HEAD, **weights):
    model = load(parse(f"{head} {{ {body} }}", **weights))
    result = simplify(model)
    assert result.graph.inputs == model.graph.inputs
    assert len(result.graph.outputs) == len(result.outputs)
    return result.graph


def remaining(body, head=HEAD, **weights):
    """Count the operators that remain, having checked the results against onnxruntime's."""
    graph = simplified(body, head, **weights)
    results = ReferenceEvaluator(to_onnx(graph)).run(None, FEED)
    wanted = run_onnxruntime(parse(f"{head} {{ {body} }}", **weights), FEED)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    return operators(graph)


def test_constants_fold_on_the_host_and_in_the_reference():
    body = "t = Transpose(w) m = MatMul(t, w) s = Sigmoid(m) y = MatMul(x, s)"
    assert remaining(body, w=normal(2, 4)) == {"MatMul": 1}
    assert simplified(body, w=normal(2, 4)).nodes[0].inputs[1].shape == (4, 4)


def test_the_normalisation_of_a_large_weight_folds():
    body = "n = ReduceL2(w, first) u = Div(w, n) g = Mul(u, gain) y = MatMul(x, g)"
    assert remaining(body, w=normal(4, 70_000), first=[0], gain=3.0) == {"MatMul": 1}


def test_a_table_of_positions_is_projected_once():
    body = """n = LayerNormalization(table, gain) k = MatMul(n, w)
              t = Transpose(k) h = MatMul(x, v) y = MatMul(h, t)"""
    weights = {"table": normal(400, 700), "gain": normal(700), "w": normal(700, 700)}
    assert operators(simplified(body, **weights, v=normal(4, 700))) == {"MatMul": 2}


def test_a_constant_cast_like_a_variable_folds():
    assert remaining("k = CastLike(two, x) e = Exp(k) y = Mul(x, e)", two=2) == {"Mul": 1}


def test_dead_duplicate_and_idle_nodes_go():
    body = """dead = Exp(x) i = Identity(x) d = Dropout(i) f = Cast<to = 1>(d)
        a = Add(f, one) b = Add(x, also_one) y = Mul(a, b)"""
    assert remaining(body, one=1.0, also_one=1.0) == {"Add": 1, "Mul": 1}


@pytest.mark.parametrize(
    "pair",
    [
        "a = LeakyRelu<alpha = 0.0>(x) b = LeakyRelu<alpha = -0.0>(x)",
        "a = Div(x, zero) b = Div(x, minus_zero)",
        "a = RandomNormalLike(x) b = RandomNormalLike(x)",
        "a = RandomUniform<shape = [4]>() b = RandomUniform<shape = [4]>()",
        "a = Dropout(zero, zero, yes) b = Dropout(zero, zero, yes)",
        "a = DequantizeLinear(q, zero) b = DequantizeLinear(q, zero)",
    ],
)
def test_nodes_that_must_stay_apart_are_neither_merged_nor_folded(pair):
    graph = simplified(f"{pair} y = Add(a, b)", zero=0.0, minus_zero=-0.0, yes=True, q=np.int8([1]))
    assert len(graph.nodes) == 3


def test_a_dropout_whose_mask_is_used_stays():
    assert "Dropout" in remaining("d, m = Dropout(x) y = Where(m, d, x)")


def test_an_overridable_initializer_is_not_folded():
    head = "(float[N, 4] x, float[4] w) => (float[] y)"
    assert len(simplified("n = Neg(w) y = Add(x, n)", head, w=normal(4)).nodes) == 2


def test_outputs_may_become_inputs_constants_or_each_other():
    head = "(float[N, 4] x, bool c) => (float[] i, float[] k, float[] a, float[] b)"
    assert remaining("i = Identity(x) k = Neg(w) a = Abs(x) b = Abs(x)", head, w=1.0) == {"Abs": 1}


@pytest.mark.parametrize(("axis", "folded"), [(0, False), (1, True)])
def test_a_size_folds_only_if_the_inputs_fix_it(axis, folded):
    body = "r = Relu(x) s = Shape(r) n = Gather(s, axis) f = Cast<to = 1>(n) y = Div(r, f)"
    assert ("Shape" not in remaining(body, axis=axis)) == folded


BRANCHES = """<then_branch = t () => (float[] p) { n = Neg(w) i = Identity(r) p = Mul(i, n) },
               else_branch = e () => (float[] q) { q = Identity(r) }>"""


@pytest.mark.parametrize(("size", "left"), [(4, {"Relu": 1, "Mul": 1}), (5, {"Relu": 1})])
def test_an_if_on_a_known_size_is_inlined(size, left):
    body = f"r = Relu(x) s = Shape<start = 1>(x) k = Equal(s, size) y = If(k) {BRANCHES}"
    assert remaining(body, w=2.0, size=[size]) == left


def test_bodies_are_simplified_and_follow_what_they_capture():
    body = f"a = Relu(x) b = Relu(x) r = Identity(b) s = If(c) {BRANCHES} y = Add(a, s)"
    assert remaining(body, w=2.0) == {"Relu": 1, "If": 1, "Mul": 1, "Add": 1}


def test_the_size_of_a_loops_state_is_not_folded():
    body = """y = Loop(three, c, w)
        <body = b (int64 i, bool go, float[1] v) => (bool on, float[] u) {
        on = Identity(go) s = Shape(v) f = Cast<to = 1>(s) u = Concat<axis = 0>(v, f) }>"""
    assert "Shape" in operators(simplified(body, three=3, w=normal(1)))


@pytest.mark.parametrize(
    "node",
    [
        "k = ConstantOfShape(huge)",
        "k = Expand(one, huge)",
        "k = Tile(row, huge)",
        "k = Range(one, far, one)",
        "k = Pad(row, pads)",
        "k = Gather(row, huge)",
        "k = Add(long, tall)",
        "k = MatMul(tall, long)",
        "k = PRelu(long, tall)",
        "k = LayerNormalization(long, tall)",
        "k = LayerNormalization(long, long, tall)",
    ],
)
def test_a_node_that_is_too_large_or_fails_is_left_to_run(node):
    weights = {"huge": [2**40], "pads": [0, 2**40], "one": 1.0, "far": 1e12, "row": normal(2)}
    graph = simplified(
        f"{node} y = ReduceMax(k)", long=normal(1, 9999), tall=normal(9999, 1), **weights
    )
    assert len(graph.nodes) == 2


@pytest.mark.parametrize(
    ("op_type", "data", "indices", "updates", "is_sound"),
    [
        ("GatherElements<axis = -1>", (2, 6), (2, 9), None, True),
        ("GatherElements<axis = -1>", (1, 6), (2, 9), None, False),
        ("ScatterElements", (2, 6), (1, 6), (1, 6), True),
        ("ScatterElements", (2, 6), (1, 2), (1, 6), False),
        ("ScatterND", (2, 6), (1, 1), (1, 6), True),
        ("ScatterND", (2, 6), (1, 1), (1, 1), False),
    ],
)
def test_folding_does_not_hide_shapes_that_do_not_fit(op_type, data, indices, updates, is_sound):
    weights = {"data": normal(*data), "indices": np.zeros(indices, np.int64)}
    weights |= {"updates": normal(*updates)} if updates else {}
    graph = simplified(f"y = {op_type}({', '.join(weights)})", **weights)
    assert len(graph.nodes) == (0 if is_sound else 1)


def test_many_moderate_results_share_one_budget():
    nodes = " ".join(f"a{i + 1} = Add(a{i}, one) k{i} = Expand(a{i}, size)" for i in range(200))
    body = f"{nodes} y = Sum(x, {', '.join(f'k{i}' for i in range(200))})"
    graph = simplified(body, a0=0.0, one=1.0, size=[2**16, 4])
    assert 100 < operators(graph)["Expand"] < 200


def test_the_zeros_of_a_sparse_weight_add_nothing_to_the_budget():
    nodes = " ".join(f"a{i + 1} = Add(a{i}, one) k{i} = Expand(a{i}, size)" for i in range(200))
    body = f"t = Neg(zeros) {nodes} y = Sum(x, t, {', '.join(f'k{i}' for i in range(200))})"
    proto = parse(f"{HEAD} {{ {body} }}", a0=0.0, one=1.0, size=[2**16, 4])
    values, indices = (
        numpy_helper.from_array(normal(1), "zeros"),
        numpy_helper.from_array(np.array([0])),
    )
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, indices, [16, 2**16, 4])
    )
    assert operators(simplify(load(proto)).graph)["Expand"] > 100


@pytest.mark.parametrize("product", ["MatMul", "Gemm<transA = 1>"])
def test_multiplications_count_as_work(product):
    chain = " ".join(f"a{i + 1} = {product}(a{i}, a{i})" for i in range(12))
    body = f"a0 = ConstantOfShape(size) {chain} y = Neg(a12)"
    assert len(simplified(body, size=[64, 64]).nodes) == 0
    assert len(simplified(body, size=[512, 512]).nodes) > 1  # Its bytes alone come to 39 MiB.


def test_a_long_string_is_not_multiplied():
    body = "s = Expand(word, size) y = Cast<to = 1>(s)"
    graph = simplified(body, word=np.array(["1" * 1000], object), size=[1000])
    assert operators(graph) == {"Expand": 1, "Cast": 1}


def test_running_out_of_memory_is_an_error_of_ours(monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    monkeypatch.setattr("ortcore._simplify.folding.evaluate", refuse)
    with pytest.raises(OutOfMemory, match="fold"):
        simplified("y = Neg(one)", one=1.0)


def test_a_chain_of_doublings_cannot_make_a_read_exponential():
    nodes = " ".join(f"n{i} = Neg(w{i}) w{i + 1} = Sub(w{i}, n{i})" for i in range(60))
    graph = simplified(f"{nodes} y = Neg(w60)", w0=np.ones(2**19, np.float32))
    (source,) = graph.nodes[0].inputs[:1]
    assert abs(source.constant.numpy()[0]) < 2**5


def test_a_folded_weight_is_read_only_when_it_is_wanted():
    w, reads = normal(300, 200, dtype=np.float16), []
    constant = Constant(
        ElementType.FLOAT16, w.shape, lambda: reads.append(1) or Tensor.from_numpy(w)
    )
    source = Value("w", TensorType(ElementType.FLOAT16, w.shape), constant)
    t = Value("t", TensorType(ElementType.FLOAT16))
    y = Value("y", TensorType(ElementType.FLOAT))
    nodes = (Node("Transpose", (source,), (t,)), Node("Cast", (t,), (y,), {"to": 1}))
    model = load(parse(f"{HEAD} {{ y = Abs(x) }}"))._replace(graph=Graph(nodes, (), (y,)))

    (folded,) = simplify(model).graph.outputs
    assert (folded.shape, reads) == ((200, 300), [])
    np.testing.assert_array_equal(folded.constant.numpy(), w.T.astype(np.float32), strict=True)


def test_minilm_does_not_import_the_reference():
    code = (
        "import sys; from ortcore._loading import load_model; "
        "from ortcore._simplify import simplify; "
        "simplify(load_model(sys.argv[1])); sys.exit('onnx.reference' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, minilm_path()], check=True)
