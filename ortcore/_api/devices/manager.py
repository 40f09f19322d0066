"""The session manager, and the default one behind the module-level functions."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ortcore._api import devices
from ortcore._api.arguments import flag, instance_of, library_path
from ortcore._discovery.registry import Registry, SetAside
from ortcore._lifetimes import on_collection
from ortcore_providers import Provider
from ortcore_providers._for_core import Lock

if TYPE_CHECKING:
    from ortcore._api.devices.ep_device import OrtEpDevice


class SessionManager:
    """A set of providers, with their devices, shared allocators and shared weights.

    Most programs never make one, and use `SessionManager.default()` without knowing. Pass your own
    as `InferenceSession(..., manager=manager)` to keep providers and statistics apart.
    """

    _default: SessionManager | None = None
    _default_lock = Lock()

    def __init__(self, *, discover: bool = True) -> None:
        """Create a manager. With `discover`, it loads every entry point in the group `ortcore`."""
        self._registry = Registry()
        on_collection(self, self._registry.retire)
        if flag(discover, "discover"):
            self._registry.discover()

    @staticmethod
    def default() -> SessionManager:
        """Return the process's own manager, which loads plugins when they are first needed."""
        with SessionManager._default_lock:
            if SessionManager._default is None:
                manager = SessionManager(discover=False)
                manager._registry.discover_lazily()
                SessionManager._default = manager
            return SessionManager._default

    @property
    def set_aside(self) -> tuple[SetAside, ...]:
        """The plugins that failed to load, each with its `name`, `distribution` and `reason`."""
        return tuple(self._registry.set_aside)

    def register(self, provider: Provider) -> None:
        """Add a provider, or raise `InvalidArgument` if it breaks the contract."""
        self._registry.register(provider)

    def unregister(self, name: str) -> None:
        """Remove a provider, or raise `Fail` if a live session or value uses it."""
        self._registry.unregister(instance_of(str, name, "name"))

    def register_execution_provider_library(self, name: str, path: str | os.PathLike[str]) -> None:
        """Add the providers of a native plugin library, which onnxruntime hosts.

        Their devices appear in `get_ep_devices` under the providers' own names. One that has the
        name of an installed provider takes its place until the library is unregistered.

        Args:
            name: Identifies the library in `unregister_execution_provider_library`.
            path: The library's file.

        Raises:
            Fail: `name` is taken, the library is missing or broken, or onnxruntime is missing.
        """
        self._registry.bridges.register_library(
            instance_of(str, name, "name"), library_path(path, "path")
        )

    def unregister_execution_provider_library(self, name: str) -> None:
        """Remove a library's providers, or raise `Fail` if a live session or value uses one."""
        self._registry.bridges.unregister_library(instance_of(str, name, "name"))

    def get_available_providers(self, *, include_emulated: bool = False) -> list[str]:
        """Return the names of the providers in `get_ep_devices`, best first."""
        found = self.get_ep_devices(include_emulated=include_emulated)
        return list(dict.fromkeys(device.ep_name for device in found))

    def get_ep_devices(self, *, include_emulated: bool = False) -> list[OrtEpDevice]:
        """Return every provider's devices, best first.

        Emulated ones are slower than the CPU, so they are left out unless asked for.
        """
        everything = flag(include_emulated, "include_emulated")
        states = self._registry.devices() if everything else self._registry.real_devices()
        return [devices.OrtEpDevice(state) for state in states]


def get_available_providers(*, include_emulated: bool = False) -> list[str]:
    """Return the names of the providers in `get_ep_devices`, best first."""
    return SessionManager.default().get_available_providers(include_emulated=include_emulated)


def get_ep_devices(*, include_emulated: bool = False) -> list[OrtEpDevice]:
    """Return every provider's devices, best first, without emulated ones unless asked for."""
    return SessionManager.default().get_ep_devices(include_emulated=include_emulated)


def register_execution_provider_library(name: str, path: str | os.PathLike[str]) -> None:
    """Add the providers of a native plugin library to the default `SessionManager`."""
    SessionManager.default().register_execution_provider_library(name, path)


def unregister_execution_provider_library(name: str) -> None:
    """Remove a library's providers, or raise `Fail` if a live session or value uses one."""
    SessionManager.default().unregister_execution_provider_library(name)
