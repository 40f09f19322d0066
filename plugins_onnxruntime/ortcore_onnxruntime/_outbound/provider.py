"""A provider as onnxruntime sees it: its devices and their memories, and sessions on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ortcore
from ortcore.errors import InvalidArgument
from ortcore_onnxruntime._outbound import PREFIX, core
from ortcore_onnxruntime._outbound.operators import export_operators
from ortcore_onnxruntime._outbound.session import Session
from ortcore_providers import Arena, MemoryKind

# onnxruntime does not tell a plugin the session's own setting, so it is an option of each provider.
_THREADS = "intra_op_num_threads"

# These releases number the fused nodes of each graph from zero, and then refuse equal names.
_NAMES_COLLIDE = ("1.24.0", "1.24.1", "1.24.2", "1.24.3")


class ExportedMemory(NamedTuple):
    name: str
    kind: str
    device_type: str
    vendor_id: int
    device_id: int
    has_addresses: bool
    arena: Arena
    record: core.Memory


class ExportedDevice(NamedTuple):
    type: str
    vendor_id: int
    device_id: int
    metadata: dict[str, str]
    memories: list[ExportedMemory]


class ExportedProvider:
    """What the library's factory is made from. `name` is the provider's name in onnxruntime."""

    version = ortcore.__version__

    def __init__(self, name: str, host_version: str) -> None:
        self._names_collide = host_version in _NAMES_COLLIDE
        self._registry = registry = core.default_registry()
        entry = registry.usable(
            name if name in registry.registrations else name.removeprefix(PREFIX)
        )
        self._provider = entry.provider
        self.name = name
        self.vendor = entry.provider.vendor
        self.devices = [_export_device(name, device) for device in entry.devices]
        self.vendor_id = self.devices[0].vendor_id
        self.operators = export_operators(entry.type_rules())
        self.copy = functools.partial(core.copy_tensor, registry.host)

    def open(self, devices: Sequence[Mapping[str, str]], config: dict[str, str]) -> Session:
        """Start a session, given the metadata of the chosen devices and its config entries."""
        try:
            options, threads = self._options(devices, config)
            description = f"a session of onnxruntime's on {self.name}"
            device = core.OpenDevice(self._registry, self._provider.name, options, description)
        except Exception as error:
            # onnxruntime's Python class catches this error, unless enable_fallback is off.
            core.warn(f"{self.name} cannot start, so onnxruntime may use its CPU instead: {error}")
            raise
        own = {f"{each.domain}.{each.op_type}" for each in self.operators}
        return Session(self.name, self._registry, device, threads, config, self._names_collide, own)

    def _options(
        self, devices: Sequence[Mapping[str, str]], config: Mapping[str, str]
    ) -> tuple[dict[str, str], int]:
        """Return the provider's own options, and the number of threads."""
        prefix = f"ep.{self.name.lower()}."
        options = {k.removeprefix(prefix): v for k, v in config.items() if k.startswith(prefix)}
        numbers = [device["device_id"] for device in devices]
        if len(numbers) != 1:
            raise InvalidArgument(f"A session uses one device of {self.name}, not {len(numbers)}.")
        if options.setdefault("device_id", numbers[0]) != numbers[0]:
            raise InvalidArgument(
                f"The option device_id is {options['device_id']}, but onnxruntime chose device "
                f"{numbers[0]}. Choose with SessionOptions.add_provider_for_devices."
            )
        is_own = _THREADS in {field.name for field in dataclasses.fields(self._provider.options)}
        threads = options.get(_THREADS, "0") if is_own else options.pop(_THREADS, "0")
        if not threads.isdecimal():
            raise InvalidArgument(f"The option {_THREADS} is {threads!r}, but must be 0 or more.")
        return options, int(threads)


def _export_device(name: str, state: core.DeviceState) -> ExportedDevice:
    identity = state.identity
    place = identity.type.value, identity.vendor_id, identity.device_id
    metadata = {
        "device_id": str(identity.device_id),
        "name": state.device.name,
        "emulated": str(int(state.device.emulated)),
    }
    # A device that computes in host memory takes onnxruntime's CPU tensors as they are. And
    # onnxruntime follows pointers to host-accessible memory, so that is of no use without them.
    memories = [
        ExportedMemory(
            f"{name} {kind.value}", kind.value, *place, each.has_addresses, each.arena, each
        )
        for kind, each in state.memories.items()
        if not state.is_host and (kind is not MemoryKind.HOST_ACCESSIBLE or each.has_addresses)
    ]
    return ExportedDevice(*place, metadata, memories)
