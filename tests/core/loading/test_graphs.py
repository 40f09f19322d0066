import numpy as np
import pytest
from onnx import AttributeProto, helper
from onnx import TensorProto as T

from ortcore._loading import LoadOptions, limits, load_model
from ortcore.errors import InvalidArgument, InvalidGraph
from ortcore_providers import Constant, ElementType, TensorType
from tests.support.models import model, node, ramp, tensor, unary, weighted

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


def of(*nodes, opset=21, functions=(), **weights):
    proto = model(list(nodes), [tensor("x", [2, 3])], [tensor("y")], opset, **weights)
    proto.functions.extend(functions)
    return proto


def function(name, nodes, inputs=("a",), outputs=("b",), **rest):
    return helper.make_function("local", name, inputs, outputs, nodes, OPSETS, **rest)


def call(name, inputs=("a",), outputs=("b",), **attributes):
    return node(name, inputs, outputs, domain="local", **attributes)


def referring(proto, name, to, kind):
    proto.attribute.add(name=name, ref_attr_name=to, type=kind)
    return proto


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [tensor(nodes[-1].output[0])])


def operators(proto):
    return [each.op_type for each in load_model(proto).graph.walk()]


def test_a_long_reversed_chain_is_sorted_without_recursion():
    nodes = [node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(3000)]
    graph = load_model(model(nodes[::-1], [tensor("v0")], [tensor("v3000")])).graph
    assert [each.outputs[0].name for each in graph.nodes] == [each.output[0] for each in nodes]


