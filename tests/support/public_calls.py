"""A right call of each public function and method that takes arguments."""

from types import SimpleNamespace

import numpy as np

import ortcore
from ortcore import (
    InferenceSession,
    ModelCompiler,
    OrtAllocatorType,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtExternalAllocation,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    OrtValue,
    OrtValueVector,
    RunOptions,
    SessionManager,
    SessionOptions,
    SparseTensor,
    backend,
)
from tests.support.memories import DEFAULT, simulated_info
from tests.support.models import node, ramp, unary
from tests.support.providers import CPU, TOY, Toy, manager_with

ARENA = OrtAllocatorType.ORT_ARENA_ALLOCATOR


def things():
    """What the calls are made on, and given."""
    proto, x, device = unary("Neg"), ramp(2), OrtDevice.make("cpu", 0)
    session, value = InferenceSession(proto), OrtValue.ortvalue_from_numpy(x)
    binding, options, run_options = session.io_binding(), SessionOptions(), RunOptions()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    options.add_session_config_entry("key", "1")
    run_options.add_run_config_entry("key", "1")
    info = OrtMemoryInfo("Cpu", ARENA, 0, OrtMemType.DEFAULT)
    allocation = OrtExternalAllocation(info, [2], np.float32, x.ctypes.data, x.nbytes, x)
    sparse = SparseTensor.sparse_coo_from_numpy([3], x, np.array([0, 2]), device)
    cpu = next(each for each in ortcore.get_ep_devices() if each.ep_name == CPU)
    return SimpleNamespace(**locals())


def _layout(t):
    return np.float32, [2], t.x.ctypes.data


