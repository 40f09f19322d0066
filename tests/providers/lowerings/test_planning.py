"""When the planner gives a provider a lowering, and what `explain` says of it."""

from unittest.mock import Mock

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import InferenceSession, SessionOptions
from ortcore.errors import InvalidArgument, NotImplemented
from ortcore.testing._outcomes import Failure
from ortcore.testing._verification import Run, verify_outputs
from ortcore_providers import PRIMITIVES
from ortcore_providers._lowerings.index import lowered_operators
from tests.support.cli import ortcore, ortcore_json
from tests.support.cpu import sample
from tests.support.lowerings import primitives_session
from tests.support.models import model, node, save, tensor
from tests.support.providers import (
    CPU,
    SIMULATED,
    TOY,
    Toy,
    bytes_in_use,
    manager_with,
    simulated,
)

X = sample((2, 4))


def chain(*operators, shape=("batch", 4)):
    names = ["x", *(f"v{i}" for i in range(len(operators) - 1)), "y"]
    nodes = [
        node(operator, [names[i]] * (1 + (operator == "Add")), [names[i + 1]], name=f"n{i}")
        for i, operator in enumerate(operators)
    ]
    return model(nodes, [tensor("x", shape)], [tensor("y")])


def placed(proto, provider, options=None, feed=None, **settings):
    """Check the results against the CPU's, and return the explanation."""
    feed = feed or {"x": X}
    session = InferenceSession(proto, options, providers=[provider], **settings)
    np.testing.assert_allclose(
        session.run(None, feed), InferenceSession(proto).run(None, feed), 1e-5
    )
    return session.explain()


def providers(explanation):
    return [each.provider for each in explanation.partitions]


def test_the_primitives_are_few_and_have_no_lowering():
    assert len(PRIMITIVES) <= 45
    assert PRIMITIVES.isdisjoint(lowered_operators())


def test_an_accelerator_gets_a_lowering_before_the_cpu_gets_the_node():
    explanation = placed(chain("Add", "Mish", "Flatten", "Softmax"), simulated("primitives"))
    assert providers(explanation) == [SIMULATED]
    origins = {each.function for each in explanation.nodes}
    assert origins == {None, "Mish node 'n1'", "Softmax node 'n3'"}
    assert "Lowered from" in str(explanation)
    assert "from 2 of the model's" in str(explanation)


def test_lowering_stops_at_the_operators_that_the_provider_has():
    explanation = placed(chain("Mish"), simulated("Softplus,Tanh,Mul"))
    assert [each.operator for each in explanation.nodes] == ["Softplus", "Tanh", "Mul"]


def test_the_cpu_keeps_a_node_whose_lowering_is_not_taken_whole():
    provider = simulated("Add,Sub,Div,ReduceMax,ReduceSum")
    explanation = placed(chain("Add", "Softmax"), provider)
    assert [(each.operator, each.provider) for each in explanation.nodes] == [
        ("Add", SIMULATED),
        ("Softmax", CPU),
    ]
    with pytest.raises(NotImplemented, match="its lowering needs Exp"):
        primitives_session(chain("Softmax"), provider[1]["operators"])


def test_a_lowering_that_would_only_add_copies_is_not_used():
    explanation = placed(chain("Cos", "Relu", "Sin"), simulated("Max"))
    assert providers(explanation) == [CPU]
    assert "only add a partition" in explanation.nodes[1].declined[SIMULATED]
    assert providers(placed(chain("Cos", "Relu", "Sin"), simulated("Max,Cos"))) == [SIMULATED, CPU]


def test_an_error_in_a_lowering_names_the_models_node():
    nodes = [node("GatherElements", ["x", "i"], ["y"], name="pick", axis=1)]
    inputs = [tensor("x", ["n", 4]), tensor("i", ["n", 1], TensorProto.INT64)]
    session = primitives_session(model(nodes, inputs, [tensor("y")]))
    with pytest.raises(InvalidArgument, match="lowered from GatherElements node 'pick'"):
        session.run(None, {"x": X, "i": [[0], [4]]})


def test_a_user_can_turn_lowerings_off():
    options = SessionOptions()
    options.add_session_config_entry("session.disable_lowerings", "1")
    explanation = placed(chain("Add", "Softmax"), simulated("primitives"), options)
    assert providers(explanation) == [SIMULATED, CPU]


@pytest.mark.parametrize("lowerings", [True, False])
def test_a_backend_can_opt_out(lowerings):
    manager = manager_with(Toy(operators=("Add", "Mul"), lowerings=lowerings))
    explanation = placed(chain("Add", "Neg"), TOY, manager=manager)
    assert providers(explanation) == ([TOY] if lowerings else [TOY, CPU])


