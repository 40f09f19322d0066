"""An NPU gets whole QDQ groups, whatever else reads their DequantizeLinear nodes."""

import numpy as np
import pytest

from ortcore import InferenceSession, SessionOptions
from ortcore.errors import EPFail
from ortcore_providers import Claims, ElementType, Node, group_qdq_nodes
from tests.support.graphs import normal, parse, run_onnxruntime
from tests.support.npu import Npu
from tests.support.providers import CPU, TOY, Toy, manager_with, simulated

# The scales are powers of two, so every provider rounds alike.
WEIGHTS = {
    "s": 0.25,
    "z": np.uint8(120),
    "ws": 0.125,
    "w": (normal(4, 4) * 4).astype(np.int8),
    "real_w": normal(4, 4),
    "axis_scales": np.float32([0.5, 0.25, 0.125, 0.25]),
    "axis_zeros": np.int8([0, 1, -2, 3]),
}
FEED = {"x": np.arange(110, 134, 2, dtype=np.uint8).reshape(3, 4)}
START = "a = DequantizeLinear(x, s, z) k = DequantizeLinear(w, ws) "


def group(name, expression):
    return f"{name}_real = {expression} {name} = QuantizeLinear({name}_real, s, z) "


def run(outputs, body, npu, providers=(TOY,), options=None):
    model = parse(f"(uint8[n, 4] x) => ({outputs}) {{ {body} }}", **WEIGHTS)
    session = InferenceSession(model, options, list(providers), manager=manager_with(npu))
    for got, want in zip(session.run(None, FEED), run_onnxruntime(model, FEED), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
    return session


def operators(session, provider):
    return [node.op_type for node in session.explain().nodes if node.provider == provider]


def assert_only_bytes_cross(npu):
    edges = [value for part in npu.compiled for value in (*part.inputs, *part.outputs)]
    assert {value.element_type for value in edges} == {ElementType.UINT8}


def test_groups_that_share_a_conversion_need_no_other_provider():
    npu, options = Npu(), SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    body = START + group("y", "MatMul(a, k)") + group("t", "Add(a, a)")
    run("uint8[n, 4] y, uint8[n, 4] t", body, npu, options=options)

    (partition,) = npu.compiled
    matmul, _ = group_qdq_nodes(partition, npu.decline_group)
    assert [value.name for value in partition.inputs] == ["x"]
    np.testing.assert_array_equal(matmul.inputs[1].values.constant.numpy(), WEIGHTS["w"])


@pytest.mark.parametrize(
    ("output", "reader", "on_cpu"),
    [
        ("float[n, 4] a", "", ["DequantizeLinear"]),
        ("float[4, 4] k", "", ["DequantizeLinear"]),
        ("float[n, 4] t", "t = Sin(a)", ["DequantizeLinear", "Sin"]),
        ("uint8[n, 4] t", group("t", "Neg(a)"), ["DequantizeLinear", "Neg", "QuantizeLinear"]),
    ],
    ids=["an output", "a weight that is an output", "a float node", "a declined group"],
)
def test_a_conversion_with_another_reader_is_duplicated(output, reader, on_cpu):
    npu = Npu()
    session = run(f"uint8[n, 4] y, {output}", START + group("y", "MatMul(a, k)") + reader, npu)

    assert operators(session, CPU) == on_cpu
    assert operators(session, TOY).count("DequantizeLinear") == 2
    assert_only_bytes_cross(npu)


AROUND_THE_CPU = (
    START
    + group("b", "MatMul(a, k)")
    + "c = DequantizeLinear(b, s, z) "
    + group("d", "Neg(c)")
    + "e = DequantizeLinear(d, s, z) "
    + group("f", "MatMul(e, k)")
    + "g = DequantizeLinear(f, s, z) "
    + group("y", "Add(g, a)")
)


def test_each_partition_has_the_conversions_of_its_groups():
    npu = Npu()
    session = run("uint8[n, 4] y", AROUND_THE_CPU, npu)

    assert [part.provider for part in session.explain().partitions] == [TOY, CPU, TOY]
    assert [[value.name for value in part.inputs] for part in npu.compiled] == [["x"], ["x", "d"]]
    assert_only_bytes_cross(npu)


def test_a_partition_that_is_given_back_takes_no_conversion_from_the_others():
    class Picky(Npu):
        def compile(self, partition, context):
            has_add = any(node.operator == "Add" for node in partition.nodes)
            return "too hard" if has_add else super().compile(partition, context)

    npu = Picky()
    session = run("uint8[n, 4] y", AROUND_THE_CPU, npu)
    assert operators(session, TOY).count("MatMul") == 1
    assert_only_bytes_cross(npu)


def test_an_earlier_providers_conversion_is_dropped_if_only_duplicates_are_read():
    class Dequantizer(Toy):
        name, operators = "FirstExecutionProvider", ("DequantizeLinear",)

    first, npu = Dequantizer(), Npu()
    model = parse(
        f"(uint8[n, 4] x) => (uint8[n, 4] y) {{ {START} {group('y', 'MatMul(a, k)')} }}", **WEIGHTS
    )
    session = InferenceSession(model, providers=[first.name, TOY], manager=manager_with(first, npu))
    np.testing.assert_array_equal(session.run(None, FEED), run_onnxruntime(model, FEED))
    assert first.compiled == []


@pytest.mark.parametrize("parameters", ["ws", "axis_scales, axis_zeros"])
def test_a_weight_that_is_stored_in_floats_is_a_quantised_constant(parameters):
    npu = Npu()
    body = f"""a = DequantizeLinear(x, s, z) q = QuantizeLinear(real_w, {parameters})
        k = DequantizeLinear(q, {parameters}) {group("y", "MatMul(a, k)")}"""
    session = run("uint8[n, 4] y", body, npu)

    (matmul,) = group_qdq_nodes(npu.compiled[0], npu.decline_group)
    assert matmul.inputs[1].values.constant.element_type.bits == 8
    assert operators(session, CPU) == []


def test_an_activation_is_part_of_a_group_or_its_operator():
    npu = Npu()
    body = START + "m = MatMul(a, k) " + group("b", "Relu(m)")
    run("uint8[n, 4] y", body + "c = DequantizeLinear(b, s, z)" + group("y", "Relu(c)"), npu)

    first, second = group_qdq_nodes(npu.compiled[0], npu.decline_group)
    assert (first.node.op_type, first.activation.op_type) == ("MatMul", "Relu")
    assert (second.node.op_type, second.activation) == ("Relu", None)


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("uint8[n, 4] y, float[n, 4] y_real", group("y", "MatMul(a, k)")),
        ("uint8[n, 4] y", "b = Sin(a) " + group("y", "MatMul(b, k)")),
    ],
    ids=["its float result is needed", "an operand is a computed float"],
)
def test_a_near_miss_is_left_alone(outputs, body):
    assert operators(run(outputs, START + body, Npu()), TOY) == []


