import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import InferenceSession, OrtError, SessionOptions, count_transfers
from ortcore_providers import Declined
from tests.support.models import model, node, ramp, tensor, weighted
from tests.support.providers import (
    SIMULATED,
    TOY,
    Toy,
    ToyProgram,
    bytes_in_use,
    manager_with,
    simulated,
)

X = ramp(2, 3)


def session_on(proto, *providers, toy=None):
    return InferenceSession(proto, providers=providers, manager=manager_with(toy or Toy()))


def chain(outputs=("y",)):
    nodes = [
        node("Add", ["x", "w"], ["a"], "add"),
        node("Neg", ["a"], ["b"], "neg"),
        node("Mul", ["b", "a"], ["y"], "mul"),
    ]
    return model(nodes, [tensor("x", ["n", 3])], [tensor(name) for name in outputs], w=ramp(3))


def loop(iterations):
    nodes = [node("Add", ["s", "x"], ["sum"], "add"), node("Mul", ["sum", "sum"], ["row"], "mul")]
    flag = tensor("go", [], TensorProto.BOOL)
    inputs = [tensor("i", [], TensorProto.INT64), flag, tensor("s", [2, 3])]
    body = helper.make_graph(nodes, "body", inputs, [flag, tensor("sum"), tensor("row")])
    nodes = [node("Loop", ["n", "", "x"], ["y", "rows"], "loop", body=body)]
    return model(
        nodes, [tensor("x", [2, 3])], [tensor("y"), tensor("rows")], n=np.int64(iterations)
    )


def counted(session, feed):
    with count_transfers() as count:
        session.run(None, feed)
    return count.copies, count.bytes


def test_each_node_has_its_provider_and_the_earlier_ones_reasons():
    options = SessionOptions()
    options.add_session_config_entry("session.disable_lowerings", "1")  # Or Neg would be a Mul.
    providers = [simulated("Add,Mul"), TOY]
    session = InferenceSession(chain(), options, providers, manager=manager_with(Toy()))
    explanation = session.explain()

    assert [(n.name, n.op_type, n.provider, n.partition) for n in explanation.nodes] == [
        ("add", "Add", SIMULATED, 0),
        ("neg", "Neg", TOY, 1),
        ("mul", "Mul", SIMULATED, 2),
    ]
    assert [n.declined for n in explanation.nodes] == [
        {},
        {SIMULATED: "Neg is not in the 'operators' option"},
        {},
    ]
    assert [(copy.value, copy.cause, copy.partition) for copy in explanation.copies] == [
        ("x", "input", 0),
        ("a", "between partitions", 1),
        ("b", "between partitions", 2),
        ("y", "output", None),
    ]
    assert "Simulated: Neg is not in the 'operators' option" in str(explanation)
    with pytest.raises(dataclasses.FrozenInstanceError):
        explanation.nodes[0].name = "other"


def test_a_partition_given_back_has_that_reason():
    toy = Toy(compile=lambda partition, context: Declined("too big"))
    explanation = session_on(chain(), TOY, SIMULATED, toy=toy).explain()
    assert [n.declined for n in explanation.nodes] == [{TOY: "too big"}] * 3


@pytest.mark.parametrize("outputs", ["y", "yab", "yx", "yw"])
@pytest.mark.parametrize(
    "providers",
    [
        [TOY],
        [SIMULATED],
        [simulated("Add,Mul"), TOY],
        [simulated("Neg"), TOY],
        [simulated("Neg"), simulated(device_id=1)],
    ],
    ids=["host", "device", "device-host-device", "host-device-host", "two devices"],
)
@pytest.mark.parametrize("rows", [0, 2])
def test_the_predicted_copies_are_those_counted(providers, outputs, rows):
    session = session_on(chain(outputs), *providers)
    copies = session.explain({"x": [rows, 3]}).copies
    predicted = len(copies), sum(copy.nbytes for copy in copies)
    assert predicted == counted(session, {"x": ramp(rows, 3)})


def test_an_overridable_initializer_is_not_copied_unless_it_is_fed():
    proto = chain()
    proto.graph.input.append(tensor("w", [3]))
    session = session_on(proto, SIMULATED)
    assert [copy.value for copy in session.explain().copies] == ["x", "y"]
    assert counted(session, {"x": X})[0] == 2


def test_a_dynamic_copy_has_a_shape_but_no_bytes():
    copy = session_on(chain(), SIMULATED).explain().copies[0]
    assert (copy.type, copy.shape, copy.nbytes) == ("float32", ("n", 3), None)
    assert (copy.source, copy.target) == ("host", f"{SIMULATED}:0")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": [1]}, "no input 'z'"),
        ({"x": [2, 4]}, r"\[2, 4\], but the model declares float32\[n, 3\]"),
        ({"x": [-1, 3]}, "0 or more"),
        ({"x": X}, "not a list of sizes"),
        ([2, 3], "must be a dict"),
    ],
)
def test_bad_input_shapes_are_refused(shapes, message):
    with pytest.raises(OrtError, match=message):
        session_on(chain(), SIMULATED).explain(shapes)