def test_a_partition_that_is_given_back_is_offered_again_without_its_lowerings():
    class Choosy(Toy):
        def compile(self, partition, context):
            has_mul = any(each.op_type == "Mul" for each in partition.nodes)
            return "no Mul after all" if has_mul else super().compile(partition, context)

    manager = manager_with(Choosy(operators=("Add", "Mul")))
    explanation = placed(chain("Add", "Neg"), TOY, manager=manager)
    assert [(n.operator, n.provider) for n in explanation.nodes] == [("Add", TOY), ("Neg", CPU)]


def test_the_bodies_of_control_flow_are_lowered():
    def branch(operator):
        return helper.make_graph([node(operator, ["x"], [operator])], "b", [], [tensor(operator)])

    nodes = [node("If", ["c"], ["y"], then_branch=branch("Relu"), else_branch=branch("Sigmoid"))]
    proto = model(nodes, [tensor("x", [2, 4]), tensor("c", [], TensorProto.BOOL)], [tensor("y")])
    explanation = placed(proto, simulated("primitives"), feed={"x": X, "c": np.array(False)})
    assert providers(explanation) == [None, SIMULATED, SIMULATED]


def test_the_weights_of_a_lowering_are_made_once_and_shared():
    w, manager = sample((64, 64, 3, 3)), manager_with()
    proto = model(
        [node("Conv", ["x", "w"], ["y"])], [tensor("x", [1, 64, 5, 5])], [tensor("y")], w=w
    )
    sessions, used = [], []
    for _ in range(2):
        sessions.append(
            InferenceSession(proto, providers=[simulated("primitives")], manager=manager)
        )
        used.append(bytes_in_use(manager, SIMULATED))
    explanation = sessions[0].explain()
    assert sum(each.nbytes for each in explanation.weights) == w.nbytes
    assert explanation.partitions[0].operators["Slice"] == 9  # Of the input, and none of `w`.
    assert used[0] == used[1]


def test_a_warm_cache_gives_a_lowering_its_weights(tmp_path):
    w, feed = sample((64, 64, 3, 3)), {"x": abs(sample((1, 64, 3, 3)))}
    nodes = [node("Conv", ["x", "w"], ["y"])]
    proto = model(nodes, [tensor("x", ["batch", 64, 3, 3])], [tensor("y")], w=abs(w))
    path, options = save(proto, tmp_path / "m.onnx"), SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(tmp_path / "cache"))
    for _ in range(2):
        assert providers(placed(path, simulated("primitives"), options, feed)) == [SIMULATED]


def test_a_backend_with_fixed_shapes_gets_lowerings():
    manager = manager_with(Toy(operators=("Add", "Mul"), fixed_shapes=True))
    assert providers(placed(chain("Add", "Neg"), TOY, manager=manager)) == [TOY]


def test_the_suite_says_that_a_wrong_result_came_from_a_lowering():
    session = InferenceSession(chain("Relu"), providers=[simulated("primitives")])
    harness = Mock(device=Mock(float16_range=False), backend=lambda _: Mock(tolerance=0.0))
    with pytest.raises(Failure, match="Relu ran as a lowering, so suspect the kernels for Max,"):
        verify_outputs(harness, session, [X], Run({"x": X}, [np.maximum(X, 0)]))


def test_explain_ranks_the_missing_kernels_by_planning_with_each(tmp_path):
    path = save(chain("Add", "Softmax", "Add", "Sigmoid", "Add", "Cos", "Add"), tmp_path / "m.onnx")
    has = "simulated:operators=Add,Sub,Mul,Div,ReduceMax,ReduceSum"
    found = ortcore_json("explain", path, "-p", has)["missing_kernels"]
    gains = [
        (*each["kernels"], each["partitions_removed"], each["copies_removed"]) for each in found
    ]
    assert gains[:2] == [("Cos (float32)", "Exp (float32)", 6, 6), ("Exp (float32)", 4, 4)]
    assert set(gains[2:]) == {(f"{name} (float32)", 2, 2) for name in ("Cos", "Sigmoid", "Softmax")}
    assert found[1]["lowers"] == ["Sigmoid", "Softmax"]

    before, after = (ortcore_json("explain", path, "-p", has + more) for more in ("", ",Exp"))
    assert [len(before[key]) - len(after[key]) for key in ("partitions", "copies")] == [4, 4]
    assert "Missing kernels" in ortcore("explain", path, "-p", has).stdout
