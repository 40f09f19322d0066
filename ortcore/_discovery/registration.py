"""A registry's record of one provider, with its devices."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Mapping
from typing import Any

from ortcore._discovery.validation import devices_fault
from ortcore._memory.device import DeviceState
from ortcore.errors import Fail, Unavailable
from ortcore_providers import Bridge, Provider, TypeRule
from ortcore_providers._for_core import Lock


class Registration:
    """A provider that passed its checks. It is asked for its devices when they are first wanted."""

    def __init__(self, provider: Provider, distribution: str | None, bridged: bool = False) -> None:
        self.provider = provider
        self.is_bridged = bridged or isinstance(provider, Bridge)
        """Whether it is a bridge or came from one."""
        self.distribution = distribution
        """The package that it came from, or None if it was registered by hand."""
        self.known_devices: list[DeviceState] = []
        self._absence: str | None = None
        self._lock = Lock()

    @property
    def devices(self) -> list[DeviceState]:
        with self._lock:
            if not self.known_devices and self._absence is None:
                self._absence = self._find_devices()
        return self.known_devices

    @property
    def absence(self) -> str | None:
        """Why there is no device, if there is none."""
        return None if self.devices else self._absence

    def find_device(self, options: Any) -> DeviceState | None:
        """Return the device that the options name, if any. It is listed from then on."""
        if (device := self.provider.find_device(options)) is None:
            return None
        if fault := devices_fault([device]):
            raise Unavailable(f"{self.provider.name} cannot use the device that it found: {fault}.")
        with self._lock:
            if not any(state.device is device for state in self.devices):
                self.known_devices = [*self.devices, DeviceState(self.provider, device)]
        return next(state for state in self.devices if state.device is device)

    def type_rules(self) -> Mapping[str, TypeRule]:
        """Return the provider's rules. Every load asks every provider, so an error only warns."""
        try:
            return self.provider.type_rules()
        except Exception as error:
            message = f"{self.provider.name} raised {type(error).__name__} in type_rules(): {error}"
            warnings.warn(message, stacklevel=2)
            return {}

    def _find_devices(self) -> str | None:
        try:
            devices = self.provider.devices()
            if fault := devices_fault(devices):
                return fault
        except Unavailable as error:
            return str(error)
        except (Exception, SystemExit) as error:
            return f"devices() raised {type(error).__name__}: {error}"
        self.known_devices = [DeviceState(self.provider, device) for device in devices]
        return None if devices else "it found no device"


def check_unused(subject: str, devices: list[DeviceState]) -> None:
    """Raise `Fail` if a live session or value keeps `subject` from being unregistered."""
    if _users(devices):
        gc.collect()  # A user that only a reference cycle holds is not a live one.
    if users := _users(devices):
        raise Fail(f"Cannot unregister {subject}: it is used by {', and by '.join(users)}.")


def _users(devices: list[DeviceState]) -> list[str]:
    sessions = [session for device in devices for session in device.sessions.values()]
    values = [
        f"OrtValues, bindings or arrays that hold {nbytes} bytes of {memory}"
        for device in devices
        for memory in device.memories.values()
        if (nbytes := memory.stats().bytes_in_use)
    ]
    return list(dict.fromkeys(sessions)) or values
