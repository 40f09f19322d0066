"""Backends that compile for each set of shapes, during runs."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from ortcore import InferenceSession, OrtValue, SessionManager, SessionOptions, errors
from ortcore.testing import assert_runs_on
from ortcore_providers import DeviceIdentity, DeviceType, Program
from tests.support import cli
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.providers import CPU, REFERENCE, TOY, Toy, manager_with, simulated

W = ramp(2000, 1)


class EvenOnly(Toy):
    fixed_shapes = True

    def compile(self, partition, context):
        if partition.inputs[0].shape[0] % 2:
            self.log.append("declined")
            return "odd sizes do not fit"
        return super().compile(partition, context)


def start(source, toy, config=(), later=()):
    options = SessionOptions()
    for key, value in dict(config).items():
        options.add_session_config_entry(key, value)
    return InferenceSession(source, options, [TOY, *later], manager=manager_with(toy))


@pytest.mark.parametrize("later", [[], [simulated(latency_ms=0.1)]], ids=["cpu", "device"])
@pytest.mark.parametrize("kind", [DeviceType.CPU, DeviceType.NPU])
def test_declined_shapes_fall_back_in_concurrent_runs_after_the_file_is_gone(tmp_path, kind, later):
    toy, path = EvenOnly(identity=DeviceIdentity(kind)), save(weighted("Add", W), tmp_path / "m")
    session = start(path, toy, {"session.max_compiled_shapes": "2"}, later)
    path.write_bytes(b"")

    def check(size):
        np.testing.assert_array_equal(session.run(None, {"x": ramp(size)})[0], W + ramp(size))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [1, 2, 3, 4, 5] * 4))
    toy.log.clear()
    for size in (7, 6, 7, 6):
        check(size)
    assert toy.log.count("declined") == 1
    other = later[0][0] if later else CPU
    assert session.explain().nodes[0].declined == {
        TOY: f"for inputs of shapes [7]: odd sizes do not fit (so those runs use {other})"
    }


def test_a_fallback_is_reported_even_after_its_plan_is_evicted():
    session = start(unary("Neg"), EvenOnly(), {"session.max_compiled_shapes": "1"})
    session.run(None, {"x": ramp(2)})
    assert_runs_on(session, TOY)
    for size in (3, 2):
        session.run(None, {"x": ramp(size)})
        with pytest.raises(AssertionError, match=rf"Neg.*\[3\]: odd sizes do not fit.*use {CPU}"):
            assert_runs_on(session, TOY)
        assert "odd sizes do not fit" in str(session.explain())


def test_the_commands_do_not_credit_a_provider_with_a_shape_that_it_declines(tmp_path, monkeypatch):
    monkeypatch.setattr(SessionManager, "_default", manager_with(EvenOnly()))
    arguments = save(unary("Neg"), tmp_path / "m.onnx"), "-p", "toy", "--shape"
    assert "agrees" in cli.ortcore("diff", *arguments, "x=2").stdout
    assert "odd sizes do not fit" in cli.refusal("diff", *arguments, "x=3")
    (explained,) = cli.ortcore_json("explain", *arguments, "x=3", "--profile")["nodes"]
    assert "odd sizes do not fit" in explained["declined"][TOY]


def test_a_declined_shape_is_written_to_the_bound_output():
    session, value = start(unary("Neg"), EvenOnly()), OrtValue.ortvalue_from_numpy(ramp(3))
    binding, target = session.io_binding(), OrtValue.ortvalue_from_numpy(ramp(3) * 0)
    binding.bind_ortvalue_input("x", value)
    for output in (target, target, value):
        binding.bind_ortvalue_output("y", output)
        session.run_with_iobinding(binding)
        assert output.numpy().tolist() == [-1, -2, -3]


def test_a_profile_names_the_provider_that_ran_a_declined_shape(tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "profile")
    session = InferenceSession(unary("Neg"), options, [TOY], manager=manager_with(EvenOnly()))
    session.run(None, {"x": ramp(3)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert {each["args"]["provider"] for each in events if each.get("cat") == "Node"} == {CPU}


def test_a_declined_shape_is_an_error_if_the_fallback_is_off():
    session = start(unary("Neg"), EvenOnly(), {"session.disable_cpu_ep_fallback": "1"})
    with pytest.raises(errors.NotImplemented, match=r"(?s)\[3\]: odd sizes.*fallback is off"):
        session.run(None, {"x": ramp(3)})
    assert session.run(None, {"x": ramp(2)})[0].tolist() == [-1, -2]


def test_the_reference_takes_a_declined_shape_last_and_warns():
    config = {"session.disable_cpu_ep_fallback": "1"}
    session = start(unary("Neg"), EvenOnly(), config, [REFERENCE])
    with pytest.warns(errors.FallbackWarning, match="odd sizes"):
        assert session.run(None, {"x": ramp(1)})[0].tolist() == [-1]
    compiled = weakref.ref(session._ortcore.executor.compiled)
    del session
    assert compiled() is None


@pytest.mark.parametrize("limit", ["0", "-1", "many", ""])
def test_the_limit_must_be_a_count(limit):
    with pytest.raises(errors.InvalidArgument, match="max_compiled_shapes"):
        start(unary("Neg"), EvenOnly(), {"session.max_compiled_shapes": limit})


class Reshaping(Program):
    def __init__(self, partition, context, log):
        self.shape = partition.outputs[0].shape

    def run(self, inputs, context):
        (x,) = inputs
        y = context.output(0, x.element_type, self.shape)
        y.numpy()[...] = x.numpy().reshape(self.shape)
        return [y]


@pytest.mark.parametrize("declared", [[6], ["n"]])
def test_an_input_that_decides_a_shape_is_compiled_in_as_a_constant(declared):
    toy = Toy(fixed_shapes=True, operators=["Reshape"], program=Reshaping)
    nodes = [node("Abs", ["s"], ["t"]), node("Reshape", ["x", "t"], ["y"])]
    inputs = [tensor("x", declared), tensor("s", [2], TensorProto.INT64)]
    session = start(model(nodes, inputs, [tensor("y")]), toy)
    for shape in [(2, 3), (3, 2), (2, 3)]:
        (y,) = session.run(None, {"x": ramp(6), "s": shape})
        np.testing.assert_array_equal(y, ramp(*shape), strict=True)
    assert [part.outputs[0].shape for part in toy.compiled] == [(2, 3), (3, 2)]
