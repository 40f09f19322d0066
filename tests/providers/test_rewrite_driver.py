import logging

import pytest

from ortcore_providers import Fail, Node, apply_rewrites, rewrite
from tests.support.graphs import load, operators, parse


@rewrite("Neg")
def cancel_negations(outer, context):
    inner = context.producer(outer.inputs[0], "Neg")
    return inner and Node("Identity", inner.inputs, outer.outputs)


@rewrite("Sqrt")
def root_of_square(root, context):
    square = context.producer(root.inputs[0], "Mul")
    if context.readers(root.inputs[0]) > 1:
        return "the square has another reader"
    return square and Node("Abs", square.inputs[:1], root.outputs)


def graph_of(body):
    return load(parse(f"(float[N] x, bool c) => (float[N] y) {{ {body} }}")).graph


def test_a_fused_node_remembers_what_it_stands_for_through_two_passes():
    graph = graph_of("a = Mul(x, x) dead = Relu(a) y = Sqrt(a)")
    once = apply_rewrites(graph, [root_of_square])
    rename = rewrite("Abs")(lambda node, context: Node("Sign", node.inputs, node.outputs))
    (node,) = apply_rewrites(once, [rename]).nodes
    assert [origin.op_type for origin in node.origins] == ["Mul", "Sqrt"]
    assert set(node.origins) <= set(graph.nodes)


def test_a_side_node_stands_for_the_nodes_of_its_kind_that_it_replaces():
    @rewrite("Add")
    def share(node, context):
        first = context.producer(node.inputs[0], "Neg")
        once = context.new_value(node.inputs[0])
        return [Node("Neg", first.inputs, (once,)), Node("Sum", (once, once), node.outputs)]

    nodes = apply_rewrites(graph_of("a = Neg(x) b = Neg(x) y = Add(a, b)"), [share]).nodes
    assert [[origin.op_type for origin in n.origins] for n in nodes] == [["Neg", "Neg"], ["Add"]]


def test_the_interface_and_untouched_nodes_stay_the_same_objects():
    graph = graph_of("r = Abs(x) a = Relu(r) b = Neg(a) y = Neg(b)")
    result = apply_rewrites(graph, [cancel_negations])
    assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
    assert result.nodes[0] is graph.nodes[0]
    assert operators(result) == {"Abs": 1, "Relu": 1}
    assert result.nodes[1].outputs == graph.outputs


def test_an_output_that_is_an_input_is_written_by_an_identity():
    result = apply_rewrites(graph_of("a = Neg(x) y = Neg(a)"), [cancel_negations])
    assert operators(result) == {"Identity": 1}


def test_readers_are_counted_through_a_dropped_node():
    graph = graph_of("s = Mul(x, x) a = Neg(s) b = Neg(a) r = Sqrt(b) y = Add(r, s)")
    result = apply_rewrites(graph, [cancel_negations, root_of_square])
    assert [node.op_type for node in result.nodes] == ["Mul", "Sqrt", "Add"]
    assert result.nodes[1].inputs == result.nodes[0].outputs


def test_a_value_that_a_body_captures_is_still_written():
    graph = graph_of(
        """a = Neg(x) b = Neg(a)
        y = If(c) <then_branch = t () => (float[N] p) { p = Relu(b) },
                   else_branch = e () => (float[N] q) { q = Abs(x) }>"""
    )
    assert apply_rewrites(graph, [cancel_negations]).captures == ()


def test_a_reason_for_declining_is_logged(caplog):
    graph = graph_of("s = Mul(x, x) r = Sqrt(s) y = Add(r, s)")
    with caplog.at_level(logging.DEBUG, "ortcore.rewrites"):
        assert apply_rewrites(graph, [root_of_square]).nodes == graph.nodes
    assert "the square has another reader" in caplog.text


def test_a_replacement_that_is_not_accepted_is_not_made():
    graph = graph_of("s = Mul(x, x) y = Sqrt(s)")
    result = apply_rewrites(graph, [root_of_square], accept=lambda node: node.op_type != "Abs")
    assert result.nodes == graph.nodes


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda node, context: Node("Neg", node.inputs, node.outputs), "never end"),
        (lambda n, context: Node("Abs", n.inputs, (context.new_value(n.writes[0]),)), "not write"),
    ],
)
def test_a_faulty_rule_is_an_error(function, message):
    with pytest.raises(Fail, match=message):
        apply_rewrites(graph_of("y = Neg(x)"), [rewrite("Neg")(function)])


def test_a_long_chain_collapses_without_recursion():
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(3000))
    result = apply_rewrites(graph_of(f"v0 = Abs(x) {chain} y = Relu(v3000)"), [cancel_negations])
    assert operators(result) == {"Abs": 1, "Relu": 1}
    assert sum(len(node.origins or [node]) for node in result.nodes) == 3002
