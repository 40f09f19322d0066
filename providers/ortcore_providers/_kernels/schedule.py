"""The order and storage of a partition's work, which are decided before any shape is known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ortcore_providers._contract.contexts import CompileContext, Profiler
from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Graph, Node, Value
from ortcore_providers._kernels.placement import (
    Kernels,
    device_operands,
    host_operands,
    is_shape_query,
)
from ortcore_providers._kernels.table import Kernel
from ortcore_providers._native import Tensor
from ortcore_providers._operators.symbolic import Shape

EMPTY_SLOT = 0
"""The slot that always holds None."""


@dataclass(slots=True)
class Task:
    """One node: evaluated on the host, launched if it has a kernel, and otherwise a view."""

    node: Node
    on_host: bool
    kernel: Kernel | None = None
    prepared: Any = None
    operands: Mapping[int, Value] = field(default_factory=dict)
    """The inputs that it reads on the device, by position."""
    uploads: list[Value] = field(default_factory=list)
    """The host values that it is the first to read on the device."""
    drops: list[int] = field(default_factory=list)
    """The slots that it is the last to use."""
    _description: StepDescription | None = None

    def describe(self) -> StepDescription:
        if self._description is None:
            node = self.node
            self._description = StepDescription(
                node.operator,
                node.origins or (node,),
                [value for value in node.inputs if value is not None],
                node.writes,
                "host" if self.on_host else "view" if self.kernel is None else "kernel",
            )
        return self._description

    def record(
        self, profiler: Profiler, start_ns: int, end_ns: int, shapes: Mapping[Value, Shape]
    ) -> None:
        step = self.describe()
        inputs, outputs = [*map(shapes.get, step.inputs)], [*map(shapes.get, step.outputs)]
        profiler.record_step(step, start_ns, end_ns, inputs, outputs)


@dataclass(slots=True)
class Stage:
    """Tasks whose shapes are all known once `reads` have been brought to the host."""

    reads: list[Value]
    tasks: list[Task] = field(default_factory=list)


class Schedule:
    """Gives each tensor on the device a slot, places the weights, and orders the tasks."""

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels,
        host: set[Node],
        backend: Any,
        context: CompileContext,
    ) -> None:
        self.graph = graph
        self.slots: dict[Value, int] = {}
        self.initial: list[Tensor | None] = [None]
        self.shapes: dict[Value, Shape] = {}
        self.arrays: dict[Value, Array] = {}
        self.destinations: dict[Value, tuple[int, Value]] = {}
        """For each kernel result that is an output or is viewed by one: that output's position."""

        needs = {node: _host_reads(node, kernels, host) for node in graph.nodes}
        read = {value for values in needs.values() for value in values}
        launched = {
            value
            for node in graph.nodes
            if node not in host
            for value in device_operands(node, kernels[node]).values()
        }
        # If only an input's shape is read, it is left where it is, which is usually the host.
        from_host = [
            value
            for value in graph.inputs
            if value in read or context.on_host.get(value.name, value not in launched)
        ]
        self.host_inputs = tuple(i for i, v in enumerate(graph.inputs) if v in from_host)
        self.host_outputs = tuple(
            i for i, value in enumerate(graph.outputs) if graph.producer(value) in host
        )
        self.input_slots = [self._add(value) for value in graph.inputs]
        self.stages = [Stage([value for value in from_host if value in read or value in launched])]

        on_host, on_device = set(from_host), set(graph.inputs).difference(from_host)
        for node in graph.nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, Constant):
                    attribute.retain()
            for value in node.reads:
                if value.constant is not None:
                    self.shapes[value] = value.constant.shape
                    if value in needs[node] and value not in self.arrays:
                        self.arrays[value] = value.constant.numpy()
                        on_host.add(value)
            if downloads := [value for value in needs[node] if value not in on_host]:
                self.stages.append(Stage(downloads))
                on_host.update(downloads)
            task = Task(node, node in host)
            self.stages[-1].tasks.append(task)
            if task.on_host:
                on_host.update(node.writes)
                continue
            task.kernel = kernels[node]
            if task.kernel is not None and task.kernel.prepare is not None:
                task.prepared = task.kernel.prepare(backend, node, context)
            task.operands = device_operands(node, task.kernel)
            for value in task.operands.values():
                if value not in on_device:
                    on_device.add(value)
                    if value.constant is None:
                        self._add(value)
                        task.uploads.append(value)
                    else:
                        self._add(value, context.weight(value))
            for value in node.writes:
                self._add(value)
                on_device.add(value)
        self._find_destinations(kernels, host)
        self.aliases = {
            index: graph.inputs.index(state)
            for result, (index, _) in self.destinations.items()
            if (state := self._state_updated_by(result, kernels, host)) is not None
        }
        self._find_last_uses()

    def _add(self, value: Value, tensor: Tensor | None = None) -> int:
        self.slots[value] = len(self.initial)
        self.initial.append(tensor)
        return self.slots[value]

    def _find_destinations(self, kernels: Kernels, host: set[Node]) -> None:
        for index, output in enumerate(self.graph.outputs):
            root = output
            while (node := self.graph.producer(root)) and node not in host and not kernels[node]:
                root = node.reads[0]
            if root is output or root not in self.destinations:
                self.destinations[root] = index, output

    def _state_updated_by(self, result: Value, kernels: Kernels, host: set[Node]) -> Value | None:
        """Return the input in whose memory `result` can be computed, if nothing else reads it."""
        graph = self.graph
        node = graph.producer(result)
        if node is None or node in host or (kernel := kernels[node]) is None:
            return None
        position = kernel.in_place.get(node.outputs.index(result))
        value = None if position is None else node.input(position)
        while value is not None and value not in graph.outputs:
            readers = {each for each in graph.consumers(value) if not is_shape_query(each)}
            if readers != {node} or node.inputs.count(value) > 1:
                return None
            if (node := graph.producer(value)) is None:
                return value if value in graph.inputs else None
            if node in host or kernels[node]:
                return None
            value = node.reads[0]  # The node is a view.
        return None

    def _find_last_uses(self) -> None:
        later = set(self.graph.outputs)
        for stage in reversed(self.stages):
            for task in reversed(stage.tasks):
                if not task.on_host:
                    used = {*task.operands.values(), *task.node.writes}
                    task.drops = sorted(self.slots[value] for value in used - later)
                    later |= used
            if stage is not self.stages[0]:
                later.update(stage.reads)


def _host_reads(node: Node, kernels: Kernels, host: set[Node]) -> list[Value]:
    if node in host:
        return [] if is_shape_query(node) else list(node.reads)
    return list(dict.fromkeys(host_operands(node, kernels[node])))
