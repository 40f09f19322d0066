import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from ortcore import InferenceSession, SessionManager, SessionOptions, count_transfers
from ortcore.errors import EPFail, InvalidArgument
from ortcore_providers import Claims, Declined
from ortcore_providers._simulated import SimulatedProvider
from tests.support.models import (
    minilm_feed,
    minilm_path,
    model,
    node,
    ramp,
    relative_error,
    tensor,
    weighted,
)
from tests.support.providers import (
    CPU,
    FUNCTIONS,
    SIMULATED,
    TOY,
    Toy,
    bytes_in_use,
    manager_with,
    simulated,
)


def chain(*op_types):
    names = ["x", *(f"t{index}" for index in range(1, len(op_types))), "y"]
    nodes = [node(op, [names[i]], [names[i + 1]]) for i, op in enumerate(op_types)]
    return model(nodes, [tensor("x")], [tensor("y")])


def operators_by_partition(toy):
    return [[each.op_type for each in partition.nodes] for partition in toy.compiled]


def counted_run(session, **feed):
    with count_transfers() as transfers:
        results = session.run(None, feed)
    return results, transfers.copies


@given(st.data())
def test_any_graph_over_any_split_gives_numpys_result(data):
    x = ramp(2, 3) / 4 - 1
    known, nodes = {"x": x, "w": ramp(3) / 2}, []
    for index in range(data.draw(st.integers(1, 10))):
        op_type = data.draw(st.sampled_from(sorted(FUNCTIONS)))
        inputs = [data.draw(st.sampled_from(sorted(known))) for _ in range(FUNCTIONS[op_type].nin)]
        known[f"t{index}"] = FUNCTIONS[op_type](*(known[name] for name in inputs))
        nodes.append(node(op_type, inputs, [f"t{index}"]))
    outputs = data.draw(st.lists(st.sampled_from(sorted(known)), min_size=1, unique=True))
    shares = [",".join(data.draw(st.sets(st.sampled_from(sorted(FUNCTIONS))))) for _ in range(2)]
    manager = SessionManager(discover=False)
    manager.register(SimulatedProvider(peer_access=data.draw(st.booleans())))
    manager.register(Toy())
    providers = [simulated(shares[0]), simulated(shares[1], device_id=1), TOY]
    proto = model(nodes, [tensor("x")], [tensor(name) for name in outputs], w=known["w"])

    with InferenceSession(proto, providers=providers, manager=manager) as session:
        for name, result in zip(outputs, session.run(None, {"x": x}), strict=True):
            np.testing.assert_array_equal(result, known[name], strict=True)

    for device_id in (0, 1):
        assert set(bytes_in_use(manager, SIMULATED, device_id).values()) == {0}


def test_the_first_provider_in_the_list_wins_a_node():
    first, second = Toy(operators=["Neg"]), Toy(name="Second")
    InferenceSession(
        chain("Neg", "Abs", "Neg"), providers=[TOY, "Second"], manager=manager_with(first, second)
    )
    assert operators_by_partition(first) == [["Neg"], ["Neg"]]
    assert operators_by_partition(second) == [["Abs"]]


def test_a_side_branch_runs_first_when_that_saves_a_partition():
    nodes = [node("Neg", ["x"], ["a"]), node("Exp", ["x"], ["b"]), node("Add", ["a", "b"], ["y"])]
    toy = Toy()
    proto = model(nodes, [tensor("x")], [tensor("y")])
    InferenceSession(proto, providers=[TOY], manager=manager_with(toy))
    assert operators_by_partition(toy) == [["Neg", "Add"]]


def test_a_value_is_copied_to_a_device_once_however_many_nodes_read_it():
    nodes = [node("Neg", ["x"], ["a"]), node("Abs", ["a"], ["b"]), node("Add", ["b", "x"], ["y"])]
    proto = model(nodes, [tensor("x")], [tensor("y")])
    session = InferenceSession(proto, providers=[simulated("Neg,Add", latency_ms=5)])

    (y,), copies = counted_run(session, x=ramp(4))

    np.testing.assert_array_equal(y, 2 * ramp(4))
    assert copies == len(["x up", "a down", "b up", "y down"])


