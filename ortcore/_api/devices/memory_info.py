"""`OrtMemoryInfo`, a description of a memory.

It is a plain value, which needs no device to exist.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ortcore._api.arguments import any_integer, instance_of, integer
from ortcore._api.devices.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from ortcore._api.enumeration import member_of
from ortcore._memory.device import DeviceState, Memory
from ortcore.errors import InvalidArgument
from ortcore_providers import MemoryKind
from ortcore_providers._for_core import publish

_Type, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId

# The names that onnxruntime gives a meaning to.
_MEMORY_NAMES = {
    "Cpu": (_Type.CPU, _Vendor.NONE, OrtDeviceMemoryType.DEFAULT),
    "Cuda": (_Type.GPU, _Vendor.NVIDIA, OrtDeviceMemoryType.DEFAULT),
    "CudaPinned": (_Type.GPU, _Vendor.NVIDIA, OrtDeviceMemoryType.HOST_ACCESSIBLE),
}


def hardware_of(device: DeviceState) -> tuple[OrtMemoryInfoDeviceType, int, int]:
    identity = device.identity
    return _Type[identity.type.name], identity.vendor_id, identity.device_id


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OrtMemoryInfo:
    """Describes one memory. Two are equal if their device type, vendor, id and kind are."""

    name: str
    """The memory's name, such as "Cpu" or "CudaPinned"."""
    device_type: OrtMemoryInfoDeviceType
    """The kind of device."""
    device_vendor_id: int
    """The PCI id of the device's vendor."""
    device_id: int
    """The device's number."""
    device_mem_type: OrtDeviceMemoryType
    """Whether it is the device's default or host-accessible memory."""
    alignment: int
    """The alignment of its blocks in bytes, or 0 if that was not given."""
    allocator_type: OrtAllocatorType
    """Whether it is pooled, unpooled or read-only."""
    mem_type: OrtMemType
    """onnxruntime's older form of `device_mem_type`."""
    _device: DeviceState | None = None
    """The device itself, if this came from one."""

    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        """Describe the memory named "Cpu", "Cuda" or "CudaPinned". For others, use `create_v2`."""
        if instance_of(str, name, "name") not in _MEMORY_NAMES:
            raise InvalidArgument(
                f"{name!r} is not a known memory name: those are {', '.join(_MEMORY_NAMES)}. For "
                "another device, use OrtEpDevice.memory_info or OrtMemoryInfo.create_v2."
            )
        device_type, vendor_id, memory_type = _MEMORY_NAMES[name]
        device_id = any_integer(device_id, "device_id")
        device_id = 0 if device_type is _Type.CPU else device_id
        made = self.create_v2(
            name, device_type, vendor_id, device_id, memory_type, 0, allocator_type
        )
        vars(self).update(vars(made), mem_type=member_of(OrtMemType, mem_type, "mem_type"))

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        """Describe any memory. `name` only chooses between providers for the same hardware."""
        memory_type = member_of(OrtDeviceMemoryType, device_mem_type, "device_mem_type")
        shared = memory_type is OrtDeviceMemoryType.HOST_ACCESSIBLE
        info = object.__new__(OrtMemoryInfo)
        vars(info).update(
            name=instance_of(str, name, "name"),
            device_type=member_of(_Type, device_type, "device_type"),
            device_vendor_id=integer(vendor_id, "vendor_id"),
            device_id=integer(device_id, "device_id"),
            device_mem_type=memory_type,
            alignment=integer(alignment, "alignment"),
            allocator_type=member_of(OrtAllocatorType, allocator_type, "allocator_type"),
            mem_type=OrtMemType.CPU_OUTPUT if shared else OrtMemType.DEFAULT,
        )
        return info

    @staticmethod
    def _of(memory: Memory, kind: MemoryKind | None = None) -> OrtMemoryInfo:
        """Describe a memory, as of `kind` if it stands in for one that its device lacks."""
        kind = kind or memory.kind
        shared, sealed = kind is MemoryKind.HOST_ACCESSIBLE, kind is MemoryKind.READ_ONLY
        label = memory.device.label
        name = label.capitalize() + "Pinned" * shared
        info = OrtMemoryInfo.create_v2(
            name if name in _MEMORY_NAMES else "Cpu" if label == "cpu" else label,
            *hardware_of(memory.device),
            OrtDeviceMemoryType.HOST_ACCESSIBLE if shared else OrtDeviceMemoryType.DEFAULT,
            memory.allocator.alignment,
            OrtAllocatorType["ORT_READ_ONLY_ALLOCATOR" if sealed else "ORT_ARENA_ALLOCATOR"],
        )
        vars(info)["_device"] = memory.device
        return info

    @property
    def _hardware(self) -> tuple[OrtMemoryInfoDeviceType, int, int]:
        return self.device_type, self.device_vendor_id, self.device_id

    @property
    def _kind(self) -> MemoryKind:
        if self.allocator_type is OrtAllocatorType.ORT_READ_ONLY_ALLOCATOR:
            return MemoryKind.READ_ONLY
        return MemoryKind[self.device_mem_type.name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OrtMemoryInfo):
            return NotImplemented
        return (self._hardware, self._kind) == (other._hardware, other._kind)

    def __hash__(self) -> int:
        return hash((self._hardware, self._kind))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_device": None}

    def __repr__(self) -> str:
        return (
            f"<OrtMemoryInfo {self.name!r}: {self._kind.value.replace('_', '-')} memory of "
            f"{self.device_type.name} {self.device_id}, vendor {self.device_vendor_id:#x}>"
        )


publish("ortcore", [OrtMemoryInfo])