def test_plain_nodes_are_listed_between_the_groups():
    npu = Npu(plain=("DequantizeLinear", "Sin"))
    run("uint8[n, 4] y, float[n, 4] t", START + group("y", "MatMul(a, k)") + "t = Sin(a)", npu)

    steps = group_qdq_nodes(npu.compiled[0], npu.decline_group)
    names = [step.op_type if isinstance(step, Node) else "group" for step in steps]
    assert names == ["DequantizeLinear", "group", "Sin"]


def test_a_duplicate_beside_another_accelerator():
    npu = Npu()
    body = START + group("y", "MatMul(a, k)") + "t = Relu(a)"
    run("uint8[n, 4] y, float[n, 4] t", body, npu, [TOY, simulated()])
    assert_only_bytes_cross(npu)


def test_a_random_node_cannot_be_duplicated():
    toy = Toy(claim=lambda graph, nodes: Claims([[nodes[1]]], duplicates={nodes[1]: [nodes[0]]}))
    model = parse("(float[2] x) => (float[2] y) { r = RandomNormalLike(x) y = Neg(r) }")
    with pytest.raises(EPFail, match="duplicate of RandomNormalLike"):
        InferenceSession(model, providers=[TOY], manager=manager_with(toy))


def test_the_error_about_a_cycle_names_only_the_groups_in_it():
    model = parse("""(float[2] x) => (float[2] y) {
        early = Tan(x) a = Neg(x) b = Exp(a) c = Sin(b) d = Abs(c)
        e = Add(early, d) y = Cos(e) }""")

    def claim(graph, nodes):
        by_type = {node.op_type: node for node in nodes}
        groups = [("Tan", "Add"), ("Neg", "Abs")]
        return Claims([[by_type[name] for name in names] for names in groups])

    with pytest.raises(EPFail) as raised:
        InferenceSession(model, providers=[TOY], manager=manager_with(Toy(claim=claim)))
    lines = str(raised.value).splitlines()[1:]
    assert [
        [word for word in line.split() if word in ("Neg", "Abs", "Exp", "Sin")] for line in lines
    ] == [
        ["Neg", "Abs"],
        ["Exp"],
        ["Sin"],
    ]
    assert not any(f"{name} node" in str(raised.value) for name in ("Tan", "Add", "Cos"))