@pytest.mark.parametrize("peer_access", [True, False])
def test_device_to_device_is_one_copy_by_either_route(peer_access):
    manager = SessionManager(discover=False)
    manager.register(SimulatedProvider(peer_access))
    providers = [simulated("Neg", latency_ms=5), simulated("Abs", device_id=1)]
    session = InferenceSession(chain("Neg", "Abs"), providers=providers, manager=manager)

    (y,), copies = counted_run(session, x=ramp(4))

    np.testing.assert_array_equal(y, ramp(4))
    assert copies == 3


def test_a_partition_that_is_given_back_goes_to_the_next_provider():
    class Picky(Toy):
        def compile(self, partition, context):
            program = super().compile(partition, context)
            return Declined("too hard") if partition.nodes[0].op_type == "Add" else program

    nodes = [node("Add", ["x", "w"], ["a"]), node("Floor", ["a"], ["b"]), node("Neg", ["b"], ["y"])]
    picky = Picky()
    manager = manager_with(picky)
    proto = model(nodes, [tensor("x")], [tensor("y")], w=ramp(3))
    session = InferenceSession(proto, providers=[TOY], manager=manager)

    assert operators_by_partition(picky) == [["Add"], ["Neg"]]
    assert bytes_in_use(manager, TOY)["default"] == 0
    np.testing.assert_array_equal(session.run(None, {"x": ramp(3)})[0], -2 * ramp(3))


def test_a_group_that_a_path_leaves_and_re_enters_is_the_providers_fault():
    toy = Toy(claim=lambda graph, nodes: Claims([[nodes[0], nodes[2]]]))
    with pytest.raises(EPFail, match=f"{TOY} claimed Neg node.*leaves and returns"):
        InferenceSession(chain("Neg", "Exp", "Abs"), providers=[TOY], manager=manager_with(toy))


def test_a_declined_function_is_offered_as_its_body_before_the_reference():
    manager = manager_with()
    manager.unregister(CPU)
    options = SessionOptions()
    options.add_session_config_entry("session.disable_reference_fallback", "1")
    providers = [simulated("HardSigmoid,Mul")]
    session, x = (
        InferenceSession(chain("HardSwish"), options, providers, manager=manager),
        ramp(7) - 4,
    )
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x * np.clip(x / 6 + 0.5, 0, 1), 1e-6)


def test_a_fixed_shape_backend_is_compiled_per_shape_in_a_bounded_cache(tmp_path):
    toy = Toy(fixed_shapes=True)
    path = tmp_path / "m.onnx"
    path.write_bytes(weighted("Add", ramp(2000, 1)).SerializeToString())
    session = InferenceSession(path, providers=[TOY], manager=manager_with(toy))
    path.write_bytes(b"")

    for size in [1, 2, 1, *range(3, 18)]:
        (y,) = session.run(None, {"x": ramp(size)})
        np.testing.assert_array_equal(y, ramp(2000, 1) + ramp(size))

    assert [part.outputs[0].shape for part in toy.compiled[:3]] == [(2000, n) for n in (1, 2, 3)]
    assert toy.log.count("program closed") == 1
    session.close()
    assert toy.log.count("program closed") == 17


def test_minilm_split_between_the_simulated_device_and_the_cpu_matches_the_cpu():
    feed = minilm_feed([7, 12])
    (want,) = InferenceSession(minilm_path()).run(None, feed)
    session = InferenceSession(minilm_path(), providers=[simulated("MatMul,Add")])

    (got,), copies = counted_run(session, **feed)

    assert copies > 50
    assert relative_error(got, want) < 1e-5


SPLITS = pytest.mark.parametrize(
    "providers",
    [[CPU], [simulated(latency_ms=0.1)], [simulated("Add")], [simulated("Mul", device_id=1)]],
    ids=["cpu", "device", "add-on-device", "mul-on-device"],
)
FLAG = tensor("flag", [], TensorProto.BOOL)


