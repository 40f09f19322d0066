"""Runs dynamic shapes on a backend that can only compile for fixed ones."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from ortcore._loading import specialise
from ortcore._memory.device import DeviceState
from ortcore._memory.weights import PLACING_WEIGHTS, WeightPlacer, WeightSharing
from ortcore._planning.backends import OpenBackend
from ortcore._planning.compiling import CompiledPartition, CompileSettings, compile_partition
from ortcore._planning.plan import Plan, Replanned, describe
from ortcore.errors import EPFail, InvalidArgument
from ortcore_providers import (
    Array,
    Constant,
    Data,
    Declined,
    Graph,
    Program,
    RunContext,
    StepDescription,
    Tensor,
    Value,
    uninterruptible,
)
from ortcore_providers._for_core import OPERATORS, Lock, finalizer

MAX_SHAPES = "session.max_compiled_shapes"
_DEFAULT_MAX_SHAPES = "16"
_MAX_SIZE_ELEMENTS = 128  # The pads of a tensor of the highest rank.

Shapes = tuple[tuple[int, ...] | None, ...]
_Key = tuple[Shapes, tuple[bytes, ...]]


def has_fixed_inputs(partition: Graph) -> bool:
    """Whether the model fixes the inputs' shapes, and no input's content decides a shape."""
    return all(map(_is_fixed, partition.inputs)) and not _size_inputs(partition)


class _Entry:
    """Closes its programs when neither the cache nor a run holds it."""

    content: CompiledPartition | Plan

    def __init__(self, content: CompiledPartition | Plan, refusal: str = "") -> None:
        self.refusal = refusal
        self.content = content

    @finalizer
    def __del__(self) -> None:
        if hasattr(self, "content"):  # Ctrl-C may have stopped `__init__`.
            content = self.content
            for each in content.program_steps() if isinstance(content, Plan) else [content]:
                each.backend.close_program(each.program)


class PerShapeProgram(Program):
    """Compiles at the first run with each set of input shapes, and keeps the most recent.

    An input that decides a shape, such as Reshape's second, counts with its content, and the
    backend sees it as a constant.
    """

    def __init__(
        self, backend: OpenBackend, partition: Graph, settings: CompileSettings, host: DeviceState
    ) -> None:
        limit = settings.config.get(MAX_SHAPES, _DEFAULT_MAX_SHAPES)
        if not re.fullmatch("[1-9][0-9]{0,8}", limit):
            raise InvalidArgument(f"{MAX_SHAPES} is {limit!r}, but must be a positive count.")
        self._limit = int(limit)
        self._backend = backend
        self._partition = partition
        self._host = host
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._lock = Lock()
        self._last_refusal = ""
        self.host_inputs = _size_inputs(partition)
        constants, known = _constants_of(partition), settings.sharing or WeightSharing()
        for constant in constants:
            constant.retain()
        # The load's own record reads from the model's file, and holds every other constant too.
        digests = {each: known.digests[each] for each in constants if each in known.digests}
        self._sharing = WeightSharing(known.files, digests, known.release)
        self._constants = constants
        self._settings = settings._replace(check_cancelled=None, sharing=self._sharing)

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        shapes = tuple(data.shape if isinstance(data, Tensor) else None for data in inputs)
        sizes = {
            index: context.download(data)
            for index in self.host_inputs
            if isinstance(data := inputs[index], Tensor) and data.size <= _MAX_SIZE_ELEMENTS
        }
        entry = self._entry(shapes, sizes)
        positions = [index for index in range(len(inputs)) if index not in sizes]
        if isinstance(entry.content, Plan):
            raise Replanned(entry.content, [inputs[index] for index in positions], entry)
        program, given = entry.content.program, [inputs[index] for index in positions]
        for index, data in enumerate(given):
            if isinstance(data, Tensor) and index in program.host_inputs:
                given[index] = Tensor.from_numpy(context.download(data))
            elif isinstance(data, Tensor) and positions[index] in self.host_inputs:
                given[index] = context.upload(data.numpy())
        with self._backend.device.lock:
            try:
                return program.run(given, context)
            finally:
                _wait(context)  # The entry may be evicted as soon as we let go.

    def describe_steps(self) -> Sequence[StepDescription]:
        """Return those of the program for the latest shapes."""
        with self._lock:
            for entry in reversed(self._entries.values()):
                if not isinstance(entry.content, Plan):
                    return entry.content.program.describe_steps()
        return ()

    def refusals(self) -> list[str]:
        """Say for which shapes other providers have run the partition, and why.

        It lists the recent ones, or else the last that there was.
        """
        with self._lock:
            recent = [entry.refusal for entry in self._entries.values() if entry.refusal]
            return recent or list(filter(None, [self._last_refusal]))

    def close(self) -> None:
        self._entries.clear()

    def _entry(self, shapes: Shapes, sizes: Mapping[int, Array]) -> _Entry:
        key = shapes, tuple(array.tobytes() for array in sizes.values())
        with self._lock:
            if key not in self._entries:
                self._entries[key] = self._compile(shapes, sizes)
            self._entries.move_to_end(key)
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)
            return self._entries[key]

    def _compile(self, shapes: Shapes, sizes: Mapping[int, Array]) -> _Entry:
        known = [
            Constant.from_numpy(sizes[index].copy()) if index in sizes else shape
            for index, shape in enumerate(shapes)
        ]
        backend, settings, digests = self._backend, self._settings, self._sharing.digests
        for constant in digests.keys() - self._constants:
            del digests[constant]  # It was made for another shape.
        partition = specialise(self._partition, known, backend.device.provider.type_rules)
        with PLACING_WEIGHTS, WeightPlacer(self._host, self._sharing) as placer:
            compiled = compile_partition(backend, partition, settings, placer)
        if not isinstance(compiled, Declined):
            self.private_weight_bytes = compiled.program.private_weight_bytes
            return _Entry(compiled)
        listed = ", ".join(str(list(shape or ())) for shape in shapes)
        reason = f"for inputs of shapes {listed}: {compiled}"
        if settings.replan is None:
            raise EPFail(f"{backend.name} cannot compile {describe(partition)} {reason}")
        plan = settings.replan(backend, partition, reason, settings)
        others = " and ".join(dict.fromkeys(str(step.backend) for step in plan.program_steps()))
        self._last_refusal = f"{reason} (so those runs use {others})"
        return _Entry(plan, self._last_refusal)


def _is_fixed(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) for size in value.shape)


def _size_inputs(partition: Graph) -> tuple[int, ...]:
    """Return the positions of the inputs whose content decides a shape that is left open."""
    deciding: set[Value | None] = set()
    for node in reversed(partition.nodes):
        if node.operator not in ("Shape", "Size") and not deciding.isdisjoint(node.writes):
            deciding.update(node.reads)
        elif not all(map(_is_fixed, node.writes)) and node.operator in OPERATORS:
            deciding.update(map(node.input, OPERATORS[node.operator].resolved))
    return tuple(
        index
        for index, value in enumerate(partition.inputs)
        if value in deciding and value.element_type and len(value.shape or ()) <= 1
    )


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
