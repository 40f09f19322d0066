"""Writes what users of a release may have stored: pickles and a cache folder.

Run it once for each release, with that release's Python: `python make.py FOLDER`. The folder
0.1.0 comes from commit 2e7007b. `test_stored.py` compares each pickle with the same object, made
by the same function on today's code.
"""

import enum
import os
import pickle
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser

import ortcore
import ortcore.backend
import ortcore_providers as providers
from ortcore import errors

SIMULATED = "SimulatedExecutionProvider"
WEIGHT = np.arange(4096, dtype=np.float32) % 7  # 16 KiB, the least that gets a cache entry.
MODEL_PATH = "/proc/self/cwd/add.onnx"  # A pickle holds an absolute path. This one can move.


def add(weight):
    """y = x + w."""
    text = '<ir_version: 10, opset_import: ["": 21]> add (float[n] x) => (float[n] y)'
    model = onnx.parser.parse_model(text + "{ y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model.SerializeToString()


def cached_session(provider):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", "cache")
    return ortcore.InferenceSession("add.onnx", options, [provider])


def session_options():
    options = ortcore.SessionOptions(logid="mine", intra_op_num_threads=1)
    options.graph_optimization_level = ortcore.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("key", "value")
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", ortcore.OrtValue.ortvalue_from_numpy(-WEIGHT[:3]))
    options.add_provider(SIMULATED, {"device_id": 1})
    return options


def run_options():
    options = ortcore.RunOptions()
    options.logid, options.terminate = "mine", True
    options.add_run_config_entry("key", "value")
    return options


def predictor(model):
    ray = types.SimpleNamespace(is_initialized=lambda: False)
    with mock.patch.dict(sys.modules, ray=ray):
        import ortcore.ray as module
    sys.modules[module.__name__] = module
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", "")
    return module.Predictor(model, inputs={"x": "column"}, sess_options=options)


def runnables():
    small = add(WEIGHT[:3])
    labelled = ortcore.InferenceSession(small, providers=[(SIMULATED, {"device_id": 1})])
    labelled.label = "mine"
    return {
        "session_from_bytes": labelled,
        "session_from_file": ortcore.InferenceSession(MODEL_PATH),
        "session_with_options": ortcore.InferenceSession(small, session_options()),
        "session_options": session_options(),
        "run_options": run_options(),
        "backend_rep": ortcore.backend.prepare(small),
        "predictor": predictor(small),
    }


def enumerations():
    found = [getattr(module, name) for module in (ortcore, providers) for name in module.__all__]
    kinds = [each for each in found if isinstance(each, enum.EnumType)]
    return {kind.__name__: list(kind) for kind in kinds}


def exceptions():
    found = {name: getattr(errors, name)("the cause") for name in errors.__all__}
    try:
        ortcore.OrtValue.ortvalue_from_numpy(np.array(["text"])).__dlpack__(copy=True)
    except BufferError as error:
        found["NotShareable"] = type(error)("the cause")
    return found


def records():
    manager = ortcore.SessionManager()
    session = ortcore.InferenceSession(add(WEIGHT[:3]), providers=[SIMULATED], manager=manager)
    (device,) = session.get_input_epdevices()
    with ortcore.count_transfers() as count:
        session.run(None, {"x": WEIGHT[:3]})
    host = ortcore.OrtDevice.make("cpu", 0)
    info = device.memory_info(ortcore.OrtDeviceMemoryType.DEFAULT)
    values, one = np.ones(1, np.float32), np.array([1])
    coo = ortcore.SparseTensor.sparse_coo_from_numpy([2], values, one, host)
    csr = ortcore.SparseTensor.sparse_csr_from_numpy([1, 2], values, one, np.array([0, 1]), host)
    tensor_type = providers.TensorType(providers.ElementType.FLOAT, (2, "n"))
    strategy = ortcore.capi._pybind_state.ArenaExtendStrategy
    return {
        "node_args": session.get_inputs(),
        "metadata": session.get_modelmeta(),
        "explanation": session.explain({"x": [3]}),
        "assignment": session.get_provider_graph_assignment_info(),
        "hardware": device.device,
        "allocator_stats": device.allocator_stats()["read_only"],
        "transfer_count": count,
        "memory_info": info,
        "device": host,
        "arena_cfg": ortcore.OrtArenaCfg(1 << 20, 1),
        "arena_strategy": strategy.kSameAsRequested,
        "external_allocation": ortcore.OrtExternalAllocation(info, [2], np.float32, 64, 8),
        "value_vector": ortcore.OrtValueVector(),
        "sparse_views": [coo.as_coo_view(), csr.as_csrc_view()],
        "value_types": [
            providers.OptionalType(providers.SequenceType(tensor_type)),
            providers.MapType(providers.ElementType.INT64, tensor_type),
            providers.SparseType(providers.ElementType.FLOAT),
        ],
        "identity": providers.DeviceIdentity(providers.DeviceType.GPU, 1, 2),
        "arena_config": providers.ArenaConfig(limit=1024),
    }


def everything():
    """Call in a folder that has add.onnx."""
    return {
        **runnables(),
        "enumerations": enumerations(),
        "exceptions": exceptions(),
        "records": records(),
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Path("add.onnx").write_bytes(add(WEIGHT))
    for provider in ("CPUExecutionProvider", SIMULATED):
        cached_session(provider)
    for name, thing in everything().items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(thing))
