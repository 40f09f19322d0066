"""The providers that bridges add to a registry: another runtime's, and native libraries'."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from ortcore._discovery.registration import Registration, check_unused
from ortcore._discovery.validation import provider_fault
from ortcore.errors import Fail, Unavailable
from ortcore_providers import Bridge, Provider
from ortcore_providers._for_core import Lock

_Answer = TypeVar("_Answer")


class _Library(NamedTuple):
    """A registered provider library."""

    bridge: Bridge
    entries: dict[str, Registration]
    hidden: dict[str, Registration]
    """The installed providers whose names its own have taken."""


class Bridges:
    """Asks the bridges among a registry's providers, and adds what they return to it."""

    def __init__(self, registrations: dict[str, Registration], reserved: Collection[str]) -> None:
        """No library may take one of the `reserved` names."""
        self._registrations = registrations
        self._reserved = reserved
        self._libraries: dict[str, _Library] = {}
        self._operator_libraries: dict[tuple[str, ...], Registration] = {}
        self._lock = Lock()

    def find_provider(self, name: str) -> Registration | None:
        """Register and return another runtime's provider, if a bridge has one of this name."""
        for bridge in self._bridges():
            if provider := bridge.find_provider(name):
                return self._registrations.setdefault(name, self._entry(bridge, provider))
        return None

    def register_library(self, name: str, path: str) -> list[str]:
        """Add the providers of a native library, and return their names."""
        with self._lock:
            if name in self._libraries:
                raise Fail(f"Cannot register {path!r}: there is already a library named {name!r}.")
            bridge, providers = self._ask(path, lambda each: each.load_provider_library(name, path))
            taken = set(self._reserved).union(*(each.entries for each in self._libraries.values()))
            for provider in providers:
                fault = "that name is taken" if provider.name in taken else provider_fault(provider)
                if fault:
                    bridge.unload_provider_library(name)
                    raise Fail(f"Cannot register {provider.name}, of {path!r}: {fault}.")
            entries = {provider.name: self._entry(bridge, provider) for provider in providers}
            hidden = {key: each for key, each in self._registrations.items() if key in entries}
            self._libraries[name] = _Library(bridge, entries, hidden)
            self._registrations.update(entries)
            return list(entries)

    def unregister_library(self, name: str) -> None:
        with self._lock:
            if (library := self._libraries.get(name)) is None:
                known = ", ".join(map(repr, self._libraries)) or "none"
                raise Fail(f"Cannot unregister {name!r}: the registered libraries are {known}.")
            devices = [each for entry in library.entries.values() for each in entry.known_devices]
            check_unused(f"the library {name!r}", devices)
            library.bridge.unload_provider_library(name)
            del self._libraries[name]
            self._registrations.update(library.hidden)
            for key, entry in library.entries.items():
                if self._registrations.get(key) is entry:
                    del self._registrations[key]
            for device in devices:
                device.retire()

    def operator_libraries(self, paths: tuple[str, ...]) -> Registration:
        """Return the provider of these libraries' operators. It has no name in the registry."""
        with self._lock:
            if paths not in self._operator_libraries:
                answer = self._ask(paths[-1], lambda each: each.load_operator_libraries(paths))
                self._operator_libraries[paths] = self._entry(*answer)
            return self._operator_libraries[paths]

    def unnamed(self) -> list[Registration]:
        """Return the providers that are kept here because the registry has no name for them."""
        hidden = [entry for each in self._libraries.values() for entry in each.hidden.values()]
        return [*self._operator_libraries.values(), *hidden]

    def _bridges(self) -> list[Bridge]:
        providers = [entry.provider for entry in list(self._registrations.values())]
        return [provider for provider in providers if isinstance(provider, Bridge)]

    def _entry(self, bridge: Bridge, provider: Provider) -> Registration:
        return Registration(provider, self._registrations[bridge.name].distribution, bridged=True)

    def _ask(self, path: str, load: Callable[[Bridge], _Answer | None]) -> tuple[Bridge, _Answer]:
        """Return the first bridge that can load a library, with its answer."""
        reasons = []
        for bridge in self._bridges():
            try:
                if (answer := load(bridge)) is not None:
                    return bridge, answer
            except Unavailable as error:
                reasons.append(str(error))
        reason = " ".join(reasons) or "No provider of this SessionManager hosts native libraries."
        raise Unavailable(f"Cannot load the library {path!r}: {reason}")
