import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

from ortcore._loading import LoadOptions, load_model, specialise
from ortcore.errors import InvalidGraph
from ortcore_providers import ElementType, TensorType
from tests.support.models import minilm_path, model, node, ramp, tensor


def sizes(value):
    """The part of a hint that a provider may trust."""
    return value.shape and tuple(size if isinstance(size, int) else None for size in value.shape)


def hint(nodes, *inputs, **weights):
    proto = model(nodes, list(inputs), [helper.make_empty_tensor_value_info("y")], **weights)
    return sizes(load_model(proto).graph.outputs[0])


def reshaped_like(source):
    """y = x.reshape(*source.shape[:2], -1, 4)."""
    return [
        node("Shape", [source], ["lead"], end=2),
        node("Concat", ["lead", "tail"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ]


def loop(*nodes):
    inputs = [tensor("i", [], T.INT64), tensor("go", [], T.BOOL), tensor("a", [2, 3])]
    outputs = [tensor("go", [], T.BOOL), tensor("b", [2, 3]), tensor("a", [2, 3])]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    nodes = [node("Loop", ["n", "", "x"], ["y", "all"], body=body)]
    return model(
        nodes, [tensor("x", [2, 3]), tensor("n", [], T.INT64)], [tensor("y"), tensor("all")]
    )


def test_declared_shapes_never_become_hints():
    nodes = [node("Neg", ["x"], ["t"]), node("Abs", ["t"], ["y"])]
    proto = model(nodes, [tensor("x", ["n", 3])], [tensor("y", [1, 7])])
    proto.graph.value_info.append(tensor("t", [1, 3, 5], T.INT64))
    loaded = load_model(proto)
    assert [each.outputs[0].shape for each in loaded.graph.nodes] == [("n", 3)] * 2
    assert loaded.outputs[0][1].shape == ("n", 3)


def test_a_size_cancels_against_itself_but_not_against_its_name():
    x, other = tensor("x", ["b", "s", 24]), tensor("other", ["b", "s", 24])
    assert hint(reshaped_like("x"), x, tail=[-1, 4]) == (None, None, 6, 4)
    assert hint(reshaped_like("other"), x, other, tail=[-1, 4]) == (None, None, None, 4)


def test_the_value_of_an_overridable_initializer_is_not_assumed():
    nodes = [node("Reshape", ["x", "target"], ["y"])]
    assert hint(nodes, tensor("x", [6]), target=[2, 3]) == (2, 3)
    assert hint(nodes, tensor("x", [6]), tensor("target", [2], T.INT64), target=[2, 3]) == (
        None,
        None,
    )


def test_sizes_pass_through_the_expand_of_pytorch():
    nodes = [
        node("Shape", ["other"], ["lead"], end=1),
        node("Concat", ["lead", "tail"], ["wanted"], axis=0),
        node("Shape", ["wanted"], ["rank"]),
        node("ConstantOfShape", ["rank"], ["ones"], value=helper.make_tensor("", T.INT64, [], [1])),
        node("Mul", ["ones", "minus"], ["kept"]),
        node("Equal", ["wanted", "kept"], ["is_kept"]),
        node("Where", ["is_kept", "ones", "wanted"], ["target"]),
        node("Expand", ["x", "target"], ["y"]),
    ]
    inputs = tensor("x", [1, 1, 8]), tensor("other", ["n"])
    assert hint(nodes, *inputs, tail=[5, -1], minus=-1) == (None, 5, 8)


def test_a_size_that_depends_on_rounding_is_not_given():
    nodes = [node("Resize", ["x", "", "scales"], ["y"])]
    scales = np.array([1, 2, 0.7], np.float32)  # 10 * 0.7f is 7 as a float, but less as a double.
    assert hint(nodes, tensor("x", [3, 4, 10]), scales=scales) == (3, 8, None)


def test_a_loop_keeps_only_the_sizes_that_every_iteration_has():
    steady = load_model(loop(node("Neg", ["a"], ["b"]))).graph
    growing = load_model(loop(node("Concat", ["a", "a"], ["b"], axis=0))).graph
    assert [value.shape for value in steady.outputs] == [(2, 3), (None, 2, 3)]
    assert [value.shape for value in growing.outputs] == [(None, 3), (None, None, 3)]
    assert growing.nodes[0].attributes["body"].inputs[2].shape == (None, 3)


def test_branches_give_what_they_share_and_may_hold_shapes_that_do_not_fit():
    def choice(other):
        then = helper.make_graph([node("Neg", ["x"], ["t"])], "then", [], [tensor("t", [2, 3])])
        otherwise = helper.make_graph([other], "else", [], [tensor("t", [2, 3])])
        nodes = [node("If", ["go"], ["y"], then_branch=then, else_branch=otherwise)]
        return hint(nodes, tensor("x", [2, 3]), tensor("go", [], T.BOOL))

    assert choice(node("Concat", ["x", "x"], ["t"], axis=0)) == (None, 3)
    assert choice(node("MatMul", ["x", "x"], ["t"])) is None
    with pytest.raises(InvalidGraph, match=r"If.*int64"):
        choice(node("Shape", ["x"], ["t"]))


def test_providers_rules_mix_with_those_of_onnx():
    def widen(types, attributes):
        return [TensorType(ElementType.DOUBLE, (*types[0].shape, attributes["by"]))]

    nodes = [
        node("Transpose", ["x"], ["a"]),
        node("Widen", ["a"], ["b"], domain="acme", by=5),
        node("SimplifiedLayerNormalization", ["b"], ["c"]),
        node("Transpose", ["c"], ["y"]),
    ]
    proto = model(
        nodes, [tensor("x", [2, 3])], [tensor("y", None, T.DOUBLE)], domains=[("acme", 1)]
    )
    rules = {"acme.Widen": widen, "SimplifiedLayerNormalization": lambda types, _: types * 2}
    graph = load_model(proto, LoadOptions(type_rules=lambda: rules)).graph
    assert graph.outputs[0].type == TensorType(ElementType.DOUBLE, (5, 2, 3))
    assert specialise(graph, [None]).outputs[0].type == graph.outputs[0].type
    for broken in (lambda types, _: types[3], lambda *_: [], lambda *_: ["float"]):
        rules["acme.Widen"] = broken
        with pytest.raises(InvalidGraph, match=r"acme\.Widen.*type rule"):
            load_model(proto, LoadOptions(type_rules=lambda: rules))


def test_providers_are_not_asked_about_standard_models():
    proto = model([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y")])
    assert load_model(proto, LoadOptions(type_rules=pytest.fail)).graph.nodes


def test_specialising_fixes_shapes_and_keeps_names_and_constants():
    nodes = [node("Add", ["in", "w"], ["x"]), *reshaped_like("x")]
    proto = model(nodes, [tensor("in")], [tensor("y")], w=ramp(24), tail=[-1, 4])
    general = load_model(proto).graph
    exact = specialise(general, [(2, 5, 24)])
    assert (general.outputs[0].shape, exact.outputs[0].shape) == (None, (2, 5, 6, 4))
    assert [each.name for each in exact.nodes] == [each.name for each in general.nodes]
    assert exact.nodes[0].inputs == (exact.inputs[0], general.nodes[0].inputs[1])


def test_specialising_reaches_captures_in_bodies():
    proto = loop(node("Add", ["a", "x"], ["b"]))
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    exact = specialise(load_model(proto).graph, [(4, 7), None])
    assert exact.nodes[0].attributes["body"].captures == (exact.inputs[0],)
    assert [value.shape for value in exact.outputs] == [(4, 7), (None, 4, 7)]


def test_minilm_has_every_rank_and_head_size_and_specialises_fully():
    graph = load_model(minilm_path()).graph
    assert all(value.shape is not None for each in graph.nodes for value in each.writes)
    reshapes = {sizes(each.outputs[0]) for each in graph.nodes if each.op_type == "Reshape"}
    assert reshapes == {(None, None, 12, 32), (None, None, 384)}
    exact = specialise(graph, [(2, 9)] * 3)
    assert all(None not in sizes(value) for each in exact.nodes for value in each.writes)
    assert exact.outputs[0].shape == (2, 9, 384)
