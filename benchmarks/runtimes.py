"""The runtimes that are compared. Each is imported only in the process that measures it."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

Run = Callable[[dict[str, Any]], Sequence[Any]]
Load = Callable[[str, int], Run]  # From a model's path and a number of threads.


def import_runtime(module: str) -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module(module)


def open_session(module: str, path: str, threads: int) -> Any:
    """Load a model in ortcore or onnxruntime."""
    runtime = import_runtime(module)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Subnormals are slow on some processors, and no timing should depend on that.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    if module == "ortcore":
        options.add_session_config_entry("session.disable_reference_fallback", "1")
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def on_provider(path: str, provider: str, **settings: Any) -> Run:
    """Load a model in ortcore, on one provider with no fallback."""
    ortcore = import_runtime("ortcore")
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return partial(ortcore.InferenceSession(path, options, [(provider, settings)]).run, None)


def _with_session_api(module: str) -> Load:
    import_runtime(module)
    return lambda path, threads: partial(open_session(module, path, threads).run, None)


def _openvino() -> Load:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub, which sends nothing.
    import openvino

    def load(path: str, threads: int) -> Run:
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True).to_tuple()

    return load


# Each imports its runtime, and returns the function that loads a model.
RUNTIMES: dict[str, Callable[[], Load]] = {
    "ortcore": partial(_with_session_api, "ortcore"),
    "onnxruntime": partial(_with_session_api, "onnxruntime"),
    "openvino": _openvino,
}
