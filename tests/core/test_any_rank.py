"""An input that is declared with no dimensions takes a tensor of any rank."""

import json
import os
import pickle

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore.errors import Fail, InvalidArgument
from tests.support.cli import ortcore_json
from tests.support.models import model, node, ramp, save, tensor


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')


MEASURED = parse("g (float x) => (float y, int64[] shape) { y = Neg(x) shape = Shape(x) }")


def scaled_product(width):
    nodes = [node("Mul", ["x", "rate"], ["t"]), node("MatMul", ["t", "w"], ["y"])]
    inputs = [tensor("x", [1, width]), tensor("rate", [])]
    return model(nodes, inputs, [tensor("y")], w=np.eye(width, dtype=np.float32))


def check_scaled_product(session, width):
    rate = np.float32([[2], [3]])
    assert_array_equal(
        session.run(None, {"x": ramp(1, width), "rate": rate})[0], rate * ramp(width)
    )


@pytest.mark.parametrize("provider", ["CPU", "Reference", "Simulated"])
def test_what_was_folded_for_a_scalar_does_not_reach_other_ranks(provider):
    session = ortcore.InferenceSession(MEASURED, providers=[f"{provider}ExecutionProvider"])
    for shape in [(), (1,), (2, 3), (0,), ()]:
        y, measured = session.run(None, {"x": ramp(*shape)})
        assert_array_equal(y, -ramp(*shape), strict=True)
        assert measured.tolist() == list(shape)
    assert session.get_inputs()[0].shape == []
    assert [each.op_type for each in session.explain().nodes] == ["Neg"]


def test_values_and_bindings_take_any_rank():
    session = ortcore.InferenceSession(MEASURED)
    binding = session.io_binding()
    for shape in [(), (2, 3), ()]:
        x, y = (ortcore.OrtValue.ortvalue_from_numpy(ramp(*shape)) for _ in range(2))
        assert session.run_with_ort_values(["shape"], {"x": x})[0].numpy().tolist() == list(shape)
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        binding.bind_output("shape")
        session.run_with_iobinding(binding)
        assert_array_equal(y.numpy(), -ramp(*shape), strict=True)
        assert binding.copy_outputs_to_cpu()[1].tolist() == list(shape)


@pytest.mark.parametrize(("fed", "bound"), [((), (2,)), ((2,), ()), ((3,), (2,))])
def test_a_bound_output_must_still_have_the_results_shape(fed, bound):
    session = ortcore.InferenceSession(MEASURED)
    binding = session.io_binding()
    binding.bind_cpu_input("x", ramp(*fed))
    binding.bind_ortvalue_output("y", ortcore.OrtValue.ortvalue_from_numpy(ramp(*bound)))
    with pytest.raises(InvalidArgument, match="'y'"):
        session.run_with_iobinding(binding)


def test_types_and_declared_ranks_are_still_checked():
    session = ortcore.InferenceSession(scaled_product(2))
    with pytest.raises(InvalidArgument, match="'rate' is float64"):
        session.run(None, {"x": ramp(1, 2), "rate": np.ones(1)})
    with pytest.raises(InvalidArgument, match="its rank is 1, not 2"):
        session.run(None, {"x": ramp(2), "rate": ramp(1)})


def test_a_graph_that_cannot_take_scalars_loads():
    session = ortcore.InferenceSession(parse("g (float x) => (float y) { y = MatMul(x, x) }"))
    assert_array_equal(session.run(None, {"x": ramp(2, 2)})[0], ramp(2, 2) @ ramp(2, 2))


@pytest.mark.parametrize(("width", "weights"), [(4, None), (4, "w.bin"), (600, None)])
def test_the_files_may_be_deleted_first_and_are_closed_with_the_session(tmp_path, width, weights):
    session = ortcore.InferenceSession(save(scaled_product(width), tmp_path / "m.onnx", weights))
    for file in tmp_path.iterdir():
        file.unlink()
    check_scaled_product(session, width)
    session.close()
    held = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    assert not [path for path in held if path.startswith(str(tmp_path))]
    with pytest.raises(Fail, match="closed"):
        check_scaled_product(session, width)


def test_a_file_that_was_overwritten_is_not_run_in_the_models_place(tmp_path):
    session = ortcore.InferenceSession(save(scaled_product(600), tmp_path / "m.onnx"))
    save(scaled_product(601), tmp_path / "m.onnx")
    with pytest.raises(Fail, match=r"'rate' is declared with no dimensions.*changed"):
        check_scaled_product(session, 600)
    assert_array_equal(session.run(None, {"x": ramp(1, 600), "rate": 1})[0], ramp(1, 600))


def test_the_cache_keeps_the_two_plans_apart(tmp_path):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(tmp_path / "cache"))
    for _ in range(2):
        session = ortcore.InferenceSession(MEASURED, options)
        assert session.run(["shape"], {"x": ramp(2)})[0].tolist() == [2]
        assert [each.op_type for each in session.explain().nodes] == ["Neg"]


def test_a_pickle_and_other_providers_take_any_rank_too():
    session = ortcore.InferenceSession(scaled_product(4))
    check_scaled_product(session, 4)
    check_scaled_product(pickle.loads(pickle.dumps(session)), 4)
    session.set_providers(["ReferenceExecutionProvider"])
    check_scaled_product(session, 4)


def test_both_plans_write_one_profile(tmp_path):
    options = ortcore.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    with ortcore.InferenceSession(MEASURED, options) as session:
        for x in (ramp(), ramp(2)):
            session.run(None, {"x": x})
    (profile,) = tmp_path.iterdir()
    assert [event["name"] for event in json.loads(profile.read_text())].count("model_run") == 2


def test_the_command_line_takes_any_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(MEASURED, "m.onnx")
    np.save("x.npy", ramp(2, 3))
    for given in (["--input", "x.npy"], ["--shape", "x=2x3"]):
        assert ortcore_json("run", "m.onnx", *given)["outputs"][1]["value"] == [2, 3]
    assert ortcore_json("diff", "m.onnx", "-p", "cpu", "--input", "x.npy")["verdict"] == "same"


@pytest.mark.parametrize("from_file", [False, True])
def test_the_saved_model_is_right_for_any_rank(tmp_path, from_file):
    source = parse("g (float x) => (int64[n] shape) { y = Neg(x) shape = Shape(y) }")
    onnx.save(source, tmp_path / "source.onnx")
    options = ortcore.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ortcore.InferenceSession(tmp_path / "source.onnx" if from_file else source, options)

    onnx.checker.check_model(options.optimized_model_filepath)
    saved = ortcore.InferenceSession(options.optimized_model_filepath)
    assert saved.get_inputs()[0].shape == []
    for shape in [(), (4,), (2, 3)]:
        assert saved.run(None, {"x": ramp(*shape)})[0].tolist() == list(shape)
