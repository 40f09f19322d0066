"""`OrtDevice`, onnxruntime's name for a device's default memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ortcore._api.arguments import any_integer, instance_of, integer
from ortcore._api.devices.enums import (
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfoDeviceType,
)
from ortcore._api.devices.locating import default_registry, named_device
from ortcore._api.devices.memory_info import hardware_of
from ortcore._discovery.registry import Registry
from ortcore._memory.device import DeviceState
from ortcore_providers._for_core import publish

_Type, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId

# The device names that onnxruntime knows.
_DEVICE_NAMES = {
    "cpu": (_Type.CPU, _Vendor.NONE),
    "cuda": (_Type.GPU, _Vendor.NVIDIA),
    "dml": (_Type.GPU, _Vendor.MICROSOFT),
    "cann": (_Type.NPU, _Vendor.HUAWEI),
    "webgpu": (_Type.GPU, _Vendor.NONE),
    "gpu": (_Type.GPU, _Vendor.NONE),
    "npu": (_Type.NPU, _Vendor.NONE),
}


@dataclass(frozen=True, repr=False)
class OrtDevice:
    """A device by name and number, standing for its default memory. Make one with `make`."""

    _name: str = field(compare=False)
    _type: OrtMemoryInfoDeviceType
    _vendor_id: int
    _id: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """Describe a device by a name such as "cuda", or by an installed device's label."""
        name = instance_of(str, ort_device_name, "ort_device_name").lower()
        if name == "cpu":  # PyTorch numbers the host -1.
            device_id = max(any_integer(device_id, "device_id"), 0)
        device_id, vendor_id = integer(device_id, "device_id"), integer(vendor_id, "vendor_id", -1)
        if name not in _DEVICE_NAMES:
            device = named_device(default_registry(), name, device_id, vendor_id)
            return OrtDevice(name, *hardware_of(device))
        device_type, usual_vendor = _DEVICE_NAMES[name]
        return OrtDevice(name, device_type, usual_vendor if vendor_id < 0 else vendor_id, device_id)

    def device_id(self) -> int:
        """Return the device's number."""
        return self._id

    def device_type(self) -> int:
        """Return its kind, as a number from `OrtMemoryInfoDeviceType`."""
        return int(self._type)

    def device_vendor_id(self) -> int:
        """Return the PCI id of its vendor."""
        return int(self._vendor_id)

    def device_mem_type(self) -> int:
        """Return the number of `OrtDeviceMemoryType.DEFAULT`."""
        return int(OrtDeviceMemoryType.DEFAULT)

    def __repr__(self) -> str:
        return f"<OrtDevice {self._name}:{self._id}, vendor {self._vendor_id:#x}>"


def described_device(
    registry: Registry, device: OrtDevice, preferred: Iterable[DeviceState] = ()
) -> DeviceState:
    instance_of(OrtDevice, device, "ort_device")
    return named_device(registry, device._name, device._id, device._vendor_id, preferred)


publish("ortcore", [OrtDevice])
