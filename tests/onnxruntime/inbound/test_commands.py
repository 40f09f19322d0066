"""`ortcore bench`, `diff` and `check`, with onnxruntime."""

import json

import pytest

from ortcore._tools.cli import diff
from ortcore_onnxruntime._inbound.runtime import Target
from tests.support.cli import ortcore, ortcore_json, refusal
from tests.support.models import model, node, ramp, save, tensor


@pytest.fixture
def path(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Softmax", ["p"], ["y"])]
    proto = model(nodes, [tensor("x", ["n", 64])], [tensor("y")], 11, w=ramp(64, 64) % 7 / 7)
    return save(proto, tmp_path / "m.onnx", "weights.bin")


@pytest.mark.parametrize("order", [("cpu", "onnxruntime"), ("onnxruntime", "cpu")], ids="-".join)
def test_bench_times_onnxruntime_on_the_original_file(order, path, monkeypatch):
    loaded, load = [], Target.load
    monkeypatch.setattr(Target, "load", lambda *args: loaded.append(args[1]) or load(*args))
    arguments = ["bench", path, "-p", order[0], "-p", order[1], "--runs", 3]
    results = ortcore_json(*arguments)["results"]
    assert str(path) in loaded
    assert [(each["provider"], each["runs"]) for each in results] == [(each, 3) for each in order]
    assert results[1]["relative_error"] < 1e-5
    assert "the original model" in ortcore(*arguments).stdout


def test_diff_compares_each_node_and_then_the_original_file(path):
    report = ortcore_json("diff", path, "--against", "onnxruntime")
    assert (report["verdict"], report["trusted"]) == ("same", "OnnxruntimeExecutionProvider")
    assert report["original"]["error"] < 1e-5
    assert "runs the file itself" in ortcore("diff", path, "--against", "onnxruntime").stdout


def test_diff_finds_a_fault_in_loading_which_both_sides_of_the_search_share(path, monkeypatch):
    open_original = diff.open_in_other_runtime

    def negated(*arguments):
        run = open_original(*arguments)
        return lambda feed: [-output for output in run(feed)]

    monkeypatch.setattr(diff, "open_in_other_runtime", negated)
    result = ortcore("diff", path, "--against", "onnxruntime", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "outputs differ")


def test_check_names_a_broken_library(tmp_path):
    (tmp_path / "libacme.so").write_bytes(b"not a library")
    assert "libacme.so" in refusal("check", tmp_path / "libacme.so", "-j", 1)


@pytest.mark.bridge
def test_the_provider_keeps_the_contract():
    groups = [word for group in ("contract", "runs") for word in ("-k", group)]
    result = ortcore("check", "onnxruntime", "-j", 1, *groups)
    assert result.exit_code == 0, result.stdout
