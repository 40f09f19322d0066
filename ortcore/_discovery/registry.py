"""The providers that a manager knows, and their devices."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ortcore._discovery.bridges import Bridges
from ortcore._discovery.registration import Registration, check_unused
from ortcore._discovery.validation import provider_fault
from ortcore._memory.device import DeviceState
from ortcore._spelling import closest
from ortcore.errors import Fail, InvalidArgument, Unavailable
from ortcore_providers import Backend, Device, Provider, TypeRule, import_atomically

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


class Registry:
    """The providers of one `SessionManager`."""

    def __init__(self) -> None:
        self.registrations: dict[str, Registration] = {}
        self.set_aside: list[SetAside] = []
        self._plain_host = Registration(_PlainHost(), None)
        self.bridges = Bridges(self.registrations, reserved=(CPU, REFERENCE))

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
        check_unused(name, devices)
        del self.registrations[name]
        for device in devices:
            device.retire()

    def usable(self, name: str) -> Registration:
        """Return a provider that has a device, or raise `Unavailable` with the reason."""
        message = f"{name!r} is not an installed provider."
        try:
            registration = self._find(name)
        except Unavailable as error:
            registration, message = None, f"{message} {error}"
        if registration:
            if registration.absence is not None:
                raise Unavailable(f"{name} has no device: {registration.absence.rstrip('.')}.")
            return registration
        for aside in self.set_aside:
            if aside.name == name:
                raise Unavailable(
                    f"{name}, of {aside.distribution}, was set aside: {aside.reason}."
                )
        stems = {_stem(known): known for known in self.registrations}
        if near := closest(_stem(name), stems, 1, 0.75):
            message += f" Did you mean {stems[near[0]]!r}?"
        message += f" Installed: {', '.join(self.registrations) or 'none'}."
        for aside in self.set_aside:
            message += f" {aside.name}, of {aside.distribution}, was set aside: {aside.reason}."
        raise Unavailable(message)

    def listed(self) -> list[Registration]:
        """Return the providers that may be used without being named."""
        return [entry for entry in list(self.registrations.values()) if entry.provider.listed]

    def devices(self) -> list[DeviceState]:
        """Return every device, best first. This asks every listed provider for its devices."""
        found = [device for entry in self.listed() for device in entry.devices]
        return sorted(found, key=_rank)

    def real_devices(self) -> list[DeviceState]:
        """Return the devices that are not emulated, best first."""
        return [state for state in self.devices() if not state.device.emulated]

    def type_rules(self) -> dict[str, TypeRule]:
        """Return all providers' rules. If two describe one operator, the first registered wins."""
        rules: dict[str, TypeRule] = {}
        for entry in reversed(list(self.registrations.values())):
            rules.update(entry.type_rules())
        return rules

    def session_type_rules(
        self, names: Iterable[str], libraries: tuple[str, ...]
    ) -> Mapping[str, TypeRule]:
        """Add to `type_rules` what a session's operator libraries and bridged providers know."""
        entries = [self.bridges.operator_libraries(libraries)] if libraries else []
        for name in names:
            with contextlib.suppress(Unavailable):  # Opening the provider reports this.
                if (entry := self._find(name)) and entry.is_bridged:
                    entries.append(entry)
        rules: list[Any] = [self.type_rules(), *(entry.type_rules() for entry in entries)]
        return ChainMap(*rules)

    @property
    def host(self) -> DeviceState:
        """The device whose memory holds what the core allocates on the host."""
        entry = self.registrations.get(CPU)
        if entry is None or not entry.devices or not entry.devices[0].is_host:
            entry = self._plain_host
        return entry.devices[0]

    def retire(self) -> None:
        for entry in [*self.registrations.values(), *self.bridges.unnamed(), self._plain_host]:
            for device in entry.known_devices:
                device.retire()

    def _find(self, name: str) -> Registration | None:
        """Return an installed provider, or else one that a bridge has."""
        if name in self.registrations or any(aside.name == name for aside in self.set_aside):
            return self.registrations.get(name)
        return self.bridges.find_provider(name)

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


class _PlainHost(Provider, Device):
    """Supplies host memory to a manager that has no CPU provider."""

    name = "the host"

    def devices(self) -> list[Device]:
        return [self]

    def open(self, options: Any) -> Backend:
        raise Fail("Host memory cannot run a model.")
