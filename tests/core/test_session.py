import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import (
    InferenceSession,
    OrtDevice,
    OrtError,
    OrtValue,
    RunOptions,
    SessionOptions,
    errors,
    get_ep_devices,
)
from ortcore.errors import Cancelled, Fail, InvalidArgument
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.providers import CPU, SIMULATED

everywhere = pytest.mark.parametrize("provider", [CPU, SIMULATED])


def two_in_two_out():
    nodes = [node("Neg", ["b"], ["neg"]), node("Add", ["a", "b"], ["sum"])]
    inputs = [tensor("a", ["n", 3]), tensor("b", [-1, 3])]
    return model(nodes, inputs, [tensor("sum", ["n", 3]), tensor("neg")])


def test_every_error_derives_from_ort_error():
    classes = [getattr(errors, name) for name in errors.__all__]
    assert all(issubclass(each, OrtError | Warning) for each in classes)


@pytest.mark.parametrize("form", ["proto", "bytes", "bytearray", "str", "path"])
def test_a_model_comes_in_any_form(form, tmp_path):
    proto = weighted("Add", ramp(40, 40))
    path = save(proto, tmp_path / "m.onnx")
    content = path.read_bytes()
    forms = {"proto": proto, "bytes": content, "bytearray": bytearray(content)}
    session = InferenceSession({**forms, "str": str(path), "path": path}[form])
    np.testing.assert_array_equal(session.run(None, {"x": ramp(1)})[0], ramp(40, 40) + 1)


def test_external_data_of_a_model_in_memory_comes_from_the_named_folder(tmp_path):
    path = save(weighted("Add", ramp(4)), tmp_path / "m.onnx", weights="w.bin")
    options = SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    session = InferenceSession(path.read_bytes(), options)
    np.testing.assert_array_equal(session.run(None, {"x": ramp(4)})[0], 2 * ramp(4))


def test_inputs_and_outputs_are_described_as_declared():
    session = InferenceSession(two_in_two_out())
    assert [(arg.name, arg.type, arg.shape) for arg in session.get_inputs()] == [
        ("a", "tensor(float)", ["n", 3]),
        ("b", "tensor(float)", [None, 3]),
    ]
    assert [arg.name for arg in session.get_outputs()] == ["sum", "neg"]


@everywhere
@pytest.mark.parametrize("names", [None, [], ["sum", "neg"], ["neg"], ("neg", "sum", "neg")])
def test_outputs_come_in_the_order_asked_for_and_share_nothing(provider, names):
    a, b = ramp(2, 3), 10 * ramp(2, 3)
    results = InferenceSession(two_in_two_out(), providers=[provider]).run(names, {"b": b, "a": a})

    expected = {"sum": a + b, "neg": -b}
    for name, result in zip(names or expected, results, strict=True):
        np.testing.assert_array_equal(result, expected[name], strict=True)
        result[...] = 0


@everywhere
def test_an_output_that_is_an_input_a_weight_or_a_repeat_is_still_the_callers_own(provider):
    nodes = [
        node("Neg", ["x"], ["y"]),
        node("Identity", ["y"], ["twin"]),
        node("Reshape", ["x", "flat"], ["view"]),
    ]
    outputs = [tensor(name) for name in ("x", "w", "y", "twin", "view")]
    proto = model(nodes, [tensor("x")], outputs, w=ramp(3), flat=[-1])
    session, x = InferenceSession(proto, providers=[provider]), ramp(2, 2)

    for _ in range(2):
        results = session.run(None, {"x": x})
        expected = [ramp(2, 2), ramp(3), -ramp(2, 2), -ramp(2, 2), ramp(4)]
        for result, want in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, want, strict=True)
            result[...] = 0


@everywhere
def test_results_outlive_later_runs_and_the_session(provider):
    session = InferenceSession(unary("Neg"), providers=[provider])
    results = [session.run(None, {"x": ramp(size)})[0] for size in (5, 0, 5, 70_000, 1)]
    session.close()
    for result in results:
        np.testing.assert_array_equal(result, -ramp(result.size))


