"""The classes and functions that `ortcore` exports. The rarer ones are imported on first use."""

from typing import TYPE_CHECKING

from ortcore._api.devices.environment import get_device
from ortcore._api.devices.manager import (
    SessionManager,
    get_available_providers,
    get_ep_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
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
from ortcore._discovery.registry import SetAside
from ortcore._loading import ModelMetadata
from ortcore._memory.counting import AllocatorStats, TransferCount, count_transfers
from ortcore.errors import OrtError
from ortcore_providers._for_core import import_on_use

if TYPE_CHECKING:
    from ortcore._api.devices.allocators import (
        OrtArenaCfg,
        create_and_register_allocator,
        create_and_register_allocator_v2,
    )
    from ortcore._api.devices.enums import (
        ArenaExtendStrategy,
        OrtAllocatorType,
        OrtDeviceMemoryType,
        OrtDeviceVendorId,
        OrtHardwareDeviceType,
        OrtMemoryInfoDeviceType,
        OrtMemType,
        OrtSparseFormat,
    )
    from ortcore._api.devices.ep_device import OrtEpDevice, OrtHardwareDevice, OrtSyncStream
    from ortcore._api.devices.memory_info import OrtMemoryInfo
    from ortcore._api.devices.ort_device import OrtDevice
    from ortcore._api.session.assignment import OrtEpAssignedNode, OrtEpAssignedSubgraph
    from ortcore._api.session.binding import IOBinding
    from ortcore._api.values.external import OrtExternalAllocation
    from ortcore._api.values.sparse import SparseCsrView, SparseIndexView, SparseTensor
    from ortcore._api.values.value import OrtValue
    from ortcore._api.values.value_lists import OrtValueVector, copy_tensors
else:
    __getattr__ = import_on_use(
        __name__,
        "devices.enums",
        "values.value",
        "devices.memory_info",
        "devices.ep_device",
        "devices.ort_device",
        "values.sparse",
        "values.external",
        "values.value_lists",
        "session.binding",
        "devices.allocators",
        "session.assignment",
    )

__all__ = [
    "AllocatorStats",
    "ArenaExtendStrategy",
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
    "SetAside",
    "SparseCsrView",
    "SparseIndexView",
    "SparseTensor",
    "TransferCount",
    "copy_tensors",
    "count_transfers",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "unregister_execution_provider_library",
]
