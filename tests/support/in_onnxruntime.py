"""Opening stock onnxruntime's sessions on ortcore's providers."""

import contextlib
import gc
import json
import tempfile

import onnx
import onnx.parser
import onnxruntime

import ortcore
import ortcore_onnxruntime

CPU = "OrtcoreCPUExecutionProvider"
SIMULATED = "SimulatedExecutionProvider"
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def parse(graph, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{graph}'
    )


@contextlib.contextmanager
def registered(name, provider=None):
    """Register the library under `name`, and `provider` with ortcore if it is not installed."""
    with contextlib.ExitStack() as stack:
        if provider is not None:
            ortcore.SessionManager.default().register(provider)
            stack.callback(ortcore.SessionManager.default().unregister, provider.name)
        onnxruntime.register_execution_provider_library(
            name, ortcore_onnxruntime.get_library_path()
        )
        stack.callback(onnxruntime.unregister_execution_provider_library, name)
        stack.callback(gc.collect)
        yield name


def devices(name):
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def open_session(model, name, settings=None, *, options=None, device=0, alone=False):
    """With `alone`, onnxruntime refuses the model unless the provider takes every node."""
    options = options or onnxruntime.SessionOptions()
    if name is not None:
        options.add_provider_for_devices([devices(name)[device]], settings or {})
    if alone:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)


def on_its_own_cpu(model, feed):
    """Return what onnxruntime computes without us."""
    return open_session(model, None).run(None, feed)


def run_profiled(model, name, feed, settings=None, options=None):
    """Return the outputs, the number of our kernels that ran, and the operators of its own."""
    with tempfile.TemporaryDirectory() as folder:
        options = options or onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = open_session(model, name, settings, options=options)
        outputs = session.run(None, feed)
        with open(session.end_profiling(), encoding="utf-8") as file:
            kernels = [each["args"] for each in json.load(file) if "provider" in each["args"]]
    kernels = [each for each in kernels if not each["op_name"].startswith("Memcpy")]
    others = [each["op_name"] for each in kernels if each["provider"] != name]
    return outputs, len(kernels) - len(others), sorted(others)
