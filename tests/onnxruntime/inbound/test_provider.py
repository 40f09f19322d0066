"""OnnxruntimeExecutionProvider, on the providers of the stock wheel."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto

import ortcore
from ortcore import InferenceSession, OrtValue, SessionManager, SessionOptions
from ortcore.errors import FallbackWarning, InvalidArgument, InvalidGraph, OrtError, Unavailable
from ortcore_providers import OPSET
from tests.support.models import model, node, ramp, tensor, unary, weighted

BRIDGE = "OnnxruntimeExecutionProvider"
CPU = "CPUExecutionProvider"
AZURE = "AzureExecutionProvider"  # The stock wheel has it, and it takes no node.


def parse(text, opset=21):
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


def alone(proto, **options):
    settings = SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return InferenceSession(proto, settings, [(BRIDGE, options)])


def assert_equal(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("opset", [7, 13, 21, OPSET])
def test_a_model_of_any_opset_runs_with_its_weights(opset):
    w, x = ramp(64, 64) % 7, ramp(3, 64) % 5
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Transpose", ["p"], ["y"])]
    session = alone(model(nodes, [tensor("x", ["n", 64])], [tensor("y")], opset, w=w))
    assert_equal(session.run(None, {"x": x})[0], (x @ w).T)
    assert session.get_providers() == [BRIDGE]


def test_packed_weights_reach_onnxruntime():
    w = (ramp(128, 128, dtype=np.int64) % 15 - 7).astype(ml_dtypes.int4)
    nodes = [node("DequantizeLinear", ["w", "x"], ["y"])]
    session = alone(model(nodes, [tensor("x", [])], [tensor("y")], w=w))
    assert_equal(session.run(None, {"x": np.float32(2)})[0], w.astype(np.float32) * 2)


def test_a_node_without_a_kernel_is_left_to_the_next_provider_with_the_reason():
    proto = parse("g (double[2] x) => (double[2] y) { a = Neg(x) y = Acosh(a) }")
    session = InferenceSession(proto, providers=[BRIDGE, "ReferenceExecutionProvider"])
    first, second = session.explain().nodes
    assert first.provider == BRIDGE
    assert "Could not find an implementation for Acosh" in second.declined[BRIDGE]
    np.testing.assert_allclose(session.run(None, {"x": [-2, -3]})[0], np.arccosh([2, 3]))


@pytest.mark.parametrize("provider", [AZURE, (BRIDGE, {"provider": "azure"})])
def test_what_the_chosen_provider_does_not_take_is_not_run_on_onnxruntimes_cpu(provider):
    session = InferenceSession(unary("Neg"), providers=[provider], manager=SessionManager())
    (only,) = session.explain().nodes
    assert only.provider == CPU
    assert list(only.declined.values()) == [f"onnxruntime's {AZURE} leaves it to the CPU"]


def test_a_name_that_was_used_is_still_not_listed():
    manager = SessionManager()
    before = manager.get_available_providers(include_emulated=True)
    InferenceSession(unary("Neg"), providers=[AZURE, BRIDGE], manager=manager)
    assert manager.get_available_providers(include_emulated=True) == before
    assert BRIDGE not in [*before, *ortcore.get_all_providers()]


def test_options_are_passed_as_strings_and_survive_pickling():
    options = {"device_id": 1, "endpoint": 7, "unset": None}
    session = InferenceSession(unary("Neg"), providers=[(AZURE, options)])
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each.get_provider_options()[AZURE] == {"device_id": "1", "endpoint": "7"}


def test_a_provider_that_onnxruntime_lacks_is_refused_or_passed_over():
    with pytest.raises(Unavailable, match=r"has no provider 'Tensorrt'\. It has: .*CPUExec"):
        alone(unary("Neg"), provider="Tensorrt")
    with pytest.raises(InvalidArgument, match="has no device 2"):
        alone(unary("Neg"), device_id=2)
    with pytest.warns(FallbackWarning, match="onnxruntime .* does not offer it either"):
        InferenceSession(unary("Neg"), providers=["TensorrtExecutionProvider", CPU])


@pytest.mark.parametrize("shape", [[2, 3], ["n", 3]], ids=str)
def test_onnxruntime_reads_and_writes_the_callers_memory(shape, monkeypatch):
    from ortcore_onnxruntime._inbound.runtime import native

    addresses, binding_type = [], native().SessionIOBinding

    class Spy(binding_type):
        def bind_input(self, *arguments):
            addresses.append(arguments[-1])
            super().bind_input(*arguments)

        def bind_output(self, *arguments):
            addresses.append(arguments[-1])
            super().bind_output(*arguments)

    monkeypatch.setattr(native(), "SessionIOBinding", Spy)
    session, x, y = alone(unary("Neg", shape=shape)), ramp(2, 3), np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert_equal(y, -x)
    (fresh,) = session.run(None, {"x": x})
    assert addresses == [x.ctypes.data, y.ctypes.data, x.ctypes.data, fresh.ctypes.data]


def test_a_bound_output_of_the_wrong_shape_is_named():
    session = alone(unary("Neg"))
    binding = session.io_binding()
    binding.bind_cpu_input("x", ramp(2, 3))
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(ramp(3, 2)))
    with pytest.raises(InvalidArgument, match="'y'"):
        session.run_with_iobinding(binding)


def test_shapes_may_depend_on_the_data_and_results_outlive_the_session():
    session = alone(parse("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }"))
    feeds = [np.array(x, np.float32) for x in ([1, 0, 1], [0, 0, 1], [0, 0, 0], [1, 1, 1], [])]
    results = [session.run(None, {"x": x})[0] for x in feeds]
    session.close()
    for x, y in zip(feeds, results, strict=True):
        assert_equal(y, np.array(np.nonzero(x)))


def test_a_shape_that_depends_on_the_data_may_keep_its_size():
    session = alone(parse("g (float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"))
    for shape in ([2, 3], [3, 2], [3, 2]):
        assert_equal(session.run(None, {"x": ramp(6), "s": shape})[0], ramp(*shape))


def test_a_type_that_numpy_lacks_is_bound():
    x = ramp(4).astype(ml_dtypes.bfloat16)
    assert_equal(alone(unary("Transpose", TensorProto.BFLOAT16)).run(None, {"x": x})[0], x)


def test_strings_sequences_and_maps_cross():
    session = alone(
        parse("""
        g (string[2] s, seq(float) q, float[1, 2] p)
          => (string[2] t, seq(float) r, seq(map(int64, float)) m) {
            t = StringConcat(s, s)
            r = SequenceInsert(q, p)
            m = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (p)
        }""")
    )
    feed = {"s": np.array(["é", "b"], object), "q": [ramp(3)], "p": ramp(1, 2)}
    t, r, m = session.run(None, feed)
    assert t.tolist() == ["éé", "bb"]
    assert [each.tolist() for each in r] == [[1, 2, 3], [[1, 2]]]
    assert m == [{4: 1, 5: 2}]


def test_a_body_reads_captured_values_and_large_weights():
    w = ramp(2048)
    branch = lambda op: onnx.helper.make_graph([node(op, ["x", "w"], [op])], op, [], [tensor(op)])  # noqa: E731
    nodes = [node("If", ["c"], ["y"], then_branch=branch("Add"), else_branch=branch("Mul"))]
    inputs = [tensor("c", [], TensorProto.BOOL), tensor("x", [2048])]
    session = alone(model(nodes, inputs, [tensor("y")], w=w))
    assert len(session.explain().partitions) == 1
    assert_equal(session.run(None, {"c": np.array(True), "x": w})[0], w + w)
    assert_equal(session.run(None, {"c": np.array(False), "x": w})[0], w * w)


def test_an_operator_that_only_onnxruntime_has_runs_only_where_it_is_named(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = com.microsoft.SampleOp(x) }")
    options = SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(tmp_path))
    x = ramp(2)
    for _ in ("cold", "warm"):
        (y,) = InferenceSession(proto, options, [BRIDGE]).run(None, {"x": x})
        assert_equal(y, x)  # SampleOp copies its input.
        with pytest.raises(InvalidGraph, match="unknown operator 'SampleOp'"):
            InferenceSession(proto, options)


def test_an_operator_that_ortcore_describes_keeps_its_shapes():
    proto = parse("g (float[2, 3] x) => (float[a, b] y) { y = com.microsoft.Gelu(x) }")
    session = alone(proto)
    (step,) = session._ortcore.executor.compiled.plan.program_steps()
    assert step.partition.outputs[0].shape == (2, 3)


def test_an_operator_that_nobody_has_is_still_unknown():
    proto = parse("g (float[2] x) => (float[2] y) { y = com.microsoft.Nonesuch(x) }")
    with pytest.raises(InvalidGraph, match="unknown operator 'Nonesuch'"):
        InferenceSession(proto, providers=[BRIDGE])


def test_a_failed_run_has_onnxruntimes_text_and_leaves_the_session_usable(capfd):
    session = alone(parse("g (float[3] x, int64[n] i) => (float[n] y) { y = Gather(x, i) }"))
    session.run(None, {"x": ramp(3), "i": [0]})
    with pytest.raises(OrtError, match="indices element out of data bounds"):
        session.run(None, {"x": ramp(3), "i": [9]})
    assert session.run(None, {"x": ramp(3), "i": [2]})[0].tolist() == [3]
    assert capfd.readouterr().err == ""


def test_threads_share_a_session():
    w = ramp(64, 64) % 7
    session = alone(weighted("MatMul", w))
    feeds = [ramp(1 + count % 3, 64) % (2 + count) for count in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x})[0], feeds))
    for x, y in zip(feeds, results, strict=True):
        assert_equal(y, x @ w)


@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "broken"])
def test_a_bad_library_is_named_and_changes_nothing(content, tmp_path):
    path, options, manager = tmp_path / "libacme.so", SessionOptions(), SessionManager()
    if content:
        path.write_bytes(content)
    for load in (
        lambda: manager.register_execution_provider_library("acme", path),
        lambda: manager.register_execution_provider_library("acme", path),
        lambda: options.register_custom_ops_library(path),
        lambda: alone(unary("Neg"), library=path),
    ):
        with pytest.raises(ortcore.errors.Fail, match=r"load the library '.*libacme\.so'"):
            load()
    session = InferenceSession(unary("Neg"), options, [BRIDGE], manager=manager)
    assert_equal(session.run(None, {"x": ramp(2)})[0], -ramp(2))


@pytest.mark.bridge
def test_weights_may_exceed_2_gb(tmp_path):
    rows, width = 1 << 19, 1100
    with open(tmp_path / "w.bin", "wb") as file:  # Sparse, so it takes no room on the disk.
        file.seek((rows - 1) * width * 4)
        file.write(ramp(width).tobytes())
    inputs = [tensor("i", [2], TensorProto.INT64)]
    proto = model([node("Gather", ["w", "i"], ["y"])], inputs, [tensor("y")])
    w = proto.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[rows, width])
    w.data_location = TensorProto.EXTERNAL
    w.external_data.add(key="location", value="w.bin")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    (y,) = alone(tmp_path / "m.onnx").run(None, {"i": [0, rows - 1]})
    assert_equal(y, np.stack([0 * ramp(width), ramp(width)]))
