"""Finds and loads the provider under test. Its devices last as long as the process."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ortcore._api.session.options import Request
from ortcore._api.session.selection import resolve
from ortcore._discovery.registry import CPU, REFERENCE, Registry
from ortcore.errors import InvalidArgument, Unavailable
from ortcore.testing._allocation_tracker import AllocationTracker


class ProviderUnderTest:
    """The provider that is being checked, with its device and options."""

    def __init__(self, target: str, settings: Mapping[str, str]) -> None:
        """`target` is a provider's name, a native library's path, or the place of an attribute.

        That is `module:attribute` or `file.py:attribute`. The attribute is a provider or a
        library's path, or something that returns one of them when it is called.
        """
        registry = Registry()
        registry.discover()
        is_library = re.search(r"\.so(\.\d+)*$", target) or ("/" in target and ":" not in target)
        provider: Any = target if is_library else _load(target) if ":" in target else None
        if isinstance(provider, str | os.PathLike):
            self.name: str = _register_library(os.path.abspath(provider), registry)
        elif ":" in target:
            registry.registrations.pop(getattr(provider, "name", ""), None)
            registry.register(provider)
            self.name = provider.name
        else:
            self.name = _full_name(target, registry)
        self.settings = dict(settings)
        choice = resolve(registry, Request(self.name, self.settings))
        self.provider = choice.device.provider
        self.device = choice.device.device
        self.options = choice.options
        self.providers = [
            (entry.provider, [state.device for state in entry.devices])
            for name, entry in registry.registrations.items()
            if name in (self.name, CPU, REFERENCE)
        ]
        """This provider, and the CPU and reference providers that run what it declines."""
        self.devices = [state.device for state in registry.registrations[self.name].devices]
        self.tracker = AllocationTracker(self.devices)
        self.cache: dict[object, Any] = {}
        """A cache of what cases have found out about the provider."""


def _register_library(path: str, registry: Registry) -> str:
    """Return the name of a native library's first provider."""
    # Some libraries give their provider the name that they are registered under.
    if not (names := registry.bridges.register_library("CheckedExecutionProvider", path)):
        raise Unavailable(f"The library {path!r} loads, but it found no device.")
    return names[0]


def _full_name(name: str, registry: Registry) -> str:
    known = [*registry.registrations, *(aside.name for aside in registry.set_aside)]
    short = {each.lower().removesuffix("executionprovider"): each for each in reversed(known)}
    return name if name in known else short.get(name.lower(), name)


def _load(target: str) -> Any:
    place, _, attribute = target.rpartition(":")
    try:
        names = vars(_run_file(place) if place.endswith(".py") else importlib.import_module(place))
        if attribute in names:
            found = names[attribute]
            return found() if callable(found) else found
    except Exception as error:
        raise InvalidArgument(f"Cannot load {target}: {type(error).__name__}: {error}") from error
    raise InvalidArgument(f"Cannot load {target}: {place} has no {attribute!r}.")


def _run_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("provider_under_test", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