@pytest.mark.parametrize(
    "given",
    [
        ramp(3, 2).T,
        ramp(2, 3).astype(">f4"),
        ramp(2, 3).tolist(),
        ((1, 2), (3, 4)),
        np.float32(2),
        2.5,
        np.zeros((0, 3), np.float32),
        np.ma.masked_array(ramp(2)),
    ],
    ids=lambda given: type(given).__name__,
)
def test_feeds_of_every_common_form_work(given):
    (y,) = InferenceSession(unary("Neg")).run(None, {"x": given})
    np.testing.assert_array_equal(y, -np.array(given, np.float32), strict=True)


GOOD = {"a": ramp(2, 3), "b": ramp(2, 3)}


@everywhere
@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"a": ramp(2, 3)}, r"Missing input: 'b' \(float32\[\?, 3\]\). Given: 'a'"),
        (None, {**GOOD, "bb": 1}, "no input 'bb'. Did you mean 'b'. Its inputs are: 'a', 'b'"),
        (["total"], GOOD, "no output 'total'. Its outputs are: 'sum', 'neg'"),
        ("sum", GOOD, "must be a list of names"),
        (None, [ramp(2, 3)], "must be a dict"),
        (None, {**GOOD, "a": np.ones((2, 3))}, r"'a' is float64.*float32.*astype\('float32'\)"),
        (None, {**GOOD, "a": ramp(3)}, r"\[3\].*\[n, 3\]: its rank is 1, not 2"),
        (None, {**GOOD, "a": ramp(2, 4)}, "axis 1 has size 4, not 3"),
        (None, {**GOOD, "a": None}, r"'a' is None, but the model declares float32\[n, 3\]"),
        (None, {**GOOD, "a": [[1, 2, 3], [4]]}, "'a': Its nested lists differ in length"),
        (None, {**GOOD, "a": [["1", "2", "3"]]}, "'a': It holds .*declares float32"),
        (None, {**GOOD, "a": [[1e300, 2, 3]]}, r"1e\+300, which float32 cannot"),
        (None, {**GOOD, "a": {1}}, "'a': It is a set"),
        (None, {**GOOD, "a": np.ma.masked_equal(ramp(2, 3), 1)}, "masked"),
        (None, {**GOOD, "a": ramp(4, 3)}, r"Add node.*\[4, 3\].*\[2, 3\]"),
    ],
)
def test_a_bad_run_names_the_fault_and_leaves_the_session_usable(provider, names, feed, message):
    session = InferenceSession(two_in_two_out(), providers=[provider])
    with pytest.raises(InvalidArgument, match=message):
        session.run(names, feed)
    np.testing.assert_array_equal(session.run(["sum"], GOOD)[0], 2 * ramp(2, 3))


@pytest.mark.parametrize(
    ("element_type", "given"),
    [
        (TensorProto.INT64, [1.7]),
        (TensorProto.INT8, [300]),
        (TensorProto.UINT32, [-1]),
        (TensorProto.INT64, [float("nan")]),
        (TensorProto.BOOL, [2]),
        (TensorProto.FLOAT, [1j]),
    ],
)
def test_a_list_is_never_silently_truncated(element_type, given):
    with pytest.raises(InvalidArgument, match="It holds"):
        InferenceSession(unary("Identity", element_type)).run(None, {"x": given})


def test_a_list_keeps_every_bit_of_a_large_integer():
    session = InferenceSession(unary("Identity", TensorProto.UINT64))
    assert session.run(None, {"x": [1, 2**64 - 1]})[0].tolist() == [1, 2**64 - 1]


