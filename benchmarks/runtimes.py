"""The runtimes that are compared. Each is imported only in the process that measures it."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Run = Callable[[dict[str, Any]], Sequence[Any]]
Load = Callable[[str, int], Run]  # From a model's path and a number of threads.


def _with_session_api(module: str, config: dict[str, str]) -> Load:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = importlib.import_module(module)

    def load(path: str, threads: int) -> Run:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # Subnormals are slow on some processors, and no timing should depend on that.
        for key, value in {"session.set_denormal_as_zero": "1", **config}.items():
            options.add_session_config_entry(key, value)
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return partial(session.run, None)

    return load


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
    "ortcore": partial(_with_session_api, "ortcore", {"session.disable_reference_fallback": "1"}),
    "onnxruntime": partial(_with_session_api, "onnxruntime", {}),
    "openvino": _openvino,
}
