"""When onnxruntime is loaded, and how it lives beside the stand-in."""

import pytest

from tests.support.cli import ortcore_process
from tests.support.processes import ROOT, printed, python

PRELUDE = """
import os, sys, warnings
import numpy as np
import ortcore
from tests.support.models import unary

BRIDGE = "OnnxruntimeExecutionProvider"
MODEL = unary("Neg").SerializeToString()

def negates(runtime, providers):
    session = runtime.InferenceSession(MODEL, providers=providers)
    return session.run(None, {"x": np.ones(1, np.float32)})[0] == -1

def is_loaded():
    return "onnxruntime_pybind11_state" in open("/proc/self/maps").read()
"""


def test_it_is_loaded_only_when_named_and_then_without_telemetry(tmp_path):
    script = """
os.environ.pop("ORT_DISABLE_TELEMETRY")
warnings.simplefilter("ignore")
from tests.support.cli import ortcore as command
assert "Used only when named" in command("devices").stdout
ortcore.get_device()
ortcore.get_ep_devices(include_emulated=True)
for providers in (
    ortcore.get_available_providers(),
    ortcore.get_all_providers(),
    ["TypoExecutionProvider", "CPUExecutionProvider"],
):
    assert negates(ortcore, providers)
assert not is_loaded()

assert negates(ortcore, [BRIDGE]) and is_loaded()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
import onnxruntime
assert onnxruntime.InferenceSession is not ortcore.InferenceSession
assert negates(onnxruntime, None) and negates(ortcore, [BRIDGE])
alive_at_exit = ortcore.InferenceSession(MODEL, providers=[BRIDGE])
"""
    printed(python(PRELUDE + script, folder=tmp_path))


def test_it_works_where_the_name_onnxruntime_is_the_stand_in(tmp_path):
    script = """
import onnxruntime
import onnxruntime.capi.onnxruntime_pybind11_state as state
assert negates(onnxruntime, [BRIDGE]) and is_loaded()
assert negates(onnxruntime, ["AzureExecutionProvider"])
assert sys.modules[state.__name__] is state and state.SessionOptions is ortcore.SessionOptions
assert onnxruntime.register_execution_provider_library.__module__ == "ortcore"
"""
    (tmp_path / "script.py").write_text(PRELUDE + script)
    printed(ortcore_process("exec", tmp_path / "script.py", PYTHONPATH=ROOT))


def test_without_onnxruntime_each_entry_point_says_what_to_install(tmp_path):
    script = """
from ortcore._compat import real_package
from tests.support.cli import refusal
real_package.folder = lambda: None
open("m.onnx", "wb").write(MODEL)

def message(action):
    try:
        action()
    except ortcore.errors.Unavailable as error:
        return str(error)

for text in (
    message(lambda: negates(ortcore, [BRIDGE])),
    message(lambda: negates(ortcore, ["TensorrtExecutionProvider"])),
    message(lambda: ortcore.register_execution_provider_library("acme", "m.onnx")),
    message(lambda: ortcore.SessionOptions().register_custom_ops_library("m.onnx")),
    refusal("bench", "m.onnx", "-p", "cpu", "-p", "onnxruntime"),
    refusal("diff", "m.onnx", "--against", "onnxruntime"),
):
    assert "pip install 'ortcore[onnxruntime]'" in text, text
assert negates(ortcore, None) and not is_loaded()
"""
    printed(python(PRELUDE + script, folder=tmp_path))


@pytest.mark.bridge
def test_a_forked_child_gets_an_error_and_can_drop_the_session(tmp_path):
    script = """
import gc
options = ortcore.SessionOptions(intra_op_num_threads=2)
session = ortcore.InferenceSession(MODEL, options, [BRIDGE])
feed = {"x": np.ones(1, np.float32)}
if (child := os.fork()) == 0:
    try:
        session.run(None, feed)
    except ortcore.OrtError as error:
        print("fork" in str(error), flush=True)
    del session
    gc.collect()
    os._exit(0)
print(os.waitpid(child, 0)[1], session.run(None, feed)[0])
"""
    assert printed(python(PRELUDE + script, folder=tmp_path)) == "True\n0 [-1.]"
