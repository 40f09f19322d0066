import json
import os
import shlex

import numpy as np
import onnx
import pytest

from ortcore import SessionManager
from ortcore_providers import (
    Device,
    KernelBackend,
    KernelTable,
    Node,
    Provider,
    rewrite,
)
from tests.support.cli import ortcore, ortcore_json, refusal
from tests.support.models import minilm_path, model, node, ramp, save, tensor
from tests.support.providers import manager_with
from tests.support.text_models import parse

FUNCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Tanh": np.tanh,
    "Neg": np.negative,
}


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Offer a NumPy provider, `bent`, whose results pass through `bend(node, inputs, result)`."""
    monkeypatch.chdir(tmp_path)

    def install(bend=lambda node, inputs, result: result, rules=(), tolerance=0.0):
        table = KernelTable()

        @table.kernel(*FUNCTIONS)
        def kernel(call, *tensors):
            inputs = [each.numpy() for each in tensors]
            result = FUNCTIONS[call.node.op_type](*inputs)
            call.output.numpy()[...] = bend(call.node, inputs, result)

        class Bent(Provider, Device):
            name, contract_version = "BentExecutionProvider", 1

            def devices(self):
                return [self]

            def open(self, options):
                backend = KernelBackend(table)
                backend.rewrites, backend.tolerance = rules, tolerance
                return backend

        monkeypatch.setattr(SessionManager, "_default", manager_with(Bent()))

    return install


def layers(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "first"),
        node("Tanh", ["a"], ["b"], "squash"),
        node("Softmax", ["b"], ["c"], "declined"),
        node("Neg", ["c"], ["d"], "negate"),
        node("Add", ["b", "d"], ["e"], "join"),
        node("MatMul", ["e", "w"], ["y"], "last"),
    ]
    proto = model(nodes, [tensor("x", [3, 8])], [tensor("y")], w=np.sin(ramp(8, 8)))
    return save(proto, tmp_path / "m.onnx")


def test_a_wrong_result_of_a_lowering_names_the_kernels_that_ran(install, tmp_path):
    install(lambda node, inputs, result: result + (node.op_type == "Mul"))
    nodes = [
        node("Sum", ["x", "x"], ["a"], "right"),
        node("Gemm", ["a", "a"], ["y"], "g", alpha=2.0),
    ]
    path = save(model(nodes, [tensor("x", [3, 3])], [tensor("y")]), tmp_path / "m.onnx")
    text = " ".join(ortcore("diff", path, "-p", "bent").stdout.split())
    assert "Gemm node 'g' ran as its lowering, so suspect the kernels for MatMul, Mul," in text


def failing_report(*arguments):
    result = ortcore("diff", *arguments, "--json")
    assert result.exit_code == 1, result.stdout
    return json.loads(result.stdout)


def test_a_right_provider_agrees_and_nothing_is_written(install, tmp_path):
    install()
    assert ortcore_json("diff", layers(tmp_path), "-p", "bent")["verdict"] == "same"
    assert not (tmp_path / "m-diff").exists()


def last_element_off(name):
    def bend(node, inputs, result):
        result.flat[-1] += 0.01 * (node.name == name)
        return result

    return bend


@pytest.mark.parametrize("name", ["first", "join", "last"])
def test_a_wrong_kernel_is_named_and_the_printed_command_repeats_it(install, tmp_path, name):
    install(last_element_off(name))

    result = ortcore("diff", layers(tmp_path), "-p", "bent")

    assert result.exit_code == 1
    assert "Wrong kernel" in result.stdout
    assert "1 of 24 elements are off; the worst, at [2, 7]" in result.stdout
    assert [each.name for each in onnx.load("m-diff/model.onnx").graph.node] == [name]
    _, _, *again = shlex.split(result.stdout.splitlines()[-1])
    assert failing_report(*again)["node"]["name"] == name


def test_a_kernel_that_raises_is_a_fault_of_its_node(install, tmp_path):
    install(lambda node, inputs, result: result if node.name != "squash" else 1 / 0)
    report = failing_report(layers(tmp_path), "-p", "bent")
    assert report["node"] == {"name": "squash", "operator": "Tanh"}
    assert "division by zero" in report["detail"]


def test_an_operand_kept_from_an_earlier_run_is_stale_state(install, tmp_path):
    kept = {}

    def bend(node, inputs, result):
        return (
            inputs[0] + kept.setdefault(node, inputs[1].copy()) if node.name == "join" else result
        )

    install(bend)
    result = ortcore("diff", layers(tmp_path), "-p", "bent")
    assert result.exit_code == 1
    assert "Stale state" in result.stdout
    _, _, *again = shlex.split(result.stdout.splitlines()[-1])
    report = failing_report(*again)
    assert (report["verdict"], report["node"]["name"]) == ("stale state", "join")


def test_a_dynamic_dimension_gets_a_second_size(install, tmp_path):
    install(lambda node, inputs, result: result[:1])
    path = save(parse("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert failing_report(path, "-p", "bent")["verdict"] == "wrong kernel"
    assert ortcore_json("diff", path, "-p", "bent", "--dim", "n=1")["verdict"] == "same"


def test_token_ids_come_from_the_whole_vocabulary(install, tmp_path):
    install(lambda node, inputs, result: np.maximum(result, -255))
    text = """g (int64[1, 6] ids) => (float[1, 6] y) {
        narrow = Cast<to = 6>(ids) rows = Gather(table, narrow) y = Neg(rows) }"""
    path = save(parse(text, table=np.arange(257, dtype=np.float32)), tmp_path / "m.onnx")
    assert "is -255.0, not -256.0" in failing_report(path, "-p", "bent")["detail"]


def test_token_ids_reach_a_table_inside_a_branch(install, tmp_path):
    install(lambda node, inputs, result: np.maximum(result, -255))
    text = """g (int64[1, 6] ids, bool cached) => (float[1, 6] y) {
        rows = If(cached) <
            then_branch = a () => (float[1, 6] p) { p = Gather(table, ids) },
            else_branch = b () => (float[1, 6] q) { q = Gather(table, ids) }>
        y = Neg(rows) }"""
    path = save(parse(text, table=np.arange(257, dtype=np.float32)), tmp_path / "m.onnx")
    assert "is -255.0, not -256.0" in failing_report(path, "-p", "bent")["detail"]


@rewrite("Add")
def subtract_the_wrong_way_round(add, context):
    negation = context.producer(add.inputs[1], "Neg")
    return negation and Node("Sub", (negation.inputs[0], add.inputs[0]), add.outputs)


def test_a_wrong_fusion_is_found_before_a_later_wrong_kernel(install, tmp_path):
    install(last_element_off("last"), [subtract_the_wrong_way_round])

    report = failing_report(layers(tmp_path), "-p", "bent", "-o", "out")

    assert report["verdict"] == "wrong group"
    assert [each["name"] for each in report["nodes"]] == ["negate", "join"]
    assert [each.name for each in onnx.load("out/model.onnx").graph.node] == ["negate", "join"]
    assert os.stat("out/model.onnx").st_mode & 0o077 == 0


def test_rounding_that_a_model_amplifies_is_no_fault(install, tmp_path):
    install(lambda node, inputs, result: np.nextafter(result, np.inf, dtype=np.float32))
    nodes = [node("Add", ["x", "big"], ["a"], "up"), node("Sub", ["a", "big"], ["y"], "down")]
    proto = model(nodes, [tensor("x", [50])], [tensor("y")], big=np.float32(10_000.5))

    report = ortcore_json("diff", save(proto, tmp_path / "m.onnx"), "-p", "bent")

    assert (report["verdict"], report["node"]["name"]) == ("rounding", "down")


def test_no_amount_of_rounding_hides_a_later_wrong_fusion(install, tmp_path):
    def bend(node, inputs, result):
        return np.nextafter(result, np.inf, dtype=np.float32)

    install(bend, [subtract_the_wrong_way_round])
    nodes = [node("Identity", ["x"], ["b0"])]
    for i in range(12):
        nodes += [
            node("Add", [f"b{i}", "big"], [f"a{i}"]),
            node("Sub", [f"a{i}", "big"], [f"b{i + 1}"]),
        ]
    nodes += [node("Neg", ["x"], ["n"], "negate"), node("Add", ["z", "n"], ["y"], "join")]
    inputs = [tensor(name, [50]) for name in "xz"]
    outputs = [*(tensor(f"b{i + 1}") for i in range(12)), tensor("y")]  # Each pair departs.
    proto = model(nodes, inputs, outputs, big=np.float32(10_000.5))

    report = failing_report(save(proto, tmp_path / "m.onnx"), "-p", "bent")

    assert (report["verdict"], report["node"]["name"]) == ("wrong group", "join")


@pytest.mark.parametrize("tolerance", [1.0, float("nan")])
def test_a_provider_cannot_excuse_itself(install, tmp_path, tolerance):
    install(last_element_off("join"), tolerance=tolerance)
    assert "must be from 0 to 0.1" in refusal("diff", layers(tmp_path), "-p", "bent")


def test_the_minimal_model_never_replaces_the_original(install, tmp_path):
    install(last_element_off("join"))
    original = layers(tmp_path).rename(tmp_path / "model.onnx").read_bytes()
    assert "would overwrite" in refusal("diff", "model.onnx", "-p", "bent", "-o", tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == original


def test_a_model_past_protobufs_limit_is_refused(install, tmp_path, monkeypatch):
    install()
    monkeypatch.setattr("ortcore._tools.diff.trials._MAX_WEIGHT_BYTES", 255)
    assert "256 bytes of weights" in refusal("diff", layers(tmp_path), "-p", "bent")


def test_a_provider_that_takes_nothing_does_not_agree(install, tmp_path):
    install()
    proto = model([node("Exp", ["x"], ["y"])], [tensor("x", [2])], [tensor("y")])
    assert "takes no node" in refusal("diff", save(proto, tmp_path / "m.onnx"), "-p", "bent")


def test_the_planted_node_of_minilm_is_named(install):
    planted = "/encoder/layer.1/intermediate/dense/MatMul"
    install(last_element_off(planted))
    report = failing_report(minilm_path(), "-p", "bent", "--dim", "sequence_length=7")
    assert (report["verdict"], report["node"]["name"]) == ("wrong kernel", planted)


def test_made_up_inputs_reach_a_fault_that_needs_negative_ones(install, tmp_path):
    install(lambda node, inputs, result: np.abs(result))
    proto = model([node("Tanh", ["x"], ["y"])], [tensor("x", [20])], [tensor("y")])
    assert (
        failing_report(save(proto, tmp_path / "m.onnx"), "-p", "bent")["verdict"] == "wrong kernel"
    )


def test_a_float16_value_that_overflows_only_when_cut_out_is_no_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """g (float16[1, 4] x) => (float16[1, 4] y) {
        a = Mul(x, x)  b = ReduceSum(a)  c = Sqrt(b)  y = Div(x, c) }"""
    save(parse(text), "norm.onnx")
    np.save("x.npy", np.float16([[300, 20, -100, 5]]))
    assert "agree" in ortcore("diff", "norm.onnx", "-p", "cpu", "-i", "x=x.npy").stdout