@pytest.mark.parametrize("providers", [[SIMULATED], [simulated("Mul"), TOY], [TOY]], ids=str)
@pytest.mark.parametrize("iterations", [2, 5])
def test_a_loops_copies_say_how_often_they_happen(providers, iterations):
    session = session_on(loop(iterations), *providers)
    explanation = session.explain()
    times = {
        "every run": 1,
        "first iteration": 1,
        "each iteration": iterations,
        "each later iteration": iterations - 1,
    }

    assert sum(times[copy.when] for copy in explanation.copies) == counted(session, {"x": X})[0]
    outer, *inner = explanation.partitions
    assert (outer.provider, outer.operators) == (None, {"Loop": 1})
    assert {(each.parent, each.body) for each in inner} == {(0, "body")}


def test_an_output_is_copied_only_after_the_branch_that_leaves_it_on_a_device():
    def branch(op_type):
        return helper.make_graph([node(op_type, ["x"], [op_type])], "b", [], [tensor(op_type)])

    nodes = [node("If", ["c"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs"))]
    proto = model(nodes, [tensor("c", [], TensorProto.BOOL), tensor("x", [2, 3])], [tensor("y")])
    session = session_on(proto, simulated("Neg"), TOY)

    assert [(copy.value, copy.when) for copy in session.explain().copies] == [
        ("x", "in then_branch"),
        ("y", "after some paths"),
    ]
    assert [counted(session, {"c": np.array(c), "x": X})[0] for c in (True, False)] == [2, 0]


def test_a_node_of_a_functions_body_names_the_function():
    proto = model([node("HardSwish", ["x"], ["y"], "swish")], [tensor("x")], [tensor("y")])
    toy = Toy(operators=("HardSigmoid", "Mul"))
    options = SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    nodes = InferenceSession(proto, options, [TOY], manager=manager_with(toy)).explain().nodes
    assert [n.op_type for n in nodes] == ["HardSigmoid", "Mul"]
    assert {n.function for n in nodes} == {"HardSwish node 'swish'"}
    assert nodes[0].function_declined[TOY] == "no HardSwish in the toy box"


def test_weights_are_listed_with_the_allocator_that_holds_them():
    manager = manager_with()
    session = InferenceSession(weighted("Add", ramp(256)), providers=[SIMULATED], manager=manager)
    explanation = session.explain()
    (weight,) = explanation.weights

    assert (weight.names, weight.provider, weight.allocator) == (("w",), SIMULATED, "read_only")
    assert (weight.layout, weight.sealed, weight.partitions) == (None, True, (0,))
    assert weight.nbytes == bytes_in_use(manager, SIMULATED)["read_only"] == 1024
    session.close()
    assert bytes_in_use(manager, SIMULATED)["read_only"] == 0
    assert "read_only" in str(explanation)


def test_packed_weights_and_a_vendors_own_are_listed():
    class Packing(ToyProgram):
        private_weight_bytes = 5000

        def __init__(self, partition, context, log):
            self.log, weight = log, partition.nodes[0].inputs[1]
            self.packed = context.packed_weight([weight], "tiles", 64, lambda _, out: out.fill(0))

    weights = session_on(weighted("Add", ramp(3)), TOY, toy=Toy(program=Packing)).explain().weights
    assert [(each.allocator, each.layout, each.nbytes, each.sealed) for each in weights] == [
        ("default", "tiles", 64, False),
        (None, None, 5000, False),
    ]


@pytest.mark.parametrize("iterations", [2, 5])
def test_a_value_captured_by_a_branch_inside_a_loop_is_copied_at_each_iteration(iterations):
    def branch(op_type):
        return helper.make_graph([node(op_type, ["x"], [op_type])], "b", [], [tensor(op_type)])

    flag = tensor("go", [], TensorProto.BOOL)
    choice = node("If", ["c"], ["row"], then_branch=branch("Neg"), else_branch=branch("Abs"))
    inputs = [tensor("i", [], TensorProto.INT64), flag]
    body = helper.make_graph([choice], "body", inputs, [flag, tensor("row")])
    nodes = [node("Loop", ["n", ""], ["rows"], body=body)]
    inputs = [tensor("c", [], TensorProto.BOOL), tensor("x", [2, 3])]
    proto = model(nodes, inputs, [tensor("rows")], n=np.int64(iterations))
    session = session_on(proto, simulated("Neg"), TOY)

    assert [(copy.value, copy.when) for copy in session.explain().copies] == [
        ("x", "each iteration, in then_branch"),
        ("row", "each iteration, after some paths"),
        ("rows", "every run"),
    ]
    assert counted(session, {"c": np.array(True), "x": X})[0] == 2 * iterations + 1
