"""The providers that a manager knows, and their devices."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ortcore._discovery.bridges import Bridges
from ortcore._discovery.distributions import EntryPoint, entry_points, own_entry_point, version
from ortcore._discovery.entry_points import Plugin, load_plugins
from ortcore._discovery.registration import Registration, check_unused
from ortcore._discovery.validation import provider_fault
from ortcore._memory.device import DeviceState
from ortcore._spelling import closest
from ortcore.errors import Fail, InvalidArgument, Unavailable
from ortcore_providers import Backend, Device, Provider, TypeRule, uninterruptible
from ortcore_providers._for_core import Lock

# The two providers that sessions fall back on. The core knows nothing of them but their names.
CPU = "CPUExecutionProvider"
REFERENCE = "ReferenceExecutionProvider"
_CPU_ENTRY_POINT = "cpu"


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
        self._registrations: dict[str, Registration] = {}
        self._plain_host = Registration(_PlainHost(), None)
        self._bridges = Bridges(self._registrations, reserved=(CPU, REFERENCE))
        # What was set aside of each plugin that has been loaded, by its distribution and name.
        self._loaded: dict[tuple[str, str], list[SetAside]] = {}
        self._is_complete = True
        self._discovering = Lock()

    def discover(self) -> None:
        """Load every plugin that is installed."""
        with self._discovering:
            self._load(entry_points())
            self._is_complete = True

    def discover_lazily(self) -> None:
        """Load the CPU's plugin now, and the others when anything but the CPU is asked for."""
        self._is_complete = False
        self._load(filter(None, [own_entry_point(_CPU_ENTRY_POINT)]))

    @property
    def registrations(self) -> dict[str, Registration]:
        return self.complete()._registrations

    @property
    def set_aside(self) -> list[SetAside]:
        return [aside for each in list(self.complete()._loaded.values()) for aside in each]

    @property
    def bridges(self) -> Bridges:
        return self.complete()._bridges

    def get(self, name: str) -> Registration | None:
        """Return a provider, without loading further plugins if it is known already."""
        return self._registrations.get(name) or self.registrations.get(name)

    def release(self, name: str) -> str | None:
        """Return the version of the distribution that a provider came from, if any."""
        return version(entry.distribution) if (entry := self.get(name)) else None

    def complete(self) -> Registry:
        """Load the plugins that `discover_lazily` has left."""
        if not self._is_complete:
            self.discover()
        return self

    def _load(self, entries: Iterable[EntryPoint]) -> None:
        """Register the providers of the entry points that have not been loaded yet."""
        for plugin in load_plugins(each for each in entries if each[:2] not in self._loaded):
            # A plugin that lists the providers during its import has been tried once already. That
            # attempt stands, unless it came too early to find the hook.
            earlier = self._loaded.get((plugin.distribution, plugin.name))
            if earlier is not None and all(aside.name != plugin.name for aside in earlier):
                continue
            added: dict[str, Registration] = {}
            faults = [(plugin.name, plugin.fault)] if plugin.fault else []
            for provider in plugin.providers:
                try:
                    name = getattr(provider, "name", None)
                    fault = _fault(provider, self._registrations | added)
                except Exception as error:
                    name, fault = None, f"inspecting it raised {type(error).__name__}: {error}"
                if fault is None:
                    added[provider.name] = Registration(provider, plugin.distribution)
                else:
                    faults.append((name if isinstance(name, str) and name else plugin.name, fault))
            self._commit(plugin, added, [SetAside(n, plugin.distribution, f) for n, f in faults])

    @uninterruptible
    def _commit(
        self, plugin: Plugin, added: dict[str, Registration], aside: list[SetAside]
    ) -> None:
        self._registrations.update(added)
        self._loaded[plugin.distribution, plugin.name] = aside

    def register(self, provider: Provider) -> None:
        if fault := _fault(provider, self.registrations):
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
        entry = self.get(CPU)
        if entry is None or not entry.devices or not entry.devices[0].is_host:
            entry = self._plain_host
        return entry.devices[0]

    def retire(self) -> None:
        for entry in [*self._registrations.values(), *self._bridges.unnamed(), self._plain_host]:
            for device in entry.known_devices:
                device.retire()

    def _find(self, name: str) -> Registration | None:
        """Return an installed provider, or else one that a bridge has."""
        if (entry := self.get(name)) or any(aside.name == name for aside in self.set_aside):
            return entry
        return self.bridges.find_provider(name)


def _fault(provider: Provider, others: Mapping[str, Registration]) -> str | None:
    if fault := provider_fault(provider):
        return fault
    if first := others.get(provider.name):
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
