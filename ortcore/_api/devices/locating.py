"""Finds a device or a memory from any of the ways that scripts name one.

The `preferred` devices, which are a session's own, win over others that match. Other providers are
asked for their devices only when needed, so that no driver is started in vain.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ortcore._api.arguments import any_integer, instance_of, integer
from ortcore._api.devices.enums import OrtMemoryInfoDeviceType
from ortcore._api.devices.ep_device import memory_of_kind
from ortcore._api.devices.manager import SessionManager
from ortcore._api.devices.memory_info import OrtMemoryInfo, hardware_of
from ortcore._discovery.registry import Registry
from ortcore._memory.device import DeviceState, Memory
from ortcore.errors import InvalidArgument, Unavailable
from ortcore_providers import MemoryKind


def default_registry() -> Registry:
    return (SessionManager._default or SessionManager.default())._registry


def named_device(
    registry: Registry,
    name: str,
    device_id: int = 0,
    vendor_id: int = -1,
    preferred: Iterable[DeviceState] = (),
) -> DeviceState:
    """Find a device by its label, such as "cuda", or by its type, such as "gpu"."""
    name = instance_of(str, name, "device_type").lower()
    if name == "cpu":
        # There is one host, whatever its number, and PyTorch gives it none.
        any_integer(0 if device_id is None else device_id, "device_id")
        any_integer(vendor_id, "vendor_id")
        return registry.host
    device_id, vendor_id = integer(device_id, "device_id"), integer(vendor_id, "vendor_id", -1)
    preferred = list(preferred)
    for device in _candidates(registry, name, preferred):
        # A bare type, such as "gpu", asks for hardware: it finds no emulated device by itself.
        by_type = not device.device.emulated or vendor_id > 0 or device in preferred
        named = name == device.device.label.lower() or (
            by_type and name == device.identity.type.value
        )
        if named and (vendor_id <= 0 or vendor_id == device.identity.vendor_id):
            return _sibling(registry, device, device_id)
    wanted = repr(name) + (f" of vendor {vendor_id:#x}" if vendor_id > 0 else "")
    raise _absent(registry, name, f"There is no device {wanted}.")


def described_memory(
    registry: Registry | None, info: OrtMemoryInfo, preferred: Iterable[DeviceState] = ()
) -> Memory:
    """Find the memory that `info` describes. With no registry, it may be of any manager."""
    instance_of(OrtMemoryInfo, info, "memory_info")
    if info._kind is MemoryKind.READ_ONLY:
        raise InvalidArgument(
            f"{info!r} is for initializers only, which sessions place there themselves. Use the "
            "device's default or host-accessible memory."
        )
    device = info._device
    if device is None or (registry is not None and not _offers(registry, device)):
        device = _matching(registry or default_registry(), info, preferred)
    return memory_of_kind(device, info._kind)


def _offers(registry: Registry, device: DeviceState) -> bool:
    registration = registry.get(device.provider.name)
    return registration is not None and device in registration.known_devices


def _matching(
    registry: Registry, info: OrtMemoryInfo, preferred: Iterable[DeviceState]
) -> DeviceState:
    if info._hardware[:2] == (OrtMemoryInfoDeviceType.CPU, 0):
        return registry.host
    name = info.name.lower().removesuffix("pinned")
    first = None
    for device in _candidates(registry, name, preferred):
        if hardware_of(device) == info._hardware:
            if device.label.lower() == name:
                return device
            first = first or device
    if first is None:
        raise _absent(registry, name, f"No device has the memory {info!r}.")
    return first


def _candidates(
    registry: Registry, name: str, preferred: Iterable[DeviceState]
) -> Iterator[DeviceState]:
    yield from preferred
    for provider, registration in list(registry.registrations.items()):
        if provider.lower() == f"{name}executionprovider":
            yield from registration.devices
    yield from registry.devices()


def _sibling(registry: Registry, device: DeviceState, device_id: int) -> DeviceState:
    """Return another device of the same provider. Another provider's might be an emulated one."""
    siblings = registry.registrations[device.provider.name].devices
    for sibling in (device, *siblings):
        if sibling.identity.device_id == device_id:
            return sibling
    numbers = [sibling.identity.device_id for sibling in siblings]
    raise InvalidArgument(f"{device.provider.name} has no device {device_id}: it has {numbers}.")


def _absent(registry: Registry, name: str, message: str) -> Unavailable:
    for provider, registration in registry.registrations.items():
        if provider.lower() == f"{name}executionprovider" and registration.absence:
            message += f" {provider} has none: {registration.absence.rstrip('.')}."
    labels = [f"{device.label}:{device.identity.device_id}" for device in registry.devices()]
    return Unavailable(f"{message} The devices are {', '.join(dict.fromkeys(['cpu:0', *labels]))}.")
