"""Checks what a plugin offers against the contract. Each check returns the fault, or None."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ortcore._discovery.options import schema_fault
from ortcore_providers import (
    CONTRACT_VERSION,
    Allocator,
    Backend,
    Device,
    DeviceIdentity,
    DeviceType,
    Graph,
    MemoryKind,
    Program,
    Provider,
)

_MAX_TOLERANCE = 0.1  # A dozen roundings of bfloat16.


def role_fault(thing: object, role: type) -> str | None:
    """Say why `thing` does not implement `role`, one of the contract's base classes."""
    wanted = f"ortcore_providers.{role.__name__}"
    if isinstance(thing, type):
        return f"the class {thing.__name__} was given, where an instance of it is expected"
    for method in sorted(getattr(role, "__abstractmethods__", ())):
        if not callable(getattr(thing, method, None)):
            return f"{type(thing).__name__} lacks the method {method}() of {wanted}"
    if not isinstance(thing, role):
        return f"{type(thing).__name__} does not derive from {wanted}"
    return None


def provider_fault(provider: Provider) -> str | None:
    version = getattr(provider, "contract_version", None)
    if version is not None and version != CONTRACT_VERSION:
        return (
            f"it was written for contract version {version!r}, but this ortcore has version "
            f"{CONTRACT_VERSION}; install releases of the two that match"
        )
    if fault := role_fault(provider, Provider):
        return fault
    if version is None:
        return f"it does not state its contract version; add contract_version = {CONTRACT_VERSION}"
    name = getattr(provider, "name", None)
    if not isinstance(name, str) or not name:
        return f"its name is {name!r}, where text such as 'AcmeExecutionProvider' is expected"
    return schema_fault(provider.options)


def tolerance_fault(backend: Backend) -> str | None:
    if 0 <= backend.tolerance <= _MAX_TOLERANCE:
        return None
    return (
        f"its backend's tolerance is {backend.tolerance!r}, but must be from 0 to "
        f"{_MAX_TOLERANCE}, or wrong results would pass"
    )


def aliases_fault(program: Program, partition: Graph) -> str | None:
    outputs, inputs = range(len(partition.outputs)), range(len(partition.inputs))
    if isinstance(program.aliases, Mapping) and all(
        output in outputs and source in inputs for output, source in program.aliases.items()
    ):
        return None
    return (
        f"its program's aliases are {program.aliases!r:.200}, but must map positions among its "
        f"{len(outputs)} outputs to positions among its {len(inputs)} inputs"
    )


def devices_fault(devices: Sequence[Device]) -> str | None:
    if not isinstance(devices, list | tuple):
        return f"devices() returned {devices!r}, not a list"
    for device in devices:
        if fault := role_fault(device, Device) or _device_fault(device):
            return fault
    numbers = [device.identity.device_id for device in devices]
    if len(set(numbers)) < len(numbers):
        return f"its devices have the ids {numbers}, which must all differ"
    return None


def _device_fault(device: Device) -> str | None:
    identity = device.identity
    if not isinstance(identity, DeviceIdentity) or not isinstance(identity.type, DeviceType):
        return f"a device's identity is {identity!r}, not a DeviceIdentity with a DeviceType"
    for owner, name, wanted in (
        (identity, "vendor_id", int),
        (identity, "device_id", int),
        (device, "name", str),
        (device, "label", str),
        (device, "emulated", bool),
        (device, "survives_fork", bool),
        (device, "exclusive", bool),
        (device, "float16_range", bool),
    ):
        if not isinstance(given := getattr(owner, name), wanted):
            return f"a device's {name} is {given!r}, where {wanted.__name__} is expected"
    if not isinstance(device.allocators, Mapping):
        return f"a device's allocators are {device.allocators!r}, not a dict by MemoryKind"
    for kind, allocator in device.allocators.items():
        if not isinstance(kind, MemoryKind):
            return f"a device has an allocator for {kind!r}, which is not a MemoryKind"
        if fault := role_fault(allocator, Allocator):
            return fault
        alignment = allocator.alignment
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            return f"its {kind.value} allocator's alignment is {alignment!r}, not a power of two"
    return None
