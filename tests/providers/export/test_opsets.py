"""Which opset `to_onnx` writes, and the conversions that the node tests do not reach."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import defs

from ortcore import InferenceSession
from ortcore._loading import expand_function, specialise
from ortcore._simplify import simplify
from ortcore.errors import InvalidArgument
from ortcore_providers import OPSET, Graph, to_onnx
from ortcore_providers._graph.export.downgrader import CONVERSIONS
from ortcore_providers._graph.export.lowering import OLDEST
from tests.core.loading.test_adapters import CASES, IMAGE, X, assert_same, build, floats, grouped
from tests.support.exports import check_valid, opset_of
from tests.support.graphs import load, normal, parse, run_onnxruntime
from tests.support.providers import TOY, Toy, manager_with


def operators(proto):
    return [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize(("opset", "op_type", "inputs", "outputs", "attributes"), CASES)
def test_an_old_form_returns_to_its_own_opset(opset, op_type, inputs, outputs, attributes):
    domain = op_type.rpartition(".")[0]
    for form in ["shaped", "constant"] + ["unshaped"] * (op_type != "Scan"):
        proto, feed = build(opset, op_type, inputs, outputs, attributes, form)
        written = to_onnx(simplify(load(proto)).graph)
        check_valid(written)
        assert_same(run_onnxruntime(written, feed), run_onnxruntime(proto, feed))
        if (op_type, opset) == ("Scan", 8) and inputs[0]:  # Lengths need a Pad with an input.
            assert opset_of(written) == 11
        elif "spatial" in attributes and form == "unshaped":  # Its Reshape needs an Expand.
            assert opset_of(written) == 8
        else:
            assert opset_of(written, domain) == max(opset, 1 if domain else OLDEST), form


@pytest.mark.parametrize("form", ["shaped", "unshaped"])
def test_an_old_softmax_is_one_node_again(form):
    written = to_onnx(simplify(load(build(11, "Softmax", [X], 1, {}, form)[0])).graph)
    assert operators(written) == ["Softmax"]


def test_the_withdrawn_group_normalization_is_written_as_its_definition():
    inputs = [floats(2, 6, 2), floats(3), -floats(3)]
    proto, feed = build(18, "GroupNormalization", inputs, 1, {"num_groups": 3})
    written = to_onnx(load(proto).graph)
    check_valid(written)
    assert opset_of(written) == 18
    assert_same(run_onnxruntime(written, feed), [grouped(*inputs)])


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("Affine<alpha=2.0, beta=-1.0>(x)", 7),
        ("Crop<border=[1, 2, 1, 1], scale=[2, 3]>(x)", 7),
        ("ImageScaler<scale=0.5, bias=[1.0, 2.0]>(x)", 7),
        ("LayerNormalization(x, row)", 7),
        ("MeanVarianceNormalization<across_channels=1>(x)", 9),
        ("ThresholdedRelu<alpha=0.5>(x)", 10),
    ],
)
def test_an_operator_that_its_opset_lacks_is_written_as_standard_ones(call, opset):
    proto = parse(f"(float[1, 2, 5, 7] x) => (float[] y) {{ y = {call} }}", 7, row=normal(7))
    written = to_onnx(load(proto).graph)
    check_valid(written)
    assert opset_of(written) == opset
    assert_same(run_onnxruntime(written, {"x": IMAGE}), run_onnxruntime(proto, {"x": IMAGE}))


def test_an_empty_part_that_does_not_fit_is_left_out_of_a_concat():
    proto, feed = build(17, "Concat", [floats(1, 0, 9), X], 1, {"axis": 1})
    assert_same(run_onnxruntime(to_onnx(load(proto).graph), feed), [X])


def test_a_model_from_before_opset_7_is_written_at_7():
    proto, feed = build(6, "Add", [X, floats(3)], 1, {"broadcast": 1, "axis": 1})
    written = to_onnx(load(proto).graph)
    assert (opset_of(written), written.ir_version) == (7, 4)
    assert_same(run_onnxruntime(written, feed), [X + floats(3)[:, None]])


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "outputs", "attributes"),
    [
        (13, "Reshape", [floats(3, 0, 4), [0, 4, 3]], 1, {"allowzero": 1}),
        (13, "Reshape", [X, [4, 6]], 1, {"allowzero": 1}),
        (13, "Reshape", [floats(1, 1), np.zeros(0, np.int64)], 1, {"allowzero": 1}),
        (13, "Split", [floats(7)], 3, {"num_outputs": 3}),
        (13, "Split", [floats(7)], 1, {"num_outputs": 1}),
        (10, "Shape", [X], 1, {"start": -2}),
        (11, "Softmax", [X], 1, {"axis": -1}),
        (11, "Dropout", [X], 2, {}),
    ],
)
def test_conversions_that_need_no_shapes(opset, op_type, inputs, outputs, attributes):
    proto, feed = build(21, op_type, inputs, outputs, attributes, "unshaped")
    written = to_onnx(load(proto).graph, opset=opset)
    check_valid(written)
    assert_same(run_onnxruntime(written, feed), run_onnxruntime(proto, feed))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "lowest", "reason"),
    [
        ("Trilu", [X], {}, 14, "no operator Trilu"),
        ("ReduceMax", [X, [1]], {}, 18, "'x1' would have to be a constant"),
        ("Relu", [np.int32([1])], {}, 14, r"Relu-6 takes no tensor\(int32\)"),
        ("Pow", [X, [2]], {}, 12, "cannot mix|takes no"),
        ("ArgMax", [X], {"select_last_index": 1}, 12, "no attribute 'select_last_index'"),
        ("Pad", [X, [1] * 6], {"mode": "wrap"}, 19, "no mode 'wrap'"),
        ("DequantizeLinear", [np.int8([[1, 2]]), floats(2)], {}, 13, "one scale"),
        ("RoiAlign", [IMAGE, floats(1, 4), [0]], {}, 16, "output_half_pixel"),
        ("Mod", [X, X], {}, 28, "fmod=1"),
        ("Gemm", [X, floats(4, 2)], {}, 29, "only matrices"),
        ("HammingWindow", [9], {}, 29, "25/46"),
    ],
)
def test_an_opset_that_cannot_express_a_node_is_an_error(
    op_type, inputs, attributes, lowest, reason
):
    graph = load(build(OPSET, op_type, inputs, 1, attributes)[0]).graph
    message = f"Opset 11 cannot express {op_type} node '{op_type}': .*({reason}).* is {lowest}\\."
    with pytest.raises(InvalidArgument, match=message):
        to_onnx(graph, opset=11)
    check_valid(to_onnx(graph, opset=lowest))


@pytest.mark.parametrize("opset", [6, OPSET + 1, "13", 13.0, True])
def test_an_opset_that_is_not_one_is_an_error(opset):
    with pytest.raises(InvalidArgument, match=f"must be an integer, 7 to {OPSET}"):
        to_onnx(Graph((), (), ()), opset=opset)


def test_a_graph_with_no_model_is_written_as_it_is():
    graph = load(build(11, "Unsqueeze", [X], 1, {"axes": [0]})[0]).graph
    written = to_onnx(Graph(graph.nodes, graph.inputs, graph.outputs))
    assert (opset_of(written), len(written.graph.node[0].input)) == (OPSET, 2)


def test_bodies_and_specialised_copies_know_their_opset():
    text = """(float[N] x, bool c) => (float[] y) { y = If(c) <
        then_branch = t () => (float[] p) { p = Unsqueeze<axes = [0]>(x) },
        else_branch = e () => (float[] q) { q = Unsqueeze<axes = [1]>(x) }> }"""
    graph = load(parse(text, 11)).graph
    for each in (graph, specialise(graph, [(3,), ()])):
        written = to_onnx(each.nodes[0].attributes["else_branch"])
        assert opset_of(to_onnx(each)) == opset_of(written) == 11
        assert run_onnxruntime(written, {"x": normal(3)})[0].shape == (3, 1)


def test_a_partition_knows_its_opset():
    toy = Toy()
    proto = parse("(float[3] x) => (float[3] y) { r = Relu(x) n = Neg(r) y = Relu(n) }", 12)
    InferenceSession(proto, providers=[TOY], manager=manager_with(toy)).close()
    (written,) = map(to_onnx, toy.compiled)
    assert (opset_of(written), operators(written)) == (12, ["Neg"])


def test_a_function_body_that_needs_a_later_opset_gets_the_lowest_that_will_do():
    proto, feed = build(17, "ReduceL2", [X], 1, {"axes": [1]})
    graph = load(proto).graph
    nodes = tuple(expand_function(graph.nodes[0]))
    written = to_onnx(Graph(nodes, graph.inputs, graph.outputs, opsets=graph.opsets))
    assert opset_of(written) == 17
    assert_same(run_onnxruntime(written, feed), run_onnxruntime(proto, feed))

    graph = load(build(21, "Trilu", [X], 1, {})[0]).graph
    assert opset_of(to_onnx(Graph(graph.nodes, graph.inputs, graph.outputs, "", {"": 9}))) == 14


def test_a_loop_may_pass_a_sequence_through_where_identity_takes_none():
    text = """(float[2] x, int64 n) => (seq(float[2]) y) { s = SequenceConstruct(x, x)
        y = Loop(n, "", s) <body = b (int64 i, bool c, seq(float[2]) t)
            => (bool d, seq(float[2]) t) { d = Identity(c) }> }"""
    proto, feed = parse(text, 13), {"x": normal(2), "n": np.array(2)}
    written = to_onnx(load(proto).graph)
    assert opset_of(written) == 13
    np.testing.assert_array_equal(run_onnxruntime(written, feed), [[feed["x"]] * 2])


def narrows(old, new):
    """Whether going back from `new` to `old` takes more than their schemas can tell."""
    gone = old.attributes.keys() - new.attributes.keys() - {"spatial"}
    changed = [
        name
        for name, attribute in old.attributes.items()
        if name not in gone | {"spatial"}
        and attribute.default_value != new.attributes[name].default_value
    ]
    return bool(gone or changed)


def test_every_version_that_dropped_or_changed_an_attribute_has_a_conversion():
    history = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        history[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    missing = {
        (name, new.since_version)
        for name, versions in history.items()
        for old, new in pairwise(versions)
        if (new.domain or new.since_version > OLDEST)
        and not versions[-1].deprecated
        and narrows(old, new)
        and new.since_version not in [before for before, _ in CONVERSIONS.get(name, ())]
    }
    assert missing == set()
    assert onnx.defs.onnx_opset_version() == OPSET, "Read the new opset's changes, then add it."
