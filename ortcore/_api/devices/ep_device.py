"""Devices and their streams, as scripts see them."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field

from ortcore._api.devices.enums import (
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtHardwareDeviceType,
)
from ortcore._api.devices.memory_info import OrtMemoryInfo
from ortcore._api.enumeration import member_of
from ortcore._discovery.options import option_names
from ortcore._lifetimes import on_collection
from ortcore._memory.counting import AllocatorStats
from ortcore._memory.device import DeviceState, Memory
from ortcore.errors import DeviceLost, Fail, InvalidArgument
from ortcore_providers import MemoryKind, Stream
from ortcore_providers._for_core import Lock, publish


@dataclass(frozen=True, slots=True)
class OrtHardwareDevice:
    """The hardware behind an `OrtEpDevice`. Several providers may offer the same one."""

    type: OrtHardwareDeviceType
    """Whether it is a CPU, a GPU or an NPU."""
    vendor_id: int
    """The PCI id of its vendor."""
    vendor: str = field(compare=False)
    """The name of its vendor."""
    device_id: int
    """Its number among the provider's devices."""
    metadata: dict[str, str] = field(compare=False)
    """Its `name`, if the provider gives one."""


class OrtSyncStream:
    """A queue of work on one device, for `copy_tensors` and for other frameworks."""

    def __init__(self, device: DeviceState, stream: Stream) -> None:
        self._device = device
        self._stream = stream
        self._exclusive = Lock()
        on_collection(self, functools.partial(_close, device, [stream]))

    def get_handle(self) -> int:
        """Return the driver's handle for the stream, valid for as long as this object lives."""
        return self._stream.handle

    def __repr__(self) -> str:
        return f"<OrtSyncStream on {self._device}>"


class OrtEpDevice:
    """One device of one provider, from `get_ep_devices`."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state

    @property
    def ep_name(self) -> str:
        """The provider's name, such as "CUDAExecutionProvider"."""
        return self._state.provider.name

    @property
    def ep_vendor(self) -> str:
        """The provider's vendor."""
        return self._state.provider.vendor

    @property
    def ep_metadata(self) -> dict[str, str]:
        """The device's `label`, for `device_type=` arguments, and whether it is `emulated`."""
        return {"label": self._state.label, "emulated": str(int(self._state.device.emulated))}

    @property
    def ep_options(self) -> dict[str, str]:
        """The provider options that select this device."""
        if "device_id" not in option_names(self._state.provider):
            return {}
        return {"device_id": str(self._state.identity.device_id)}

    @property
    def device(self) -> OrtHardwareDevice:
        """The hardware behind it."""
        identity, name = self._state.identity, self._state.device.name
        makers = {int(maker): maker.name for maker in OrtDeviceVendorId if maker}
        return OrtHardwareDevice(
            OrtHardwareDeviceType[identity.type.name],
            identity.vendor_id,
            makers.get(identity.vendor_id, self.ep_vendor),
            identity.device_id,
            {"name": name} if name else {},
        )

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        """Describe one of the device's memories, or raise if it has none of that type."""
        kind = MemoryKind[member_of(OrtDeviceMemoryType, memory_type, "memory_type").name]
        return OrtMemoryInfo._of(memory_of_kind(self._state, kind), kind)

    def create_sync_stream(self) -> OrtSyncStream:
        """Return a new stream, or raise if the device does not queue its work."""
        with self._state.calling("creating a stream"):
            stream = self._state.device.create_stream()
        if stream is None:
            raise Fail(f"{self._state} has no streams: its work is complete when a call returns.")
        return OrtSyncStream(self._state, stream)

    def allocator_stats(self) -> dict[str, AllocatorStats]:
        """Return each allocator's use over all sessions. One that the device lacks shows zeros."""
        memories = self._state.memories
        return {
            kind.value: memories[kind].stats() if kind in memories else AllocatorStats()
            for kind in MemoryKind
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrtEpDevice) and other._state is self._state

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return f"<OrtEpDevice {self._state}>"


def memory_of_kind(device: DeviceState, kind: MemoryKind) -> Memory:
    """Return a device's memory. For a host device, the default memory serves as any kind."""
    if memory := device.memories.get(kind):
        return memory
    if device.is_host:
        return device.default
    raise InvalidArgument(
        f"{device} has no {kind.value.replace('_', '-')} memory. Use its default memory, which is "
        "copied to and from the host."
    )


def _close(device: DeviceState, still_open: list[Stream]) -> None:
    """Close a stream. It leaves the list first, so that a restart cannot close it twice."""
    if still_open and not device.left_in_parent:
        with contextlib.suppress(DeviceLost):
            try:
                still_open[0].synchronize()
            except Exception:
                still_open.pop().close()
                raise
            still_open.pop().close()


publish("ortcore", [OrtEpDevice, OrtHardwareDevice, OrtSyncStream])