def test_captures_are_the_outer_values_and_names_are_unique():
    body = branch(node("Neg", ["later"], ["t"]), node("Add", ["t", "x"], ["y"]))
    graph = load_model(
        of(
            node("If", ["go"], ["t"], then_branch=body, else_branch=body),
            node("Abs", ["x"], ["later"]),
            node("Relu", ["t"], ["y"]),
            go=True,
        )
    ).graph
    assert [each.outputs[0].name for each in graph.nodes] == ["later", "t", "y"]
    for inner in graph.nodes[1].subgraphs:
        assert set(inner.captures) == {graph.inputs[0], graph.nodes[0].outputs[0]}
    assert len({each.outputs[0].name for each in graph.walk()}) == 7
    assert len({each.name for each in graph.walk()}) == 7


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (of(node("Add", ["x", "y"], ["a"]), node("Neg", ["a"], ["y"])), "cycle"),
        (of(node("Neg", ["y"], ["y"])), "cycle"),
        (of(node("Neg", ["ghost"], ["y"], "n")), "Neg node 'n' reads 'ghost'"),
        (of(node("Neg", ["x"], ["z"])), "output of graph 'graph' reads 'y'"),
        (of(node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])), "already defined"),
        (of(node("Rellu", ["x"], ["y"], "n")), "'n'.*'Rellu'.*'ai.onnx'.*Did you mean Relu"),
        (of(node("Zork", ["x"], ["y"], domain="acme")), "'Zork' of domain 'acme'.*provider"),
        (of(node("Gelu", ["x"], ["y"]), opset=13), "came in opset 20"),
        (of(node("Add", ["x"], ["y"])), "1 inputs, but takes 2"),
        (of(node("Sum", [], ["y"])), "takes at least 1"),
        (of(node("Neg", ["x"], ["y", "z"])), "2 outputs, but takes 1"),
        (of(node("Add", ["", "x"], ["y"])), "omits its input 'A'"),
        (of(node("Concat", ["x"], ["y"])), "required attribute 'axis'"),
        (of(node("Concat", ["x"], ["y"], axis=0.5)), "'axis' of type float, but it must be int"),
        (of(node("Softmax", ["x"], ["y"], axes=1)), "unknown attribute 'axes'"),
        (of(node("Add", ["x", "w"], ["y"]), w=1), r"one type.*float.*int64"),
        (of(node("Not", ["x"], ["y"])), r"tensor\(float\), but must be one of tensor\(bool\)"),
        (of(node("SequenceAt", ["x", "i"], ["y"]), i=0), "seq"),
        (of(node("Cast", ["x"], ["y"], to=99)), "Cast"),
        (of(node("MatMul", ["x", "x"], ["y"])), r"MatMul.*\[2, 3\]"),
        (of(node("Shape", ["x"], ["y"])), r"Output 'y'.*float.*int64"),
        (of(node("Constant", [], ["y"])), "one value attribute"),
        (of(node("Split", ["x"], ["y", "z"], num_outputs=3)), "num_outputs=3"),
        (model([], [helper.make_empty_tensor_value_info("x")], []), "'x' has no type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_graph_is_refused_with_its_cause(proto, cause):
    with pytest.raises(InvalidGraph, match=cause):
        load_model(proto)


def test_what_real_files_do_is_tolerated():
    shape = [-1, "past + new", "?", "?"]
    nodes = [node("Softmax", ["x"], ["y"], domain="ai.onnx", __note="tool")]
    proto = model(nodes, [tensor("x", shape)], [tensor("y", shape)], 13)
    for domain, version in (("ai.onnx", 13), ("unused", 1000), ("ai.onnx.ml", 99)):
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.append(function("Unused", [node("Nonsense", ["ghost"], ["b"])]))
    loaded = load_model(proto)
    declared = TensorType(ElementType.FLOAT, (None, "past + new", "?", "?"))
    assert loaded.graph.inputs[0].type == declared
    assert loaded.outputs == (("y", declared),)
    assert loaded.graph.nodes[0].attributes == {"axis": -1}


def test_metadata_is_reported():
    proto = unary("Neg")
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "text"
    helper.set_model_props(proto, {"character": "a\nb"})
    metadata = load_model(proto).metadata
    assert (metadata.producer_name, metadata.version, metadata.description) == ("maker", 7, "text")
    assert (metadata.graph_name, metadata.custom_metadata_map) == ("graph", {"character": "a\nb"})


@pytest.mark.parametrize(("ir", "overridable"), [(3, False), (4, True)])
def test_an_initializer_listed_as_an_input_is_overridable_from_ir_4(ir, overridable):
    proto = weighted("Add", ramp(2))
    proto.graph.input.append(tensor("w", ["n"]))
    proto.ir_version = ir
    loaded = load_model(proto)
    w = loaded.graph.nodes[0].inputs[1]
    assert (w in loaded.graph.inputs, w.constant is None) == (overridable, overridable)
    assert w.shape == (("n",) if overridable else (2,))
    assert (w.constant or loaded.defaults[w]).numpy().tolist() == [1, 2]


def test_replacement_initializers_are_used_and_checked():
    proto = weighted("Add", ramp(2))
    proto.graph.initializer[0].data_location = T.EXTERNAL  # And nowhere to be found.

    def load(name, array):
        return load_model(proto, LoadOptions(initializers={name: Constant.from_numpy(array)}))

    assert load("w", -ramp(2)).graph.nodes[0].inputs[1].constant.numpy().tolist() == [-1, -2]
    for name, array, cause in (
        ("v", ramp(2), "none of that name"),
        ("w", ramp(3), r"\[3\].*\[2\]"),
        ("w", np.ones(2), "float64.*float32"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            load(name, array)


def test_free_dimensions_are_overridden():
    x = helper.make_tensor_value_info("x", T.FLOAT, ["n", None, 3], "", ["", "DATA_TIME", "FIXED"])
    proto = model([node("Neg", ["x"], ["y"])], [x], [tensor("y", ["n", None, 3])])
    options = LoadOptions(dimensions_by_name={"n": 4}, dimensions_by_denotation={"data_time": 5})
    loaded = load_model(proto, options)
    assert loaded.graph.inputs[0].shape == loaded.outputs[0][1].shape == (4, 5, 3)
    proto = model([node("Neg", ["x"], ["y"])], [x], [tensor("y", ["n", "time", 3])])
    loaded = load_model(proto, LoadOptions(dimensions_by_denotation={"DATA_TIME": 5}))
    assert loaded.outputs[0][1].shape == ("n", 5, 3)
    with pytest.raises(InvalidArgument, match="axis 2 of input 'x' to 9"):
        load_model(proto, LoadOptions(dimensions_by_denotation={"FIXED": 9}))


def test_functions_are_inlined_with_their_attributes_defaults_and_opsets():
    leaky = referring(node("LeakyRelu", ["t"], ["b"]), "alpha", "slope", AttributeProto.FLOAT)
    inner = function(
        "Inner",
        [node("Clip", ["a", "low"], ["t"]), leaky],
        inputs=["a", "low"],
        attribute_protos=[helper.make_attribute("slope", 0.25)],
    )
    outer = function("Outer", [referring(call("Inner"), "slope", "s", AttributeProto.FLOAT)])
    old = function("Outer", [node("Unsqueeze", ["a"], ["b"], axes=[0])], overload="old")
    old.opset_import[0].version = 11
    graph = load_model(
        of(
            call("Outer", ["x"], ["t"], s=0.5),
            call("Outer", ["t"], ["u"]),
            call("Outer", ["u"], ["y"], overload="old"),
            functions=[inner, outer, old],
        )
    ).graph
    assert [each.op_type for each in graph.nodes] == ["Clip", "LeakyRelu"] * 2 + ["Unsqueeze"]
    assert [each.attributes["alpha"] for each in graph.nodes[1::2]] == [0.5, 0.25]
    assert len({each.outputs[0].name for each in graph.nodes}) == 5
    assert (graph.outputs[0].name, graph.outputs[0].shape) == ("y", (1, 2, 3))


def choosing():
    """An If both of whose branches are the enclosing function's attribute `g`."""
    choice = node("If", ["a"], ["b"])
    for name in ("then_branch", "else_branch"):
        referring(choice, name, "g", AttributeProto.GRAPH)
    return choice


def test_a_graph_passed_to_a_function_reads_the_callers_names():
    choose = call("Choose", ["go"], ["y"], g=branch(node("Neg", ["a"], ["t"])))
    functions = [function("Choose", [choosing()], attributes=["g"])]
    graph = load_model(of(node("Abs", ["x"], ["a"]), choose, functions=functions, go=True)).graph
    assert [body.captures for body in graph.nodes[1].subgraphs] == [graph.nodes[0].outputs] * 2


def test_recursive_functions_are_refused():
    functions = [function("F", [call("G")]), function("G", [call("F")])]
    with pytest.raises(InvalidGraph, match="'F' is recursive"):
        load_model(of(call("F", ["x"], ["y"]), functions=functions))


def test_functions_that_double_at_each_level_are_refused_before_they_expand():
    functions = [function("F0", [node("Neg", ["a"], ["b"])])]
    for level in range(25):
        calls = [call(f"F{level}", ["a"], ["t"]), call(f"F{level}", ["t"], ["b"])]
        functions.append(function(f"F{level + 1}", calls))
    with pytest.raises(InvalidGraph, match=r"Expanding.*limit"):
        load_model(of(call("F25", ["x"], ["y"]), functions=functions))


def test_graph_arguments_that_double_at_each_level_are_refused_before_they_expand():
    nested = node("Neg", ["x"], ["t"])
    for _ in range(22):
        nested = call("Choose", ["go"], ["t"], g=branch(nested))
    functions = [function("Choose", [choosing()], attributes=["g"])]
    with pytest.raises(InvalidGraph, match=r"Expanding.*limit"):
        load_model(of(nested, node("Neg", ["t"], ["y"]), functions=functions, go=True))


def test_a_long_attribute_counts_at_each_use(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    uses = [
        referring(node("Constant", [], [f"c{index}"]), "value_ints", "long", AttributeProto.INTS)
        for index in range(100)
    ]
    functions = [function("F", [*uses, node("Neg", ["a"], ["b"])], attributes=["long"])]
    assert operators(of(call("F", ["x"], ["y"], long=[0]), functions=functions)) == ["Neg"]
    with pytest.raises(InvalidGraph, match="limit"):
        load_model(of(call("F", ["x"], ["y"], long=[0] * 5000), functions=functions))


def test_a_deep_chain_of_functions_is_refused():
    functions = [function(f"F{level}", [call(f"F{level + 1}")]) for level in range(2000)]
    with pytest.raises(InvalidGraph, match="nested"):
        load_model(of(call("F0", ["x"], ["y"]), functions=functions))


def nested_ifs(depth):
    proto = of(go=True)
    graph = proto.graph
    for _ in range(depth):
        choice = graph.node.add(op_type="If", input=["go"], output=["y"])
        choice.attribute.append(
            helper.make_attribute("else_branch", branch(node("Neg", ["x"], ["y"])))
        )
        graph = choice.attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.append(node("Neg", ["x"], ["y"]))
    return proto


def test_subgraphs_nest_up_to_the_limit():
    assert operators(nested_ifs(limits.MAX_NESTING)).count("If") == limits.MAX_NESTING
    for depth in (limits.MAX_NESTING + 1, limits.MAX_NESTING + 5, 500):
        with pytest.raises(InvalidGraph, match="nested"):
            load_model(nested_ifs(depth))


@pytest.mark.parametrize("limit", ["MAX_NODES", "MAX_FIELDS"])
def test_too_many_nodes_are_refused(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 100)
    nodes = [node("Neg", ["x"], [f"y{index}"]) for index in range(101)]
    with pytest.raises(InvalidGraph, match="limit"):
        load_model(model(nodes, [tensor("x")], [tensor("y0")]))
