"""Asks a backend to compile or load a partition, and places the weights that it requests."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ortcore._discovery.validation import aliases_fault, role_fault
from ortcore._loading.model import is_saved_program
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import Pack, WeightPlacer, WeightSharing
from ortcore._planning.backends import OpenBackend
from ortcore._planning.plan import PlacedWeight, Plan, describe
from ortcore.errors import Cancelled, DeviceLost, EPFail, Fail, OrtError, OutOfMemory
from ortcore_providers import (
    Buffer,
    CompileContext,
    Constant,
    Declined,
    DiskCache,
    ElementType,
    Graph,
    Program,
    Tensor,
    Value,
    import_atomically,
)

NO_COMPILING = "session.disable_model_compile"


class CompileSettings(NamedTuple):
    threads: int
    optimize: bool
    config: Mapping[str, str]
    check_cancelled: Callable[[], None] | None = None
    """Raises if the caller no longer wants the session."""
    sharing: WeightSharing | None = None
    """The cache to keep programs in, and the weights' digests for their keys."""
    replan: Callable[[OpenBackend, Graph, Declined, CompileSettings], Plan] | None = None
    """Plans, on the later providers, a partition that a backend has declined during a run."""
    lowerings: bool = True


class CompiledPartition(NamedTuple):
    backend: OpenBackend
    program: Program
    weights: list[PlacedWeight]


_Make: TypeAlias = Callable[
    [str, Callable[[CompileContext], Program | Declined]], CompiledPartition | Declined
]


def compile_partition(
    backend: OpenBackend, partition: Graph, settings: CompileSettings, placer: WeightPlacer
) -> CompiledPartition | Declined:
    """Return a partition's program: the one that it holds, a cached one, or else a new one."""
    make = functools.partial(_make, backend, partition, settings, placer)
    if is_saved_program(partition.nodes[0]):
        return _load_saved(backend, partition, settings, make)
    key, cache = None, settings.sharing.files if settings.sharing else None
    if settings.sharing and cache and backend.backend.compiler_version:
        import_atomically("ortcore._planning.program_cache")
        from ortcore._planning.program_cache import program_key

        key = program_key(backend, partition, _Context(backend, settings, placer), settings.sharing)
        if cached := _load_cached(backend, cache, key, make):
            return cached
    if backend.backend.compiler_version and settings.config.get(NO_COMPILING, "0") != "0":
        raise Fail(
            f"{backend} would have to compile {describe(partition)}, but {NO_COMPILING} is set."
        )
    compiled = make("compiling", functools.partial(backend.backend.compile, partition))
    if cache and key and not isinstance(compiled, Declined):
        _store(backend, cache, key, compiled.program)
    return compiled


def _store(backend: OpenBackend, cache: DiskCache, key: object, program: Program) -> None:
    try:
        if isinstance(content := backend.save_program(program), bytes):
            cache.write(key, content)
    except (Cancelled, DeviceLost):
        raise
    except OrtError as error:  # The session works without the entry.
        warnings.warn(f"A compiled program is not cached. {error}", stacklevel=2)


def _load_cached(
    backend: OpenBackend, cache: DiskCache, key: object, make: _Make
) -> CompiledPartition | None:
    if (content := cache.read(key)) is None:
        return None
    try:
        loaded = make(
            "loading", functools.partial(backend.backend.load_program, content.numpy().data)
        )
        if not isinstance(loaded, Declined):
            return loaded
    except (Cancelled, DeviceLost, OutOfMemory):
        raise
    except OrtError:
        pass  # A vendor's runtime may refuse a stale program by raising.
    cache.remove(key)
    return None


def _load_saved(
    backend: OpenBackend, partition: Graph, settings: CompileSettings, make: _Make
) -> CompiledPartition:
    import_atomically("ortcore._planning.saved_programs")
    from ortcore._planning.saved_programs import checked_content, with_shape_checks

    content = checked_content(partition, settings.config)

    def load(context: CompileContext) -> Program | Declined:
        program = backend.backend.load_program(content, context)
        return with_shape_checks(program, partition) if isinstance(program, Program) else program

    if isinstance(loaded := make("loading", load), Declined):
        raise Fail(f"{backend} cannot load {describe(partition)}: {loaded}")
    return loaded


def _make(
    backend: OpenBackend,
    partition: Graph,
    settings: CompileSettings,
    placer: WeightPlacer,
    verb: str,
    create: Callable[[CompileContext], Program | Declined],
) -> CompiledPartition | Declined:
    context, doing = _Context(backend, settings, placer), f"{verb} {describe(partition)}"
    try:
        with backend.device.lock, backend.device.calling(doing):
            program = create(context)
            if isinstance(program, Program):
                backend.programs[program] = None
    finally:
        weights = context.end()
    if isinstance(program, Declined):
        return program
    if fault := role_fault(program, Program) or aliases_fault(program, partition):
        raise EPFail(f"{backend.name} broke the contract {doing}: {fault}.")
    return CompiledPartition(backend, program, weights)


def place(
    name: str,
    constant: Constant,
    device: DeviceState,
    placer: WeightPlacer,
    held: list[PlacedWeight],
) -> Tensor:
    """Return `constant` on `device`. The weight is shared for as long as it stays in `held`."""
    if constant.element_type is ElementType.STRING:
        strings = constant.read()
        frozen = strings.buffer.slice(0, 0, read_only=True)
        return Tensor(frozen, strings.element_type, strings.shape)
    weight = placer.place(device, [constant])
    held.append(PlacedWeight((name,), None, device, weight))
    return Tensor(weight.buffer, constant.element_type, constant.shape)


class _Context:
    """The core's implementation of `CompileContext`."""

    def __init__(
        self, backend: OpenBackend, settings: CompileSettings, placer: WeightPlacer
    ) -> None:
        self.threads = settings.threads
        self.optimize = settings.optimize
        self.config = settings.config
        self.arena = backend.arena
        self.on_host = backend.on_host
        self._device = backend.device
        self._check_cancelled = settings.check_cancelled
        self._placer: WeightPlacer | None = placer
        self._weights: list[PlacedWeight] = []

    def weight(self, value: Value) -> Tensor:
        return place(
            value.name, self._constant(value), self._device, self._open_placer(), self._weights
        )

    def packed_weight(
        self, sources: Sequence[Value], layout: str, nbytes: int, pack: Pack
    ) -> Buffer:
        constants = [self._constant(value) for value in sources]
        weight = self._open_placer().place(self._device, constants, (layout, nbytes, pack))
        names = tuple(value.name for value in sources)
        self._weights.append(PlacedWeight(names, layout, self._device, weight))
        return weight.buffer

    def end(self) -> list[PlacedWeight]:
        """Return the weights that were asked for, once each, and refuse any more."""
        weights = list({(placed.names, placed.weight): placed for placed in self._weights}.values())
        self._placer, self._weights = None, []
        return weights

    def _open_placer(self) -> WeightPlacer:
        if self._placer is None:
            raise EPFail(
                f"{self._device.provider.name} asked for a weight after compile() had returned, "
                "when read-only memory is sealed."
            )
        if self._check_cancelled is not None:
            self._check_cancelled()
        return self._placer

    def _constant(self, value: Value) -> Constant:
        if value.constant is None:
            raise EPFail(
                f"{self._device.provider.name} asked for {value.name!r} as a weight, but it is "
                "not a constant."
            )
        return value.constant
