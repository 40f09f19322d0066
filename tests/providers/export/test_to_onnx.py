import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from ortcore_providers import (
    ElementType,
    Graph,
    MapType,
    Node,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Value,
    to_onnx,
)
from tests.support.graphs import load, normal, parse, run_onnxruntime

FLOATS = TensorType(ElementType.FLOAT, (2, None))
BRANCHES = """(float[N] x, bool c) => (float[N] y, float[N] x, float[3] w) {
    r = LeakyRelu<alpha = 2.0>(x)
    y = If(c) <then_branch = t () => (float[N] p) { m = Mul(r, w) p = Add(m, own) },
               else_branch = e () => (float[N] q) { q = Sub(r, w) }> }"""


@pytest.mark.parametrize("condition", [True, False])
def test_a_model_with_bodies_is_valid_and_gives_the_same_results(condition):
    proto = parse(BRANCHES, opset=16, w=normal(3), own=normal(3, seed=1))
    exported = to_onnx(load(proto).graph)
    onnx.checker.check_model(exported, full_check=True)
    assert [(o.domain, o.version) for o in exported.opset_import] == [("", 16)]
    feed = {"x": normal(3, seed=2), "c": np.array(condition)}
    results = ReferenceEvaluator(exported).run(None, feed)
    np.testing.assert_allclose(results, run_onnxruntime(proto, feed), rtol=1e-6)


def test_a_body_takes_its_captures_as_inputs():
    graph = load(parse(BRANCHES, w=normal(3), own=normal(3))).graph
    exported = to_onnx(graph.nodes[-1].attributes["else_branch"])
    onnx.checker.check_model(exported, full_check=True)
    assert [value.name for value in exported.graph.input] == ["r"]


@pytest.mark.parametrize(
    "array",
    [
        np.array([["é", ""]], object),
        np.array([-8, 7, 1], ml_dtypes.int4),
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 2), np.bool_),
    ],
    ids=lambda array: str(array.dtype),
)
def test_constants_keep_their_values(array):
    exported = to_onnx(Graph((), (), (Value.from_numpy("w", array),)))
    (initializer,) = exported.graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(initializer), array, strict=True)


def test_foreign_nodes_and_every_type_survive():
    types = [
        OptionalType(SequenceType(FLOATS)),
        MapType(ElementType.STRING, FLOATS),
        SparseType(ElementType.DOUBLE, (3, 4)),
    ]
    inputs = tuple(Value("same", value_type) for value_type in types)
    y = Value("y", FLOATS)
    attributes = {"i": 1, "f": (0.5, 1.0), "s": "text", "t": FLOATS}
    exported = to_onnx(
        Graph((Node("Op", (None, *inputs), (y,), attributes, "acme"),), inputs, (y, y))
    )
    onnx.checker.check_model(exported)
    assert [onnx.printer.to_text(exported.graph).count(text) for text in (
        "optional(seq(float[2,?]))", "map(string, float[2,?])", "sparse_tensor(double[3,4])"
    )] == [1, 1, 1]  # fmt: skip
    written = {a.name: onnx.helper.get_attribute_value(a) for a in exported.graph.node[0].attribute}
    assert (written["i"], written["f"], written["s"]) == (1, [0.5, 1.0], b"text")
    assert len({value.name for value in (*exported.graph.input, *exported.graph.output)}) == 5