def loop_model():
    """state += x * w on each turn, and every state so far."""
    body = helper.make_graph(
        [
            node("Mul", ["x", "w"], ["step"]),
            node("Add", ["state", "step"], ["next"]),
            node("Identity", ["next"], ["seen"]),
        ],
        "body",
        [tensor("turn", [], TensorProto.INT64), FLAG, tensor("state", [3])],
        [FLAG, tensor("next", [3]), tensor("seen", [3])],
    )
    nodes = [node("Loop", ["turns", "", "w"], ["last", "all"], body=body)]
    inputs = [tensor("turns", [], TensorProto.INT64), tensor("x", [3])]
    return model(nodes, inputs, [tensor("last"), tensor("all")], w=ramp(3))


@SPLITS
@pytest.mark.parametrize("turns", [0, 1, 70])
def test_a_loop_runs_across_providers(providers, turns):
    session = InferenceSession(loop_model(), providers=providers)
    last, seen = session.run(None, {"turns": np.array(turns), "x": ramp(3)})
    states = ramp(3) + np.arange(turns + 1, dtype=np.float32)[:, None] * ramp(3) ** 2
    np.testing.assert_array_equal(last, states[-1], strict=True)
    np.testing.assert_array_equal(seen, states[1:], strict=True)


def test_a_loops_state_and_captures_stay_on_the_device():
    session = InferenceSession(loop_model(), providers=[SIMULATED])
    few, many = (counted_run(session, turns=np.array(n), x=ramp(3))[1] for n in (2, 12))
    assert many - few == 10  # Each turn's scanned output, and nothing else.


@SPLITS
@pytest.mark.parametrize("flag", [True, False])
def test_an_if_runs_across_providers(providers, flag):
    def branch(op_type):
        nodes = [node(op_type, ["doubled", "w"], [op_type])]
        return helper.make_graph(nodes, op_type, [], [tensor(op_type)])

    nodes = [
        node("Add", ["x", "x"], ["doubled"]),
        node("If", ["flag"], ["chosen"], then_branch=branch("Add"), else_branch=branch("Mul")),
        node("Mul", ["chosen", "x"], ["y"]),
    ]
    proto = model(nodes, [FLAG, tensor("x")], [tensor("y")], w=ramp(3))
    x = ramp(2, 3)
    (y,) = InferenceSession(proto, providers=providers).run(None, {"flag": flag, "x": x})
    np.testing.assert_array_equal(y, (2 * x + ramp(3) if flag else 2 * x * ramp(3)) * x)


def scan_model():
    """A running sum of products, over the columns from last to first."""
    body = helper.make_graph(
        [node("Mul", ["a", "b"], ["ab"]), node("Add", ["sum", "ab"], ["next"])],
        "body",
        [tensor("sum", [2]), tensor("a", [2]), tensor("b", [2])],
        [tensor("next", [2]), tensor("ab", [2])],
    )
    scan = node(
        "Scan",
        ["start", "p", "q"],
        ["total", "products"],
        body=body,
        num_scan_inputs=2,
        scan_input_axes=[1, -1],
        scan_input_directions=[1, 0],
        scan_output_axes=[1],
        scan_output_directions=[1],
    )
    inputs = [tensor("p", [2, None]), tensor("q", [2, None])]
    return model([scan], inputs, [tensor("total"), tensor("products")], start=ramp(2))


@SPLITS
def test_a_scan_runs_across_providers(providers):
    session, p, q = InferenceSession(scan_model(), providers=providers), ramp(2, 4), ramp(2, 4) + 1
    total, products = session.run(None, {"p": p, "q": q})
    np.testing.assert_array_equal(total, ramp(2) + (p[:, ::-1] * q).sum(1))
    np.testing.assert_array_equal(products, p * q[:, ::-1])
    with pytest.raises(InvalidArgument, match=r"Scan node.*3.*4|Scan node.*4.*3"):
        session.run(None, {"p": p, "q": ramp(2, 3)})
