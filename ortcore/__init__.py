"""An ONNX inference runtime in which every device is a plugin."""

from ortcore import errors
from ortcore._api.devices import OrtEpDevice
from ortcore._api.manager import SessionManager, get_available_providers, get_ep_devices
from ortcore._api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from ortcore._api.session import InferenceSession
from ortcore._api.signature import NodeArg
from ortcore._loading import ModelMetadata
from ortcore._memory.counting import count_transfers
from ortcore.errors import OrtError

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtEpDevice",
    "OrtError",
    "OrtExecutionProviderDevicePolicy",
    "RunOptions",
    "SessionManager",
    "SessionOptions",
    "count_transfers",
    "errors",
    "get_available_providers",
    "get_ep_devices",
]