# Each gives the object that a method is called on, or None, and then the positional arguments.
CALLS = {
    "IOBinding": lambda t: (None, t.session),
    "IOBinding.bind_cpu_input": lambda t: (t.binding, "x", t.x),
    "IOBinding.bind_external_input": lambda t: (t.binding, "x", t.allocation),
    "IOBinding.bind_external_output": lambda t: (t.binding, "y", t.allocation),
    "IOBinding.bind_input": lambda t: (t.binding, "x", "cpu", 0, *_layout(t)),
    "IOBinding.bind_ortvalue_input": lambda t: (t.binding, "x", t.value),
    "IOBinding.bind_ortvalue_output": lambda t: (t.binding, "y", t.value),
    "IOBinding.bind_output": lambda t: (t.binding, "y", "cpu", 0, *_layout(t)),
    "InferenceSession": lambda t: (None, t.proto, t.options, [CPU], [{}]),
    "InferenceSession.create_ortvalue_from_shape_and_type": lambda t: (
        (t.session, [2], np.float32, "cpu")
    ),
    "InferenceSession.explain": lambda t: (t.session, {"x": [2]}),
    "InferenceSession.release_captured_graph": lambda t: (t.session,),
    "InferenceSession.run": lambda t: (t.session, ["y"], {"x": t.x}),
    "InferenceSession.run_async": lambda t: (t.session, ["y"], {"x": t.x}, lambda *_: None, 0),
    "InferenceSession.run_with_iobinding": lambda t: (t.session, t.binding),
    "InferenceSession.run_with_ort_values": lambda t: (t.session, ["y"], {"x": t.value}),
    "InferenceSession.run_with_ortvaluevector": lambda t: (
        (t.session, None, ["x"], [t.value], ["y"], [], [t.device])
    ),
    "InferenceSession.set_providers": lambda t: (t.session, [CPU], [{}]),
    "InferenceSession.set_tuning_results": lambda t: (t.session, []),
    "ModelCompiler": lambda t: (None, t.options, t.proto),
    "ModelCompiler.compile_to_file": lambda t: (ModelCompiler(t.options, t.proto), "out.onnx"),
    "ModelCompiler.compile_to_stream": lambda t: (ModelCompiler(t.options, t.proto), len),
    "ModelCompiler.set_ep_context_binary_information": lambda t: (
        (ModelCompiler(t.options, t.proto), ".", "out")
    ),
    "OrtArenaCfg": lambda t: (None,),
    "OrtDevice.make": lambda t: (None, "cpu", 0),
    "OrtEpDevice.memory_info": lambda t: (t.cpu, DEFAULT),
    "OrtExternalAllocation": lambda t: (None, t.info, [2], np.float32, t.x.ctypes.data, 8),
    "OrtMemoryInfo": lambda t: (None, "Cpu", ARENA, 0, OrtMemType.DEFAULT),
    "OrtMemoryInfo.create_v2": lambda t: (
        (None, "Cpu", OrtMemoryInfoDeviceType.CPU, 0, 0, OrtDeviceMemoryType.DEFAULT, 0, ARENA)
    ),
    "OrtValue.__array__": lambda t: (t.value,),
    "OrtValue.__dlpack__": lambda t: (t.value,),
    "OrtValue.from_dlpack": lambda t: (None, t.x),
    "OrtValue.ort_value_from_sparse_tensor": lambda t: (None, t.sparse),
    "OrtValue.ortvalue_from_numpy": lambda t: (None, t.x),
    "OrtValue.ortvalue_from_numpy_with_onnx_type": lambda t: (None, t.x, 6),
    "OrtValue.ortvalue_from_sequence": lambda t: (None, [t.x]),
    "OrtValue.ortvalue_from_shape_and_type": lambda t: (None, [2], np.float32),
    "OrtValue.update_inplace": lambda t: (t.value, t.x),
    "OrtValueVector.dlpack_at": lambda t: (OrtValueVector([t.value]), 0),
    "OrtValueVector.element_type_at": lambda t: (OrtValueVector([t.value]), 0),
    "OrtValueVector.push_back": lambda t: (OrtValueVector(), t.x),
    "OrtValueVector.reserve": lambda t: (OrtValueVector(), 1),
    "OrtValueVector.to_dlpacks": lambda t: (OrtValueVector([t.value]),),
    "RunOptions.add_run_config_entry": lambda t: (t.run_options, "key", "1"),
    "RunOptions.get_run_config_entry": lambda t: (t.run_options, "key"),
    "SessionManager": lambda t: (None,),
    "SessionManager.get_available_providers": lambda t: (SessionManager.default(),),
    "SessionManager.get_ep_devices": lambda t: (SessionManager.default(),),
    "SessionManager.register": lambda t: (SessionManager(discover=False), Toy()),
    "SessionManager.unregister": lambda t: (manager_with(Toy()), TOY),
    "SessionOptions": lambda t: (None,),
    "SessionOptions.add_external_initializers": lambda t: (SessionOptions(), ["w"], [t.value]),
    "SessionOptions.add_external_initializers_from_files_in_memory": lambda t: (
        (SessionOptions(), ["w.bin"], [b"1234"], [4])
    ),
    "SessionOptions.add_free_dimension_override_by_denotation": lambda t: (t.options, "BATCH", 1),
    "SessionOptions.add_free_dimension_override_by_name": lambda t: (t.options, "n", 1),
    "SessionOptions.add_initializer": lambda t: (SessionOptions(), "w", t.value),
    "SessionOptions.add_provider": lambda t: (t.options, CPU),
    "SessionOptions.add_provider_for_devices": lambda t: (t.options, [t.cpu]),
    "SessionOptions.add_session_config_entry": lambda t: (t.options, "key", "1"),
    "SessionOptions.get_session_config_entry": lambda t: (t.options, "key"),
    "SessionOptions.set_load_cancellation_flag": lambda t: (t.options, False),
    "SessionOptions.set_provider_selection_policy": lambda t: (t.options, 0),
    "SessionOptions.set_provider_selection_policy_delegate": lambda t: (t.options, print),
    "SparseTensor.blocksparse_from_numpy": lambda t: (
        (None, [1, 2], ramp(1, 1, 2), [[0], [0]], t.device)
    ),
    "SparseTensor.sparse_coo_from_numpy": lambda t: (None, [3], t.x, [0, 2], t.device),
    "SparseTensor.sparse_csr_from_numpy": lambda t: (None, [1, 2], t.x, [0, 1], [0, 2], t.device),
    "SparseTensor.to_cuda": lambda t: (t.sparse, OrtDevice.make("simulated", 0)),
    "SparseTensor.to_device": lambda t: (t.sparse, t.device),
    "copy_tensors": lambda t: (None, [t.value], [t.value]),
    "create_and_register_allocator": lambda t: (None, simulated_info()),
    "create_and_register_allocator_v2": lambda t: (None, CPU, t.info, {}),
    "get_available_providers": lambda t: (None,),
    "get_ep_devices": lambda t: (None,),
    "set_default_logger_callback": lambda t: (None, None),
    "set_default_logger_severity": lambda t: (None, 2),
    "set_default_logger_verbosity": lambda t: (None, 0),
    "backend.BackendRep": lambda t: (None, t.session),
    "backend.BackendRep.run": lambda t: (backend.prepare(t.session), [t.x]),
    "backend.is_compatible": lambda t: (None, t.proto),
    "backend.prepare": lambda t: (None, t.proto),
    "backend.run_model": lambda t: (None, t.proto, [t.x]),
    "backend.run_node": lambda t: (None, node("Neg", ["x"], ["y"]), [t.x]),
    "backend.supports_device": lambda t: (None, "CPU"),
    "testing.assert_no_allocations": lambda t: (None,),
    "testing.assert_no_leaks": lambda t: (None,),
    "testing.assert_runs_on": lambda t: (None, t.session, CPU),
}
