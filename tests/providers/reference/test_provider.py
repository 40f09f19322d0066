import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from ortcore_providers import (
    Cancelled,
    ElementType,
    Graph,
    InvalidArgument,
    Node,
    Sparse,
    SparseType,
    Tensor,
    Value,
)
from ortcore_providers._reference.provider import ReferenceBackend
from tests.support.graphs import load, normal, parse
from tests.support.partitions import Context, run

LAYER = "(float[N, M] x) => (float[] y) { [mm] p = MatMul(x, w) y = Relu(p) }"


def compiled(text, context=None, **weights):
    graph = load(parse(text, **weights)).graph
    return ReferenceBackend().compile(graph, context or Context())


def test_discovery_does_not_import_onnx():
    code = (
        "import sys, ortcore_providers._reference as r; (p,) = r.ortcore_providers(); "
        "p.devices()[0].open(None); sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_weights_and_outputs_come_from_the_core_and_nodes_are_profiled():
    context, records = Context(), []
    context.profiler = SimpleNamespace(record=lambda *record: records.append(record))
    x, w = normal(2, 3), normal(3, 4)
    (y,) = run(compiled(LAYER, context, w=w), x, context=context)
    np.testing.assert_allclose(y, np.maximum(x @ w, 0), rtol=1e-6, strict=True)
    assert context.weights == ["w"]
    assert np.shares_memory(y, context.outputs[0].numpy())
    assert [(name, len(nodes)) for name, nodes, _, _ in records] == [("MatMul", 1), ("Relu", 1)]


def test_a_failure_names_the_node_and_its_shapes_and_the_next_run_works():
    program = compiled(LAYER, w=normal(3, 4))
    with pytest.raises(InvalidArgument, match=r"MatMul node 'mm' .* shape \[2, 5\], \[3, 4\]"):
        run(program, normal(2, 5))
    assert run(program, normal(2, 3))[0].shape == (2, 4)


def test_cancellation_is_checked_between_nodes():
    with pytest.raises(Cancelled):
        run(compiled(LAYER, w=normal(3, 4)), normal(2, 3), context=Context(cancel_after=1))


def test_threads_share_a_program():
    w = normal(3, 4)
    program, inputs = compiled(LAYER, w=w), [normal(rows, 3) for rows in range(1, 100)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: run(program, x), inputs), strict=True):
            np.testing.assert_allclose(y, np.maximum(x @ w, 0), rtol=1e-6)


def test_packed_elements_and_strings_go_both_ways():
    text = """(int4[3] x, string[1] s) => (int4[] y, string[] t) {
        f = Cast<to = 1>(x) n = Neg(f) y = CastLike(n, x) t = StringConcat(s, s) }"""
    y, t = run(compiled(text), np.array([1, -7, 3], ml_dtypes.int4), np.array(["é"], object))
    np.testing.assert_array_equal(y, np.array([-1, 7, -3], ml_dtypes.int4), strict=True)
    assert t.tolist() == ["éé"]


def test_sequences_optionals_and_maps_go_both_ways():
    text = """(seq(float[]) s, optional(float[]) o, map(string, float) m)
        => (seq(float[]) t, optional(float[]) p) { p = Identity(o)
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m)
        t = SequenceInsert(s, v) }"""
    sequence = [Tensor.from_numpy(np.float32([1]))]
    t, p = compiled(text).run([sequence, None, {"b": 2.0}], Context())
    assert [item.numpy().ravel().tolist() for item in t] == [[1], [0, 2]]
    assert p is None
    assert len(sequence) == 1


def test_a_sparse_tensor_passes_through_identity_and_nothing_else():
    x, y = (Value(name, SparseType(ElementType.FLOAT)) for name in "xy")
    backend, identity = ReferenceBackend(), Node("Identity", (x,), (y,))
    assert backend.decline(identity) is None
    assert "sparse" in backend.decline(Node("Relu", (x,), (y,)))
    data = Sparse("coo", (4,), Tensor.from_numpy(normal(1)), (Tensor.from_numpy(np.array([2])),))
    assert backend.compile(Graph((identity,), (x,), (y,)), Context()).run([data], Context()) == [
        data
    ]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "p = MaxRoiPool<pooled_shape = [1, 1]>(x, x)  y = Cast<to = 6>(p)",
            "not implement MaxRoiPool",
        ),
        (
            """y = If(c) <then_branch = t () => (int32[] p) { p = Cast<to = 6>(x) },
                          else_branch = e () => (int32[] q) { q = Cast<to = 6>(x) }>""",
            "left to the core",
        ),
    ],
)
def test_what_cannot_run_is_declined_with_a_reason(body, reason):
    node = load(parse(f"(float[] x, bool c) => (int32[] y) {{ {body} }}")).graph.nodes[0]
    assert reason in ReferenceBackend().decline(node)
