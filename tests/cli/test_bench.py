import onnx.parser
import pytest

from tests.support.cli import ortcore, ortcore_json, refusal
from tests.support.models import model, node, ramp, save, tensor
from tests.support.providers import REFERENCE, SIMULATED

BOTH = ["-p", "reference", "-p", "simulated"]


@pytest.fixture
def path(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Exp", ["h"], ["y"])]
    proto = model(nodes, [tensor("x", ["n", 16])], [tensor("y")], w=ramp(16, 16) / 2000)
    return save(proto, tmp_path / "model.onnx")


def test_control_flow_is_not_counted_on_top_of_its_body(tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] p) { p = Exp(x) },
                       else_branch = b () => (float[2] q) { q = Tanh(x) }>
        }""")
    (result,) = ortcore_json("bench", save(proto, tmp_path / "if.onnx"), "--runs", 1)["results"]
    assert [each["share"] for each in result["operators"]] == [1]


def test_providers_are_measured_side_by_side(path):
    report = ortcore_json("bench", path, *BOTH, "--runs", 7, "--dim", "n=4")
    first, second = report["results"]

    assert (first["nodes"], second["nodes"]) == ({REFERENCE: 2}, {SIMULATED: 2})
    assert first["relative_error"] is None
    assert second["relative_error"] < 1e-5
    assert (second["runs"], second["copies"], second["copied_bytes"]) == (7, 2, 512)
    latency = second["latency_seconds"]
    assert (
        0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    )
    assert second["runs_per_second"] == pytest.approx(1 / latency["mean"])
    assert {(op["name"], op["calls"]) for op in second["operators"]} == {("MatMul", 1), ("Exp", 1)}
    assert sum(op["share"] for op in second["operators"]) == pytest.approx(1)
    held = {(use["provider"], use["allocator"]): use["bytes_in_use"] for use in second["memory"]}
    assert held[SIMULATED, "read_only"] == 1024


def test_the_tables_have_every_part(path):
    printed = ortcore("bench", path, *BOTH, "--seconds", 0).stdout
    for part in ("x float32[1, 16]", "Latency, p99", "Speed", "read_only", "MatMul"):
        assert part in printed


def test_mistakes_are_found_before_any_timing(path):
    assert "'nothing' is not an installed" in refusal("bench", path, *BOTH, "-p", "nothing")
    assert "must be finite" in refusal("bench", path, "--seconds", "nan")
