"""An ONNX inference runtime in which every device is a plugin."""

from ortcore import errors
from ortcore._api.devices import OrtEpDevice
from ortcore._api.manager import SessionManager, get_available_providers, get_ep_devices
from ortcore._memory.counting import count_transfers
from ortcore.errors import OrtError

__all__ = [
    "OrtEpDevice",
    "OrtError",
    "SessionManager",
    "count_transfers",
    "errors",
    "get_available_providers",
    "get_ep_devices",
]
