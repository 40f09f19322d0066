"""Registering, choosing and unregistering providers, and what becomes of their errors."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import ortcore_onnxruntime
from ortcore.errors import FallbackWarning
from ortcore_providers import Backend, Device, Program, Provider, Tensor
from tests.support.in_onnxruntime import (
    CPU,
    VERSION,
    devices,
    open_session,
    parse,
    registered,
    run_profiled,
)

RELU = parse("m (float[n] x) => (float[n] y) { y = Relu(x) }")
FEED = {"x": np.float32([-1, 2])}


class Faulty(Provider, Device, Backend):
    """Runs Relu, and raises in the step that `fails_in` names."""

    name = "FaultyExecutionProvider"
    contract_version = 1

    def __init__(self, fails_in=None):
        self.fails_in = fails_in
        self.events = []

    def step(self, name):
        self.events.append(name)
        if name == self.fails_in:
            raise KeyError(f"the driver fell over in {name}")

    def devices(self):
        return [self]

    def open(self, options):
        self.step("open")
        return self

    def decline(self, node):
        self.step("claim")

    def compile(self, partition, context):
        self.step("compile")
        self.threads, self.partition = context.threads, partition
        if any(node.op_type != "Relu" for node in partition.nodes):
            return "it compiles only Relu"
        return Relu(self)

    def close(self):
        self.step("close backend")


class Relu(Program):
    def __init__(self, provider):
        self.step = provider.step

    def run(self, inputs, context):
        self.step("run")
        return [Tensor.from_numpy(np.maximum(inputs[0].numpy(), 0))]

    def close(self):
        self.step("close program")


def test_each_device_is_listed_under_the_registered_name(simulated):
    listed = [(each.ep_vendor, each.ep_metadata["name"]) for each in devices(simulated)]
    assert listed == [("ortcore", f"Simulated accelerator {number}") for number in (0, 1)]
    assert {each.device.type for each in devices(simulated)} == {
        onnxruntime.OrtHardwareDeviceType.GPU
    }


@pytest.mark.skipif(VERSION < (1, 32), reason="Older releases take plugins only by device.")
def test_the_name_works_in_providers(provider):
    session = onnxruntime.InferenceSession(RELU.SerializeToString(), providers=[provider])
    assert session.get_providers()[0] == provider
    assert session.run(None, FEED)[0].tolist() == [0, 2]


def test_every_name_of_onnxruntimes_takes_the_prefix():
    for name in onnxruntime.get_all_providers():
        assert ortcore_onnxruntime.get_ep_name(name) == f"Ortcore{name}"
    assert ortcore_onnxruntime.get_ep_name("AcmeExecutionProvider") == "AcmeExecutionProvider"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SimulatdExecutionProvider", "Did you mean 'SimulatedExecutionProvider'"),
        ("OpenVINOExecutionProvider", "Register ortcore's as 'OrtcoreOpenVINOExecutionProvider'"),
    ],
)
def test_a_bad_name_is_refused_and_leaves_the_library_usable(name, message):
    with pytest.raises(Exception, match=message), registered(name):
        pass
    with registered(CPU):
        assert open_session(RELU, CPU, alone=True).run(None, FEED)[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"colour": "red"}, "has no option 'colour'"),
        ({"latency_ms": "soon"}, "is 'soon', but must be a number"),
        ({"intra_op_num_threads": "-2"}, "is '-2', but must be 0 or more"),
        ({"device_id": "1"}, "device_id is 1, but onnxruntime chose device 0"),
    ],
)
def test_a_bad_option_is_an_error_and_a_warning(simulated, settings, message):
    with pytest.warns(FallbackWarning, match=message), pytest.raises(Exception, match=message):
        open_session(RELU, simulated, settings)


def test_the_thread_count_reaches_the_provider():
    with registered(Faulty.name, provider := Faulty()):
        open_session(RELU, Faulty.name, {"intra_op_num_threads": "3"})
    assert provider.threads == 3


def test_an_error_in_claiming_is_a_warning_and_the_cpu_takes_over():
    with registered(Faulty.name, Faulty("claim")):
        with pytest.warns(FallbackWarning, match="the driver fell over in claim"):
            outputs, ours, others = run_profiled(RELU, Faulty.name, FEED)
        assert (outputs[0].tolist(), ours, others) == ([0, 2], 0, ["Relu"])


def test_an_error_in_compiling_fails_the_session():
    options = onnxruntime.SessionOptions()
    with registered(Faulty.name, Faulty("compile")):
        options.add_provider_for_devices(devices(Faulty.name), {})
        try:  # The traceback would keep the half-made session, and so the provider, in use.
            onnxruntime.InferenceSession(RELU.SerializeToString(), options)
            text = ""
        except Exception as error:
            text = str(error)
    assert "FaultyExecutionProvider raised KeyError while compiling Relu" in text
    assert "the driver fell over in compile" in text


def test_an_error_in_a_run_is_raised_and_the_session_stays_on_the_provider():
    options = onnxruntime.SessionOptions()
    with registered(Faulty.name, provider := Faulty("run")):
        options.add_provider_for_devices(devices(Faulty.name), {})
        session = onnxruntime.InferenceSession(RELU.SerializeToString(), options)
        with pytest.raises(Exception, match=r"FaultyExecutionProvider .* fell over in run"):
            session.run(None, FEED)
        provider.fails_in = None
        assert session.run(None, FEED)[0].tolist() == [0, 2]
        assert provider.events.count("run") == 2
        del session


def test_ctrl_c_in_a_run_reaches_the_caller_and_leaves_the_session_usable(monkeypatch):
    with registered(Faulty.name, Faulty()):
        session = open_session(RELU, Faulty.name)
        with monkeypatch.context() as patch:
            patch.setattr(np, "maximum", lambda *_: signal.raise_signal(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt), contextlib.suppress(Exception):
                session.run(None, FEED)
        assert session.run(None, FEED)[0].tolist() == [0, 2]
        del session


def test_releases_whose_fused_nodes_collide_keep_the_bodies_and_warn(monkeypatch):
    model = parse("""
        m (bool c, float[2] x) => (float[2] y) {
            r = Relu(x)
            y = If(c) <then_branch = a () => (float[2] p) { p = Neg(r) },
                       else_branch = b () => (float[2] q) { q = Abs(r) }>
        }""")
    module = "ortcore_onnxruntime._outbound.provider"
    monkeypatch.setattr(f"{module}._NAMES_COLLIDE", [onnxruntime.__version__])
    with registered(CPU), pytest.warns(FallbackWarning, match=r"Upgrade it to 1\.24\.4"):
        outputs, ours, others = run_profiled(model, CPU, {"c": np.array(True), **FEED})
    assert (outputs[0].tolist(), ours, others) == ([0, -2], 1, ["If", "Neg"])


def test_running_out_of_device_memory_says_so(simulated):
    model = parse("m (float[n] x) => (float[n] y) { r = Relu(x) s = Softmax(r) y = Add(r, s) }")
    session = open_session(model, simulated, {"memory_limit": "4096"})
    with pytest.raises(Exception, match="limit"):
        session.run(None, {"x": np.zeros(1 << 16, np.float32)})
    assert session.run(None, {"x": np.zeros(2, np.float32)})[0].tolist() == [0.5, 0.5]


def test_what_the_provider_declines_as_it_compiles_goes_to_onnxruntimes_cpu():
    model = parse("""
        m (float[2, 2] x) => (float[2, 2] y) {
            a = Relu(x)
            b = com.microsoft.SampleOp(a)
            y = Neg(b)
        }""")
    with registered(Faulty.name, Faulty()):
        outputs, ours, others = run_profiled(
            model, Faulty.name, {"x": np.float32([[2, -1], [0, 4]])}
        )
    assert (outputs[0].tolist(), ours, others) == ([[-2, 0], [0, -4]], 1, ["Neg", "SampleOp"])


def test_a_provider_that_needs_fixed_shapes_compiles_for_each():
    provider = Faulty()
    provider.fixed_shapes = True
    with registered(Faulty.name, provider):
        session = open_session(RELU, Faulty.name, alone=True)
        for size in (2, 3, 2):
            assert session.run(None, {"x": -np.ones(size, np.float32)})[0].tolist() == [0] * size
        del session
    assert provider.events.count("compile") == provider.events.count("close program") == 2


def test_programs_of_an_offer_that_onnxruntime_asks_for_again_are_closed():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        m (float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = local.Same(x) }
        <domain: "local", opset_import: ["": 21, "com.microsoft": 1]>
        Same (a) => (b) { b = com.microsoft.SampleOp(a) }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    with registered(Faulty.name, provider := Faulty()):
        session = open_session(model, Faulty.name)
        assert provider.events.count("compile") == provider.events.count("close program") + 1
        assert [each.tolist() for each in session.run(None, FEED)] == [[0, 2], [-1, 2]]
        del session


def test_a_constant_cannot_be_read_after_compiling():
    model = parse("m (float[n] x) => (float[n] y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", dims=[999], data_type=1, raw_data=bytes(4 * 999))
    with registered(Faulty.name, provider := Faulty()):
        open_session(model, Faulty.name)
    with pytest.raises(Exception, match="read after the session had been created"):
        provider.partition.nodes[0].inputs[1].constant.read()


def test_dropping_a_session_closes_its_programs_and_then_its_backend():
    with registered(Faulty.name, provider := Faulty()):
        session = open_session(RELU, Faulty.name)
        provider.events.clear()
        del session
        assert provider.events == ["close program", "close backend"]
    assert not devices(Faulty.name)


ENDING = """
import sys
import numpy as np, onnxruntime, ortcore_onnxruntime
from tests.support.in_onnxruntime import open_session, parse

name = sys.argv[1]
onnxruntime.register_execution_provider_library(name, ortcore_onnxruntime.get_library_path())
session = open_session(parse("m (float[n] x) => (float[n] y) { y = Relu(x) }"), name)
binding = session.io_binding()
binding.bind_cpu_input("x", np.float32([-1, 2]))
binding.bind_output("y")
session.run_with_iobinding(binding)
if sys.argv[2] == "unregistered":
    onnxruntime.unregister_execution_provider_library(name)
    session.run_with_iobinding(binding)
    print(binding.copy_outputs_to_cpu()[0].tolist())
    del session, binding
else:
    print(binding.copy_outputs_to_cpu()[0].tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["alive", "unregistered"])
def test_a_process_ends_cleanly_with_a_live_session(provider, ending, pytestconfig):
    command = [sys.executable, "-c", ENDING, provider, ending]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "[0.0, 2.0]\n"), done.stderr
    assert "Exception" not in done.stderr


def test_the_bridge_does_not_import_onnxruntime():
    script = """if True:
        import sys, ortcore_onnxruntime, ortcore_onnxruntime._outbound.provider
        print(ortcore_onnxruntime.get_library_path().endswith(".so"), "onnxruntime" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
