"""The providers that a manager knows, and their devices."""

from __future__ import annotations

import difflib
import gc
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ortcore._discovery.validation import devices_fault, provider_fault
from ortcore._memory.device import DeviceState
from ortcore.errors import Fail, InvalidArgument, Unavailable
from ortcore_providers import Backend, Device, Provider, TypeRule, import_atomically
from ortcore_providers._for_core import Lock

# The two providers that sessions fall back on. The core knows nothing of them but their names.
CPU = "CPUExecutionProvider"
REFERENCE = "ReferenceExecutionProvider"


@dataclass(frozen=True, slots=True)
class SetAside:
    """A plugin, or one of its providers, that failed to load or broke the contract."""

    name: str
    """The provider's name, or else that of the plugin's entry point."""
    distribution: str
    """The installed package that it came from."""
    reason: str
    """Why it is not used."""


class Registration:
    """A provider that passed its checks. It is asked for its devices when they are first wanted."""

    def __init__(self, provider: Provider, distribution: str | None) -> None:
        self.provider = provider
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


class Registry:
    """The providers of one `SessionManager`."""

    def __init__(self) -> None:
        self.registrations: dict[str, Registration] = {}
        self.set_aside: list[SetAside] = []
        self._plain_host = Registration(_PlainHost(), None)

    def discover(self) -> None:
        # importlib.metadata would be a quarter of `import ortcore`, even with no model to open.
        import_atomically("ortcore._discovery.entry_points")
        from ortcore._discovery.entry_points import load_plugins

        for plugin in load_plugins():
            if plugin.fault:
                self.set_aside.append(SetAside(plugin.name, plugin.distribution, plugin.fault))
            for provider in plugin.providers:
                try:
                    name, fault = getattr(provider, "name", None), self._fault(provider)
                except Exception as error:
                    name, fault = None, f"inspecting it raised {type(error).__name__}: {error}"
                if fault is None:
                    self.registrations[provider.name] = Registration(provider, plugin.distribution)
                else:
                    name = name if isinstance(name, str) and name else plugin.name
                    self.set_aside.append(SetAside(name, plugin.distribution, fault))

    def register(self, provider: Provider) -> None:
        if fault := self._fault(provider):
            name = getattr(provider, "name", type(provider).__name__)
            raise InvalidArgument(f"Cannot register {name}: {fault}.")
        self.registrations[provider.name] = Registration(provider, None)

    def unregister(self, name: str) -> None:
        if name not in self.registrations:
            known = ", ".join(self.registrations) or "none"
            raise InvalidArgument(f"Cannot unregister {name!r}: the providers are {known}.")
        devices = self.registrations[name].known_devices
        if _users(devices):
            gc.collect()  # A user that only a reference cycle holds is not a live one.
        if users := _users(devices):
            raise Fail(f"Cannot unregister {name}: it is used by {', and by '.join(users)}.")
        del self.registrations[name]
        for device in devices:
            device.retire()

    def usable(self, name: str) -> Registration:
        """Return a provider that has a device, or raise `Unavailable` with the reason."""
        if registration := self.registrations.get(name):
            if registration.absence is not None:
                raise Unavailable(f"{name} has no device: {registration.absence.rstrip('.')}.")
            return registration
        for aside in self.set_aside:
            if aside.name == name:
                raise Unavailable(
                    f"{name}, of {aside.distribution}, was set aside: {aside.reason}."
                )
        message = f"{name!r} is not an installed provider."
        stems = {_stem(known): known for known in self.registrations}
        if near := difflib.get_close_matches(_stem(name), stems, 1, 0.75):
            message += f" Did you mean {stems[near[0]]!r}?"
        message += f" Installed: {', '.join(self.registrations) or 'none'}."
        for aside in self.set_aside:
            message += f" {aside.name}, of {aside.distribution}, was set aside: {aside.reason}."
        raise Unavailable(message)

    def devices(self) -> list[DeviceState]:
        """Return every device, best first. This asks every provider for its devices."""
        found = [device for entry in list(self.registrations.values()) for device in entry.devices]
        return sorted(found, key=_rank)

    def real_devices(self) -> list[DeviceState]:
        """Return the devices that are not emulated, best first."""
        return [state for state in self.devices() if not state.device.emulated]

    def type_rules(self) -> dict[str, TypeRule]:
        """Return all providers' rules. If two describe one operator, the first registered wins."""
        rules: dict[str, TypeRule] = {}
        for entry in reversed(self.registrations.values()):
            rules.update(entry.type_rules())
        return rules

    @property
    def host(self) -> DeviceState:
        """The device whose memory holds what the core allocates on the host."""
        entry = self.registrations.get(CPU)
        if entry is None or not entry.devices or not entry.devices[0].is_host:
            entry = self._plain_host
        return entry.devices[0]

    def retire(self) -> None:
        for entry in [*self.registrations.values(), self._plain_host]:
            for device in entry.known_devices:
                device.retire()

    def _fault(self, provider: Provider) -> str | None:
        if fault := provider_fault(provider):
            return fault
        if first := self.registrations.get(provider.name):
            holder = first.distribution or "a provider registered by hand"
            return f"the name {provider.name} is already taken by {holder}"
        return None


def _stem(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _rank(state: DeviceState) -> tuple[bool, bool, bool, bool]:
    name = state.provider.name
    return name == REFERENCE, state.device.emulated, name == CPU, state.is_host


def _users(devices: list[DeviceState]) -> list[str]:
    sessions = [session for device in devices for session in device.sessions.values()]
    values = [
        f"OrtValues, bindings or arrays that hold {nbytes} bytes of {memory}"
        for device in devices
        for memory in device.memories.values()
        if (nbytes := memory.stats().bytes_in_use)
    ]
    return list(dict.fromkeys(sessions)) or values


class _PlainHost(Provider, Device):
    """Supplies host memory to a manager that has no CPU provider."""

    name = "the host"

    def devices(self) -> list[Device]:
        return [self]

    def open(self, options: Any) -> Backend:
        raise Fail("Host memory cannot run a model.")
