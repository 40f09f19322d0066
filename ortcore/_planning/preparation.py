"""All that a session holds on its devices, from opening them to closing them in order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ortcore._discovery.registry import REFERENCE, Registry
from ortcore._loading import Model
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import Sharing, Slabs
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import Assigner
from ortcore._planning.compiling import CompileSettings
from ortcore._planning.plan import Plan
from ortcore._planning.planner import Planner
from ortcore.errors import DeviceLost, InvalidArgument, Unavailable
from ortcore_providers import Arena, Node, Program, Value


class Choice(NamedTuple):
    device: DeviceState
    options: Any


class Preparation:
    """Open the backends, then `plan_model`. Call `close` whether or not those succeed."""

    plan: Plan
    overridable: frozenset[Value]
    reasons: Mapping[Node, Mapping[str, str]]
    functions: Mapping[Node, Node]
    """These two are the `Assigner`'s records."""

    def __init__(self, registry: Registry, description: str, pool_host: bool) -> None:
        self.host = registry.host
        self.backends: list[OpenBackend] = []
        self.fallback: OpenBackend | None = None
        """The reference provider, once a node has needed it."""
        self._registry = registry
        self._description = description
        self._pool_host = pool_host
        self._token = object()
        self._devices: list[DeviceState] = []
        self._programs: dict[Program, OpenBackend] = {}
        self._attach(self.host)

    def open(self, choice: Choice) -> OpenBackend:
        self._attach(choice.device)
        pooled = self._pool_host or not choice.device.is_host
        self.backends.append(OpenBackend(choice.device, choice.options, pooled))
        return self.backends[-1]

    def plan_model(
        self, model: Model, settings: CompileSettings, no_reference: str | None, sharing: Sharing
    ) -> None:
        """`no_reference` says why the reference provider may not take what is left over."""
        assigner = Assigner(list(self.backends), lambda: no_reference or self._open_fallback())
        with Slabs(self.host, sharing) as slabs:
            planner = Planner(assigner, settings, self.host, slabs)
            self._programs = planner.programs
            self.plan = planner.plan(model.graph, model.defaults)
        self.overridable = frozenset(model.defaults)
        self.reasons, self.functions = assigner.reasons, assigner.functions

    def arenas_named(self, names: str) -> list[Arena]:
        """Return the session's arenas for a list such as "cpu:0;gpu:1"."""
        arenas: dict[str, list[Arena]] = {"cpu:0": [self.host.default.arena]} if names else {}
        for backend in self.backends if names else ():
            identity = backend.device.identity
            for label in {identity.type.value, backend.device.label}:
                arenas.setdefault(f"{label}:{identity.device_id}", []).append(backend.arena)
        wanted = [name if ":" in name else f"{name}:0" for name in names.split(";") if name]
        if unknown := [name for name in wanted if name not in arenas]:
            raise InvalidArgument(
                f"Cannot shrink {unknown[0]!r}: the arenas are {', '.join(sorted(arenas))}."
            )
        return [arena for name in wanted for arena in arenas[name]]

    def close(self) -> None:
        """Close programs, then backends, then give memory back. One failure stops no other step."""
        with contextlib.ExitStack() as later:  # It calls these last to first.
            for device in self._devices:
                later.callback(device.detach, self._token)
            later.callback(vars(self).clear)
            for backend in self.backends:
                later.callback(_quietly, backend.device, backend.close, "closing its backend")
            later.callback(self._close_programs)
            for device in self._devices:
                later.callback(_quietly, device, device.settle, "finishing a run")

    def _close_programs(self) -> None:
        with contextlib.ExitStack() as later:
            for program, backend in self._programs.items():
                if not backend.device.orphaned:
                    later.callback(_quietly, backend.device, program.close, "closing a program")

    def _attach(self, device: DeviceState) -> None:
        if device not in self._devices:
            self._devices.append(device)
            device.attach(self._token, self._description)

    def _open_fallback(self) -> OpenBackend | str:
        if self.fallback is None:
            try:
                entry = self._registry.usable(REFERENCE)
            except Unavailable as error:
                return str(error)
            self.fallback = self.open(Choice(entry.devices[0], entry.provider.options()))
        return self.fallback


def _quietly(device: DeviceState, action: Callable[[], None], doing: str) -> None:
    """A lost device has nothing left to release, so its loss is no failure here."""
    try:
        action()
    except DeviceLost as error:
        device.blame(error, doing)
    except Exception as error:
        device.reraise(error, doing)
