"""Runs dynamic shapes on a backend that can only compile for fixed ones."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from ortcore._loading import specialise
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import PLACING_WEIGHTS, WeightPlacer
from ortcore._planning.backends import OpenBackend
from ortcore._planning.compiling import CompiledPartition, CompileSettings, compile_partition
from ortcore._planning.plan import describe
from ortcore.errors import EPFail
from ortcore_providers import (
    Constant,
    Data,
    Declined,
    Graph,
    Program,
    RunContext,
    Tensor,
    uninterruptible,
)
from ortcore_providers._for_core import Lock, finalizer

MAX_SHAPES = 16

Shapes = tuple[tuple[int, ...] | None, ...]


def has_fixed_inputs(partition: Graph) -> bool:
    return all(
        value.shape is not None and all(isinstance(size, int) for size in value.shape)
        for value in partition.inputs
    )


class _Entry:
    """Closes its program when neither the cache nor a run holds it."""

    compiled: CompiledPartition

    def __init__(self, compiled: CompiledPartition) -> None:
        self.compiled = compiled

    @finalizer
    def __del__(self) -> None:
        if hasattr(self, "compiled"):  # Ctrl-C may have stopped `__init__`.
            self.compiled.backend.close_program(self.compiled.program)


class PerShapeProgram(Program):
    """Compiles at the first run with each set of input shapes, and keeps the most recent."""

    def __init__(
        self, backend: OpenBackend, partition: Graph, settings: CompileSettings, host: DeviceState
    ) -> None:
        self._backend = backend
        self._partition = partition
        self._settings = settings._replace(check_cancelled=None)
        self._host = host
        self._entries: OrderedDict[Shapes, _Entry] = OrderedDict()
        self._lock = Lock()
        for constant in _constants_of(partition):
            constant.retain()

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        shapes = tuple(data.shape if isinstance(data, Tensor) else None for data in inputs)
        entry = self._entry(shapes)
        program = entry.compiled.program
        inputs = [
            Tensor.from_numpy(context.download(data))
            if index in program.host_inputs and isinstance(data, Tensor)
            else data
            for index, data in enumerate(inputs)
        ]
        try:
            return program.run(inputs, context)
        finally:
            _wait(context)  # The entry may be evicted as soon as we let go.

    def close(self) -> None:
        self._entries.clear()

    def _entry(self, shapes: Shapes) -> _Entry:
        with self._lock:
            if shapes not in self._entries:
                self._entries[shapes] = _Entry(self._compile(shapes))
            self._entries.move_to_end(shapes)
            if len(self._entries) > MAX_SHAPES:
                self._entries.popitem(last=False)
            return self._entries[shapes]

    def _compile(self, shapes: Shapes) -> CompiledPartition:
        partition = specialise(self._partition, shapes, self._backend.device.provider.type_rules)
        with PLACING_WEIGHTS, WeightPlacer(self._host) as placer:
            compiled = compile_partition(self._backend, partition, self._settings, placer)
        if isinstance(compiled, Declined):
            raise EPFail(
                f"{self._backend.name} cannot compile {describe(partition)} for inputs of shapes "
                f"{', '.join(str(list(shape or ())) for shape in shapes)}: {compiled}"
            )
        self.private_weight_bytes = compiled.program.private_weight_bytes
        return compiled


@uninterruptible
def _wait(context: RunContext) -> None:
    if context.stream is not None:
        context.stream.synchronize()


def _constants_of(partition: Graph) -> set[Constant]:
    found: set[object] = set()
    for node in partition.walk():
        outputs = [value for body in node.subgraphs for value in body.outputs]
        found.update(value.constant for value in (*node.reads, *outputs))
        for attribute in node.attributes.values():
            found.update(attribute if isinstance(attribute, tuple) else [attribute])
    return {item for item in found if isinstance(item, Constant)}
