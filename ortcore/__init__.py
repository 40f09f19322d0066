"""An ONNX inference runtime in which every device is a plugin."""

import typing as _typing

from ortcore import errors
from ortcore._api.devices.allocators import (
    OrtArenaCfg,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from ortcore._api.devices.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    OrtSparseFormat,
)
from ortcore._api.devices.environment import get_device
from ortcore._api.devices.ep_device import OrtEpDevice, OrtHardwareDevice, OrtSyncStream
from ortcore._api.devices.manager import SessionManager, get_available_providers, get_ep_devices
from ortcore._api.devices.memory_info import OrtDevice, OrtMemoryInfo
from ortcore._api.session.assignment import OrtEpAssignedNode, OrtEpAssignedSubgraph
from ortcore._api.session.binding import IOBinding
from ortcore._api.session.inference_session import InferenceSession
from ortcore._api.session.logs import (
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ortcore._api.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from ortcore._api.session.signature import NodeArg
from ortcore._api.values.external import OrtExternalAllocation
from ortcore._api.values.sparse import SparseTensor
from ortcore._api.values.value import OrtValue
from ortcore._api.values.value_lists import OrtValueVector, copy_tensors
from ortcore._compat.standing_in import install_as_onnxruntime
from ortcore._loading import ModelMetadata
from ortcore._memory.counting import count_transfers
from ortcore.errors import OrtError

__version__ = "0.1.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtError",
    "OrtExecutionProviderDevicePolicy",
    "OrtExternalAllocation",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSparseFormat",
    "OrtSyncStream",
    "OrtValue",
    "OrtValueVector",
    "RunOptions",
    "SessionManager",
    "SessionOptions",
    "SparseTensor",
    "copy_tensors",
    "count_transfers",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "errors",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "install_as_onnxruntime",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        """Serve the rest of onnxruntime's names, to `import ortcore as onnxruntime`."""
        if not name.startswith("_"):
            from ortcore._compat.modules import module

            if name in (names := vars(module("onnxruntime"))):
                return names[name]
        raise AttributeError(f"module 'ortcore' has no attribute {name!r}")