def test_sequences_optionals_maps_and_strings_pass_through():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    types = {
        "sequence": helper.make_sequence_type_proto(floats),
        "absent": helper.make_optional_type_proto(floats),
        "map": helper.make_map_type_proto(TensorProto.STRING, floats),
        "words": helper.make_tensor_type_proto(TensorProto.STRING, None),
    }
    values = [helper.make_value_info(name, kind) for name, kind in types.items()]
    feed = {"sequence": [ramp(1), ramp(2)], "map": {"a": 1.5}, "words": np.array([b"hi", b"yo"])}

    sequence, absent, mapping, words = InferenceSession(model([], values, values)).run(None, feed)

    assert [item.tolist() for item in sequence] == [[1], [1, 2]]
    assert (absent, mapping, words.tolist()) == (None, {"a": 1.5}, ["hi", "yo"])


@everywhere
def test_terminate_stops_runs_until_it_is_cleared(provider):
    session, options = InferenceSession(unary("Neg"), providers=[provider]), RunOptions()
    options.terminate = True
    with pytest.raises(Cancelled, match="terminate"):
        session.run(None, {"x": ramp(2)}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, {"x": ramp(2)}, options)[0], -ramp(2))


def test_a_closed_session_says_so_and_can_be_closed_again():
    with InferenceSession(unary("Neg")) as session:
        session.close()
    with pytest.raises(Fail, match="closed"):
        session.run(None, {"x": ramp(2)})
    assert session.get_inputs()[0].name == "x"


@pytest.mark.parametrize("provider_options", [[], {}])
def test_the_spellings_of_nothing_in_particular_are_accepted(provider_options):
    options = SessionOptions(intra_op_num_threads=-1)
    session = InferenceSession(unary("Neg"), options, [CPU], provider_options)
    assert session.run(None, {"x": np.float32([2])})[0] == -2
    assert OrtDevice.make("cpu", -1) == OrtDevice.make("cpu", 0)


@pytest.mark.parametrize("given", [1, 0, np.True_, np.uint8(0), np.array(True), np.array(False)])
def test_a_flag_may_be_any_integer_or_boolean_scalar(given):
    options = RunOptions()
    options.terminate = given
    assert options.terminate is bool(given)


def test_a_misspelt_option_is_not_silently_accepted():
    with pytest.raises(AttributeError, match="intra_op_threads"):
        SessionOptions().intra_op_threads = 2
    options = SessionOptions()
    options.intra_op_num_threads = -2
    with pytest.raises(InvalidArgument, match="intra_op_num_threads is -2"):
        InferenceSession(unary("Neg"), options)


def test_a_huge_integer_beside_a_float_is_fed_exactly():
    session = InferenceSession(unary("Neg", TensorProto.INT64))
    assert session.run(None, {"x": [2**60 + 1, 1.0]})[0].tolist() == [-(2**60) - 1, -1]


def test_a_closed_session_is_not_revived_by_set_providers():
    session = InferenceSession(unary("Neg"))
    session.close()
    with pytest.raises(OrtError, match="closed"):
        session.set_providers(None)


def test_a_wrong_manager_or_a_lone_device_is_named():
    with pytest.raises(OrtError, match="manager is of type str"):
        InferenceSession(unary("Neg"), manager="default")
    with pytest.raises(OrtError, match="must be a list"):
        SessionOptions().add_provider_for_devices(get_ep_devices()[0])


def test_a_feed_too_large_to_make_dense_is_out_of_memory():
    with pytest.raises(errors.OutOfMemory, match="Input 'x'"):
        InferenceSession(unary("Neg")).run(None, {"x": np.broadcast_to(ramp(1), (2**50,))})


def test_values_and_bindings_refuse_to_be_pickled():
    value, binding = (
        OrtValue.ortvalue_from_numpy(ramp(2)),
        InferenceSession(unary("Neg")).io_binding(),
    )
    for thing in (value, binding):
        with pytest.raises(InvalidArgument, match=f"{type(thing).__name__} cannot be pickled"):
            pickle.dumps(thing)
