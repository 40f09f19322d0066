"""The steps in `explain()`, and the tensors in a profile's events."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx.numpy_helper import from_array

from ortcore import InferenceSession, SessionOptions, errors
from ortcore_providers._reference.provider import ReferenceProgram
from tests.support.models import ramp
from tests.support.providers import simulated

REFERENCE = "ReferenceExecutionProvider"
FIELDS = [
    "input_type_shape",
    "output_type_shape",
    "activation_size",
    "parameter_size",
    "output_size",
]


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {text}')


LAYER = parsed("""(float[N, 64] x) => (float[N, 64] y, float[M] u) {
    [dense] h = MatMul(x, w)
    [bias] i = Add(h, b)
    [relu] j = Relu(i)
    [mish] y = Mish(j)
    [unique] u = Unique(j)
}""")
LAYER.graph.initializer.extend([from_array(ramp(64, 64), "w"), from_array(ramp(64), "b")])
BRANCHES = parsed("""(float[N] x, bool c) => (float[N] y) {
    [first] t = Neg(x)
    [choose] y = If(c) <
        then_branch = a () => (float[N] p) { [exp] p = Exp(t) },
        else_branch = b () => (float[N] q) { [tanh] q = Tanh(t) }>
}""")
X = np.ones((5, 64), np.float32)


def profiled(model, folder, providers=None):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(folder / "ours"))
    return InferenceSession(model, options, providers)


def test_the_cpu_says_what_is_fused_lowered_and_in_numpy():
    steps = InferenceSession(LAYER).explain({"x": [5, 64]}).steps
    fused, *parts, unique = steps
    assert (fused.nodes, fused.kind, fused.lowered_from) == (
        ("dense", "bias", "relu"),
        "kernel",
        (),
    )
    assert [(each.name, each.shape) for each in fused.weights] == [("w", (64, 64)), ("b", (64,))]
    assert [(each.name, each.shape, each.step) for each in fused.inputs] == [("x", (5, 64), None)]
    assert {step.lowered_from for step in parts} == {("Mish node 'mish'",)}
    assert [{each.step for each in step.inputs} for step in parts] == [{0}, {1}, {0, 2}]
    assert (unique.kind, unique.inputs, unique.seconds) == ("numpy", fused.outputs, None)


def test_a_kernel_table_describes_its_steps_and_the_core_its_lowerings():
    steps = InferenceSession(LAYER, providers=[simulated("primitives")]).explain().steps
    assert [step.name for step in steps[:2]] == ["MatMul", "Add"]
    assert "Mish node 'mish'" in {node for step in steps for node in step.lowered_from}
    (source,) = steps[-1].inputs
    assert steps[source.step].partition != steps[-1].partition


@pytest.mark.parametrize("providers", [None, [simulated("Exp")]], ids=["cpu", "core"])
def test_bodies_are_inside_their_step_and_timed_if_they_ran(tmp_path, providers):
    session = profiled(BRANCHES, tmp_path, providers)
    for size in (2, 7):
        session.run(None, {"x": np.ones(size, np.float32), "c": np.array(True)})
    session.end_profiling()
    first, choose, *inner = session.explain().steps
    tanh, exp = sorted(inner, key=lambda step: step.body)
    assert (choose.kind, exp.parent, exp.body) == ("control", choose.index, "then_branch")
    assert (exp.inputs, exp.outputs[0].shape) == (first.outputs, (7,))
    assert (exp.calls, tanh.calls, tanh.seconds) == (1, 0, None)
    assert exp.seconds > 0


def test_a_program_that_only_reports_times_has_them_in_its_steps(tmp_path):
    session = profiled(LAYER, tmp_path, [REFERENCE])
    session.run(None, {"x": X})
    assert [(step.kind, step.calls) for step in session.explain().steps] == [("numpy", 1)] * 5


def test_a_program_that_describes_nothing_is_one_timed_step(tmp_path, monkeypatch):
    monkeypatch.delattr(ReferenceProgram, "describe_steps")
    # Many a provider has an attribute of this name, so the contract must not claim it.
    monkeypatch.setattr(ReferenceProgram, "steps", ["its own"], raising=False)
    session = profiled(LAYER, tmp_path, [REFERENCE])
    session.run(None, {"x": X})
    (step,) = session.explain().steps
    assert (step.name, step.kind, len(step.nodes)) == ("Reference program", "program", 5)
    assert step.seconds > 0


def test_a_wrong_description_is_blamed_on_its_provider(monkeypatch):
    monkeypatch.setattr(ReferenceProgram, "describe_steps", lambda self: ["MatMul"])
    with pytest.raises(errors.EPFail, match=f"{REFERENCE} broke the contract.*a str"):
        InferenceSession(LAYER, providers=[REFERENCE]).explain()


@pytest.mark.parametrize(
    "providers", [None, [simulated("Gather,Less,Softmax")]], ids=["cpu", "table"]
)
def test_events_have_the_shapes_and_sizes_that_onnxruntime_gives(tmp_path, providers):
    model = parsed("""(int64[N] i, float[2] limit) => (bool[N, 2] y)
        <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
        [gather] g = Gather(table, i)
        [softmax] s = Softmax(g)
        [less] y = Less(s, limit)
    }""")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "theirs")

    def events(session):
        for size in (4, 4, 1):
            session.run(None, {"i": np.zeros(size, np.int64), "limit": X[0, :2]})
        found = json.loads(Path(session.end_profiling()).read_text())
        return [[e["name"], *map(e["args"].get, FIELDS)] for e in found if e["cat"] == "Node"]

    want = events(onnxruntime.InferenceSession(model.SerializeToString(), options))
    assert len(want) == 9
    assert events(profiled(model, tmp_path, providers)) == want
