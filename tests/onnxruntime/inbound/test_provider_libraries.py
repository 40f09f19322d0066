"""`register_execution_provider_library`, with Microsoft's WebGPU plugin.

`make test-bridge` gives it lavapipe, a Vulkan driver that runs on the CPU.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import ortcore
from ortcore import InferenceSession, SessionManager, SessionOptions
from ortcore.errors import Fail, OrtError
from tests.support.cli import ortcore as command
from tests.support.cli import ortcore_process
from tests.support.models import minilm_feed, minilm_path, ramp, relative_error, save, unary

pytestmark = pytest.mark.bridge

BRIDGE = "OnnxruntimeExecutionProvider"
CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"


@pytest.fixture(scope="module")
def library():
    import onnxruntime_ep_webgpu

    return onnxruntime_ep_webgpu.get_library_path()


@pytest.fixture
def manager(library):
    manager = SessionManager()
    manager.register_execution_provider_library("webgpu", library)
    yield manager
    manager.unregister_execution_provider_library("webgpu")
    assert WEBGPU not in manager.get_available_providers()


def negates_on(session, provider):
    (node,) = session.explain().nodes
    return node.provider == provider and (session.run(None, {"x": ramp(3)})[0] == -ramp(3)).all()


def test_its_device_is_listed_and_can_be_chosen_but_is_no_default(manager):
    (device,) = [each for each in manager.get_ep_devices() if each.ep_name == WEBGPU]
    assert device.ep_vendor == "Microsoft"
    options = SessionOptions()
    options.add_provider_for_devices([device], {})
    assert negates_on(InferenceSession(unary("Neg"), options, manager=manager), WEBGPU)
    assert negates_on(InferenceSession(unary("Neg"), manager=manager), CPU)
    assert WEBGPU not in ortcore.get_available_providers()


def test_it_takes_most_of_minilm_and_says_what_it_leaves(manager):
    feed = minilm_feed([5, 9])
    with InferenceSession(minilm_path(), providers=[WEBGPU], manager=manager) as session:
        nodes, (got,) = session.explain().nodes, session.run(None, feed)
    assert {node.provider for node in nodes if node.operator == "MatMul"} == {WEBGPU}
    left = {node.declined[WEBGPU] for node in nodes if node.provider == CPU}
    assert left == {f"onnxruntime's {WEBGPU} leaves it to the CPU"}
    assert relative_error(got, InferenceSession(minilm_path()).run(None, feed)[0]) < 1e-4


def test_its_options_reach_it(manager):
    providers = [(WEBGPU, {"preferredLayout": "sideways"})]
    with pytest.raises(OrtError, match="sideways"):
        InferenceSession(unary("Neg"), providers=providers, manager=manager)
    providers = [(WEBGPU, {"preferredLayout": "NCHW"})]
    assert negates_on(InferenceSession(unary("Neg"), providers=providers, manager=manager), WEBGPU)


@pytest.mark.parametrize(
    "provider", [WEBGPU, (BRIDGE, {"provider": WEBGPU})], ids=["own", "bridge"]
)
def test_it_cannot_be_unregistered_while_a_session_uses_it(provider, manager):
    with InferenceSession(unary("Neg"), providers=[provider], manager=manager) as session:
        with pytest.raises(Fail, match="Cannot unregister the library 'webgpu'"):
            manager.unregister_execution_provider_library("webgpu")
        np.testing.assert_array_equal(session.run(None, {"x": ramp(3)})[0], -ramp(3))


def test_two_managers_register_it_independently(manager, library):
    other = SessionManager()
    other.register_execution_provider_library("webgpu", library)
    other.unregister_execution_provider_library("webgpu")
    assert negates_on(InferenceSession(unary("Neg"), providers=[WEBGPU], manager=manager), WEBGPU)


def test_the_vendors_script_runs_under_exec_and_exits_with_a_live_session(tmp_path):
    save(unary("Neg"), tmp_path / "m.onnx")
    (tmp_path / "script.py").write_text("""
import onnxruntime, onnxruntime_ep_webgpu as plugin
onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]
options = onnxruntime.SessionOptions()
options.add_provider_for_devices(devices, {})
session = onnxruntime.InferenceSession("m.onnx", options)
print(session.explain().nodes[0].provider, session.run(None, {"x": [1, 2]})[0])
""")
    done = ortcore_process("exec", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, f"{WEBGPU} [-1. -2.]\n"), done.stderr


def test_diff_and_check_take_the_library(library, tmp_path):
    path = save(unary("Neg", shape=[3]), tmp_path / "m.onnx")
    done = ortcore_process("diff", path, "-p", f"onnxruntime:library={library}")
    assert "agrees with" in done.stdout, done.stderr
    for target in (library, "onnxruntime_ep_webgpu:get_library_path"):
        result = command("check", target, "-j", 1, "-k", "node/neg")
        assert (result.exit_code, WEBGPU in result.stdout) == (0, True), result.output


def test_an_output_shape_that_depends_on_the_data_is_never_guessed(manager):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[6] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = Neg(r) }""")
    with InferenceSession(proto, providers=[WEBGPU], manager=manager) as session:
        assert {node.provider for node in session.explain().nodes} == {WEBGPU}
        for shape in ([2, 3], [3, 2]):
            (y,) = session.run(None, {"x": ramp(6), "s": shape})
            np.testing.assert_array_equal(y, -ramp(*shape), strict=True)


@pytest.mark.parametrize("count", [1, 4])
def test_threads_share_its_sessions(count, manager):
    def negates(index):
        x = ramp(1000 + index % 3) + index
        return (sessions[index % count].run(None, {"x": x})[0] == -x).all()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        create = functools.partial(InferenceSession, providers=[WEBGPU], manager=manager)
        sessions = list(map(stack.enter_context, pool.map(create, [unary("Neg")] * count)))
        assert all(pool.map(negates, range(400)))
