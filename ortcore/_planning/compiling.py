"""Asks a backend to compile a partition, and places the weights that it requests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ortcore._discovery.validation import aliases_fault, role_fault
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import Pack, WeightPlacer
from ortcore._planning.backends import OpenBackend
from ortcore._planning.plan import PlacedWeight, describe
from ortcore.errors import EPFail
from ortcore_providers import Buffer, Constant, Declined, ElementType, Graph, Program, Tensor, Value


class CompileSettings(NamedTuple):
    threads: int
    optimize: bool
    config: Mapping[str, str]
    check_cancelled: Callable[[], None] | None = None
    """Raises if the caller no longer wants the session."""
    lowerings: bool = True


class CompiledPartition(NamedTuple):
    backend: OpenBackend
    program: Program
    weights: list[PlacedWeight]


def compile_partition(
    backend: OpenBackend, partition: Graph, settings: CompileSettings, placer: WeightPlacer
) -> CompiledPartition | Declined:
    context = _Context(backend, settings, placer)
    try:
        with backend.device.calling(f"compiling {describe(partition)}"):
            program = backend.backend.compile(partition, context)
            if isinstance(program, Program):
                backend.programs[program] = None
    finally:
        weights = context.end()
    if isinstance(program, Declined):
        return program
    if fault := role_fault(program, Program) or aliases_fault(program, partition):
        raise EPFail(f"{backend.name} broke the contract compiling {describe(partition)}: {fault}.")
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
