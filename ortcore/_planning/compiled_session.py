"""Everything that a session holds on its devices, from opening them to closing them in order."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ortcore._discovery.registry import REFERENCE, Registry
from ortcore._loading import Model
from ortcore._loading.model import COMPILED_MARK, OUR_SOURCE, is_saved_program
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import PLACING_WEIGHTS, WeightPlacer, WeightSharing
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import Assigner
from ortcore._planning.compiling import CompileSettings
from ortcore._planning.expansions import Expansions
from ortcore._planning.float16_range import ALLOW_OVERFLOW
from ortcore._planning.plan import ControlStep, Plan
from ortcore._planning.planner import Planner
from ortcore.errors import DeviceLost, FallbackWarning, InvalidArgument, Unavailable
from ortcore_providers import Arena, Graph, Node, Value, uninterruptible
from ortcore_providers._for_core import finalizer


class DeviceChoice(NamedTuple):
    """A device to open, with its provider's typed options."""

    device: DeviceState
    options: Any


class CompiledSession:
    """A session's open backends and its plan. Call `open` for each, then `plan_model`.

    It is closed when it is dropped, if not before.
    """

    plan: Plan
    overridable: frozenset[Value]
    reasons: Mapping[Node, Mapping[str, str]]
    """For each node, the reason of each backend that declined it."""
    functions: Mapping[Node, Node]
    """For each node of a lowering or a function body, the model's node that it came from."""
    _devices: Sequence[DeviceState] = ()
    """The devices that it is attached to. There are none before `__init__` or after `close`."""

    def __init__(self, registry: Registry, description: str, pool_host: bool) -> None:
        self.host = registry.host
        self.backends: list[OpenBackend] = []
        self.fallback: OpenBackend | None = None
        """The reference provider, once a node has needed it."""
        self._opened: list[OpenBackend] = []
        """The backends to close, which include any that failed to open."""
        self._registry = registry
        self._description = description
        self._pool_host = pool_host
        self._no_reference: str | None = None
        self._token = object()
        self._failure: Exception | None = None
        self._attach(self.host)

    def open(self, choice: DeviceChoice) -> OpenBackend:
        self._attach(choice.device)
        pooled = self._pool_host or not choice.device.is_host
        backend = OpenBackend(choice.device, choice.options)
        self._opened.append(backend)
        backend.open(choice.options, pooled)
        self.backends.append(backend)
        return backend

    def plan_model(
        self,
        model: Model,
        settings: CompileSettings,
        no_reference: str | None,
        sharing: WeightSharing,
    ) -> None:
        """Plan a model. `no_reference` says why the reference provider may not be a fallback."""
        self._no_reference = no_reference
        if settings.config.get(ALLOW_OVERFLOW) == "1":
            for backend in self.backends:
                backend.checks_range = False
        assigner = self._assigner(self.backends, settings)
        assigner.range.defaults = model.defaults
        if COMPILED_MARK in model.metadata.custom_metadata_map:
            self._keep_from_compiling(model.graph, assigner)
        # A program must not keep its session alive.
        replan = functools.partial(CompiledSession._replan, weakref.proxy(self))
        settings = settings._replace(replan=replan)
        with PLACING_WEIGHTS, WeightPlacer(self.host, sharing) as placer:
            planner = Planner(assigner, settings, self.host, placer)
            self.plan = planner.plan(model.graph, model.defaults)
        self.overridable = frozenset(model.defaults)
        self.reasons, self.functions = assigner.reasons, {}
        if (expansions := assigner.expansions).parents:
            nodes = [node for step in self.plan.program_steps() for node in step.partition.walk()]
            steps = [step for plan in self.plan.walk() for step in plan.steps]
            nodes += [step.node for step in steps if isinstance(step, ControlStep)]
            self.functions = {n: expansions.origin(n) for n in nodes if n in expansions.parents}
        for node, notes in assigner.why_not_lowered.items():
            for name, note in notes.items():
                assigner.reasons[node][name] += f", and {note}"

    def _keep_from_compiling(self, graph: Graph, assigner: Assigner) -> None:
        """Offer a compiled model's providers only their programs. They may have no compiler."""
        sources = {node.attributes["source"] for node in graph.walk() if is_saved_program(node)}
        others = [node for node in graph.walk() if not is_saved_program(node)]
        for backend in self.backends:
            if OUR_SOURCE + backend.name in sources:
                assigner.give_back(backend, others, "it was left out when the model was compiled")

    def _assigner(self, backends: Sequence[OpenBackend], settings: CompileSettings) -> Assigner:
        return Assigner(
            list(backends),
            lambda: self._no_reference or self._open_fallback(),
            Expansions(settings.lowerings),
        )

    def _replan(
        self, declining: OpenBackend, partition: Graph, reason: str, settings: CompileSettings
    ) -> Plan:
        """Plan a partition that was declined during a run, on the backends that come later."""
        with PLACING_WEIGHTS, WeightPlacer(self.host, settings.sharing) as placer:
            assigner = self._assigner(self.backends[self.backends.index(declining) + 1 :], settings)
            assigner.give_back(declining, partition.nodes, reason)
            plan = Planner(assigner, settings, self.host, placer).plan(partition, {})
        if any(step.backend is self.fallback for step in plan.program_steps()):
            message = f"{REFERENCE}, which is slow, runs what {declining} declined {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return plan

    def arenas_named(self, names: str) -> list[Arena]:
        """Return the session's arenas for a list such as "cpu:0;gpu:1"."""
        arenas = {"cpu:0": [self.host.default.arena]}
        for backend in self.backends:
            identity = backend.device.identity
            for label in {identity.type.value, backend.device.label}:
                arenas.setdefault(f"{label}:{identity.device_id}", []).append(backend.arena)
        wanted = [name if ":" in name else f"{name}:0" for name in names.split(";") if name]
        if unknown := [name for name in wanted if name not in arenas]:
            raise InvalidArgument(
                f"Cannot shrink {unknown[0]!r}: the arenas are {', '.join(sorted(arenas))}."
            )
        return [arena for name in wanted for arena in arenas[name]]

    @uninterruptible
    def close(self) -> None:
        """Close programs, then backends, then give memory back. One failure stops no other step."""
        if not self._devices:
            return
        for device in self._devices:
            self._attempt(device, device.finish_deferred, "finishing a run")
        self._close_backends()
        self.backends, self._opened, self.fallback = [], [], None
        for name in ("plan", "overridable", "reasons", "functions"):
            vars(self).pop(name, None)
        for device in self._devices:
            self._attempt(device, functools.partial(device.detach, self._token), "freeing memory")
        self._devices = ()
        try:
            if self._failure is not None:
                raise self._failure
        finally:
            self._failure = None  # Its traceback holds this object.

    __del__ = finalizer(close)

    def _close_backends(self) -> None:
        for backend in reversed(self._opened):
            for program in reversed(list(backend.programs)):
                close = functools.partial(backend.close_program, program)
                self._attempt(backend.device, close, "closing a program")
        for backend in reversed(self._opened):
            self._attempt(backend.device, backend.close, "closing its backend")

    def _attempt(self, device: DeviceState, action: Callable[[], None], doing: str) -> None:
        try:
            _ignoring_loss(device, action, doing)
        except Exception as error:
            self._failure = self._failure or error

    def _attach(self, device: DeviceState) -> None:
        if device not in self._devices:
            self._devices = [*self._devices, device]
            device.attach(self._token, self._description)

    def _open_fallback(self) -> OpenBackend | str:
        if self.fallback is None:
            try:
                entry = self._registry.usable(REFERENCE)
            except Unavailable as error:
                return str(error)
            self.fallback = self.open(DeviceChoice(entry.devices[0], entry.provider.options()))
        return self.fallback


def _ignoring_loss(device: DeviceState, action: Callable[[], None], doing: str) -> None:
    """Call `action`, ignoring a lost device, which has nothing left to release."""
    try:
        action()
    except DeviceLost as error:
        device.wrap_error(error, doing)
    except Exception as error:
        device.reraise(error, doing)
