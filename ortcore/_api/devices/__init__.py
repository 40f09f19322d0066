"""Devices, their memories and their allocators, as scripts see them.

A session that is only fed arrays needs none of these names, so they are imported on first use.
"""

from typing import TYPE_CHECKING

from ortcore_providers._for_core import import_on_use

__all__ = [
    "OrtDevice",
    "OrtEpDevice",
    "OrtMemoryInfo",
    "default_registry",
    "described_device",
    "named_device",
]

if TYPE_CHECKING:
    from ortcore._api.devices.ep_device import OrtEpDevice
    from ortcore._api.devices.locating import default_registry, named_device
    from ortcore._api.devices.memory_info import OrtMemoryInfo
    from ortcore._api.devices.ort_device import OrtDevice, described_device
else:
    __getattr__ = import_on_use(__name__, "memory_info", "ep_device", "locating", "ort_device")
