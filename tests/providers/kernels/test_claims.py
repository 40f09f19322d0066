"""Which nodes a kernel table takes, and the reasons that it gives for the others."""

import numpy as np
import pytest

from ortcore_providers import Graph, InvalidArgument, KernelBackend, KernelTable, Node, Value
from tests.support.partitions import Builder, Context

KERNELS = KernelTable()
KERNELS.kernel("Relu", "MaxPool")(lambda call, x: None)
KERNELS.kernel("Conv", "Gather", "Less")(lambda call, a, b: None)
KERNELS.kernel("Concat", dtypes=[np.float32, np.int64])(lambda call, *parts: None)
KERNELS.kernel("Relu", dtypes=[np.int8])(lambda call, x: None)


@KERNELS.kernel(
    "Softmax", decline=lambda node: "last only" if node.attributes["axis"] != -1 else None
)
def softmax(call, x):
    pass


def claim(graph):
    claims = KernelBackend(KERNELS).claim(graph, graph.nodes)
    taken = [node for group in claims.groups for node in group]
    assert sorted([*taken, *claims.reasons], key=graph.nodes.index) == list(graph.nodes)
    return claims


def claimed(graph):
    return [node.op_type for node in graph.nodes if node not in claim(graph).reasons]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.Relu(b.input(np.int8)), None),
        (lambda b: b.Gather(b.input(), b.input(np.int32)), None),
        (lambda b: b.Less(b.input(), 1.0, dtype=bool), None),
        (lambda b: b.Softmax(b.input(), axis=-1), None),
        (lambda b: b.Softmax(b.input(), axis=0), "last only"),
        (lambda b: b.Tanh(b.input()), "no kernel for Tanh"),
        (lambda b: b.Conv(b.input(), 1.0, 1.0), "the Conv kernel does not take 3 inputs"),
        (
            lambda b: b.Relu(b.input(np.float16)),
            "the Relu kernel takes float32, not float16; the Relu kernel takes int8, not float16",
        ),
        (
            lambda b: b.Concat(b.input(object)),
            "'input0' is a tensor(string), and kernels take numeric tensors",
        ),
    ],
)
def test_a_node_is_taken_or_given_a_precise_reason(build, reason):
    b = Builder()
    graph = b.graph(build(b))
    assert claim(graph).reasons.get(graph.nodes[0]) == reason


def test_optional_outputs_are_declined_unless_the_kernel_computes_them():
    x = Builder().input()
    node = Node("MaxPool", (x,), (Value("y", x.type), Value("indices", x.type)))
    assert "optional outputs" in KernelBackend(KERNELS).decline(node)


def test_an_operator_without_a_rule_is_refused_at_registration():
    with pytest.raises(InvalidArgument, match="no standard shape rule for 'Rleu'"):
        KernelTable().kernel("Rleu")(softmax)


def flat_shape(b, x):
    return b.Concat(b.Gather(b.Shape(x), [0]), [-1])


def test_shape_arithmetic_is_grouped_with_its_consumer():
    b = Builder()
    x = b.input()
    graph = b.graph(b.Tanh(b.Relu(b.Reshape(x, flat_shape(b, x)))))
    assert [list(group) for group in claim(graph).groups] == [list(graph.nodes[:-1])]


def test_views_and_shape_arithmetic_among_other_providers_nodes_are_left():
    b = Builder()
    x = b.Tanh(b.input())
    graph = b.graph(b.Relu(b.Tanh(b.Reshape(x, flat_shape(b, x)))))
    assert claimed(graph) == ["Relu"]


def test_shape_queries_and_views_of_a_claimed_result_are_claimed():
    b = Builder()
    x = b.Relu(b.input())
    graph = b.graph(b.Expand(b.Identity(x), flat_shape(b, x)))
    assert claimed(graph) == ["Relu", "Identity", "Shape"]


def test_another_providers_result_is_not_copied_for_its_shape_alone():
    b = Builder()
    x = b.input()
    graph = b.graph(b.Reshape(b.Relu(x), flat_shape(b, b.Tanh(x))))
    assert claimed(graph) == ["Relu", "Gather", "Concat", "Reshape"]


def test_a_final_view_goes_with_its_source():
    b = Builder()
    assert claimed(b.graph(b.Identity(b.Tanh(b.Relu(b.input()))))) == ["Relu"]


def test_a_model_of_nothing_but_views_and_shapes_is_taken():
    b = Builder()
    x = b.input()
    assert claimed(b.graph(b.Identity(x), b.Shape(x))) == ["Identity", "Shape"]


def test_arithmetic_on_data_is_never_slipped_onto_the_host():
    b = Builder()
    assert claimed(b.graph(b.Relu(b.Add(b.input(), 1.0)))) == ["Relu"]


def test_compile_learns_from_its_context_which_inputs_are_on_the_host():
    b = Builder()
    shape = b.Shape(b.Relu(b.input()))
    graph = b.graph(b.Concat(shape, shape))
    on_host = claim(graph).on_host
    assert on_host == {"relu0": False, "shape1": True, "concat2": True}

    partition, context = Graph(graph.nodes[2:], (shape,), graph.outputs), Context()
    assert KernelBackend(KERNELS).compile(partition, context).host_inputs == ()
    context.on_host = on_host
    assert KernelBackend(KERNELS).compile(partition, context).host_inputs == (0,)
