"""Asynchronous runs, saved models, cancelled loads, and the settings of a whole process."""

import queue
import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

import ortcore
from ortcore import InferenceSession, RunOptions, SessionOptions, errors
from ortcore._api.devices import environment
from tests.support.models import model, node, ramp, tensor, unary, weighted
from tests.support.providers import CPU, TOY, Toy, ToyProgram, bytes_in_use, manager_with


def test_run_async_calls_back_on_another_thread_and_keeps_the_session_alive():
    calls = queue.Queue()

    def callback(results, number, error):
        calls.put((number, results, error, threading.current_thread()))

    session = InferenceSession(unary("Neg"), SessionOptions(intra_op_num_threads=1))
    for number in range(20):
        session.run_async(["y"], {"x": ramp(number)}, callback, number)
    del session
    got = sorted(calls.get(timeout=60) for _ in range(20))
    for expected, (number, (y,), error, thread) in enumerate(got):
        assert (number, error) == (expected, "")
        assert thread is not threading.current_thread()
        assert_array_equal(y, -ramp(number), strict=True)


def test_run_async_raises_for_a_bad_feed_and_reports_a_failed_run():
    session, calls, options = InferenceSession(unary("Neg")), queue.Queue(), RunOptions()
    with pytest.raises(errors.InvalidArgument, match="Missing input"):
        session.run_async(None, {}, print, None)
    with pytest.raises(errors.InvalidType, match="callback"):
        session.run_async(None, {"x": ramp(1)}, None, None)
    options.terminate = True
    session.run_async(None, {"x": ramp(1)}, lambda *call: calls.put(call), "mine", options)
    results, user_data, error = calls.get(timeout=60)
    assert (results, user_data, "terminate" in error) == ([], "mine", True)


def test_a_callback_that_raises_is_logged():
    messages = queue.Queue()
    ortcore.set_default_logger_callback(lambda *call: messages.put(call[-1]))
    try:
        InferenceSession(unary("Neg")).run_async(None, {"x": ramp(1)}, lambda *_: 1 / 0, None)
        assert "ZeroDivisionError" in messages.get(timeout=60)
    finally:
        ortcore.set_default_logger_callback(None)


@pytest.mark.parametrize("data_file", [None, "weights.bin"])
def test_the_optimized_model_keeps_its_interface_and_its_results(data_file, tmp_path):
    nodes = [
        node("Neg", ["w"], ["folded"]),
        node("Add", ["x", "folded"], ["y"]),
        node("Add", ["x", "folded"], ["twin"]),
        node("Identity", ["x"], ["same"]),
        node("Mul", ["y", "scale"], ["scaled"]),
    ]
    outputs = [tensor(name, ["n", 300]) for name in ("twin", "y", "same", "scaled")]
    inputs = [tensor("x", ["n", 300]), tensor("scale", [])]
    proto = model(
        nodes, inputs, [*outputs, tensor("folded", [300])], w=ramp(300), scale=np.float32(2)
    )
    onnx.helper.set_model_props(proto, {"labels": "a,b"})
    options = SessionOptions(optimized_model_filepath=str(tmp_path / "saved.onnx"))
    if data_file:
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, data_file)
    first = InferenceSession(proto, options)

    assert {each.name for each in tmp_path.iterdir()} == {"saved.onnx", data_file} - {None}
    saved = onnx.load(tmp_path / "saved.onnx")
    onnx.checker.check_model(saved, full_check=True)
    computed = [each.op_type for each in saved.graph.node if each.op_type != "Identity"]
    assert computed == ["Add", "Mul"]
    second, feed = InferenceSession(tmp_path / "saved.onnx"), {"x": ramp(2, 300)}
    for query in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(second, query)() == getattr(first, query)()
    for got, want in zip(
        second.run(None, feed), ReferenceEvaluator(proto).run(None, feed), strict=True
    ):
        assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("name", "cause"), [("m.ort", "ORT format"), ("no/m.onnx", "Cannot write")]
)
def test_a_model_that_cannot_be_saved_is_an_error(name, cause, tmp_path):
    with pytest.raises(ortcore.OrtError, match=cause):
        InferenceSession(unary("Neg"), SessionOptions(optimized_model_filepath=tmp_path / name))


def test_a_load_is_cancelled_between_weights_and_leaks_nothing():
    options, placed = SessionOptions(), []

    class Interrupted(ToyProgram):
        def __init__(self, partition, context, log):
            for each in partition.nodes:
                placed.append(context.weight(each.inputs[1]).shape)
                options.set_load_cancellation_flag(True)

    manager = manager_with(Toy(program=Interrupted))
    nodes = [node("Add", ["x", "a"], ["t"]), node("Mul", ["t", "b"], ["y"])]
    proto = model(nodes, [tensor("x")], [tensor("y")], a=ramp(99), b=-ramp(99))
    with pytest.raises(errors.ModelLoadCanceled):
        InferenceSession(proto, options, [TOY], manager=manager)
    assert placed == [(99,)]
    assert not any(bytes_in_use(manager, TOY).values())
    options.set_load_cancellation_flag(False)
    assert InferenceSession(proto, options).get_providers() == [CPU]


def test_cancelling_after_the_load_leaves_a_session_that_compiles_later_alone():
    options, manager = SessionOptions(), manager_with(Toy(fixed_shapes=True))
    session = InferenceSession(weighted("Add", ramp(3)), options, [TOY], manager=manager)
    options.set_load_cancellation_flag(True)
    assert_array_equal(session.run(None, {"x": ramp(3)})[0], 2 * ramp(3))


def test_a_stray_keyword_warns_and_onnxruntimes_own_do_not(recwarn):
    InferenceSession(weighted("Add", ramp(1)), disabled_optimizers=["X"], read_config_from_model=0)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"no argument 'provider'.*Did you mean 'providers'"):
        InferenceSession(unary("Neg"), provider=[CPU])


def test_the_variable_turns_the_reference_off_unless_the_session_says_otherwise(monkeypatch):
    manager, options = manager_with(Toy()), SessionOptions()
    manager.unregister(CPU)
    monkeypatch.setenv("ORTCORE_DISABLE_REFERENCE_FALLBACK", "1")
    with pytest.raises(errors.NotImplemented, match="ORTCORE_DISABLE_REFERENCE_FALLBACK"):
        InferenceSession(unary("Relu"), options, [TOY], manager=manager)
    monkeypatch.setenv("ORTCORE_DISABLE_REFERENCE_FALLBACK", "yes")
    with pytest.raises(errors.InvalidArgument, match="must be 0 or 1"):
        InferenceSession(unary("Relu"), options, [TOY], manager=manager)
    options.add_session_config_entry("session.disable_reference_fallback", "0")
    with pytest.warns(errors.FallbackWarning):
        InferenceSession(unary("Relu"), options, [TOY], manager=manager)


def test_global_thread_counts_reach_sessions_that_ask_for_them(monkeypatch):
    monkeypatch.setattr(environment.process, "threads", 0)
    seen = []

    class Counting(ToyProgram):
        def __init__(self, partition, context, log):
            super().__init__(partition, context, log)
            seen.append(context.threads)

    manager = manager_with(Toy(program=Counting))
    ortcore.set_global_thread_pool_sizes(3, 1)
    for own in (True, False):
        options = SessionOptions(use_per_session_threads=own)
        InferenceSession(unary("Neg"), options, [TOY], manager=manager)
    assert seen == [0, 3]
