"""Partitions and compiles a graph, and lays out its steps with the copies between them."""

from __future__ import annotations

from collections.abc import Mapping

from ortcore._memory.device import DeviceState
from ortcore._memory.weights import WeightPlacer
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import Assigner
from ortcore._planning.compiling import CompiledPartition, CompileSettings, compile_partition, place
from ortcore._planning.partitions import Partition, partition
from ortcore._planning.plan import ControlStep, CopyStep, PlacedWeight, Plan, ProgramStep, Step
from ortcore_providers import Constant, Data, Declined, Graph, Node, Value, import_atomically
from ortcore_providers._for_core import without_dead_nodes


class Planner:
    """Plans one model. Its programs are closed with their backends, even if planning fails."""

    def __init__(
        self, assigner: Assigner, settings: CompileSettings, host: DeviceState, placer: WeightPlacer
    ) -> None:
        self._assigner = assigner
        self._settings = settings
        self._host = host
        self._placer = placer

    def plan(self, graph: Graph, defaults: Mapping[Value, Constant]) -> Plan:
        live = without_dead_nodes(graph)  # So that every partition has an output.
        layout = _Layout(graph, defaults, self._host, self._placer)
        for part, compiled in self._compile_all(live):
            if compiled is not None:
                layout.add_program(part.graph, compiled)
                continue
            (node,) = part.graph.nodes
            bodies = {
                name: self.plan(body, {})
                for name, body in node.attributes.items()
                if isinstance(body, Graph)
            }
            layout.add_control(node, bodies)
        return layout.finish()

    def _compile_all(self, graph: Graph) -> list[tuple[Partition, CompiledPartition | None]]:
        """Partition again for as long as a backend gives a partition back."""
        done: dict[object, CompiledPartition] = {}
        settled = False
        while not settled:
            parts = partition(self._assigner.assign(graph))
            keys = [(part.backend, part.graph.nodes, part.graph.outputs) for part in parts]
            for key in set(done).difference(keys):
                self._discard(done.pop(key))
            settled = True
            for key, part in zip(keys, parts, strict=True):
                if part.backend is None or key in done:
                    continue
                result = self._compile(part.backend, part.graph)
                if isinstance(result, Declined):
                    self._assigner.give_back(part.backend, part.graph.nodes, result)
                    settled = False
                else:
                    done[key] = result
        return [(part, done.get(key)) for key, part in zip(keys, parts, strict=True)]

    def _compile(self, backend: OpenBackend, graph: Graph) -> CompiledPartition | Declined:
        if backend.backend.fixed_shapes:
            import_atomically("ortcore._planning.per_shape")
            from ortcore._planning.per_shape import PerShapeProgram, has_fixed_inputs

            if not has_fixed_inputs(graph):
                program = PerShapeProgram(backend, graph, self._settings, self._host)
                backend.programs[program] = None
                return CompiledPartition(backend, program, [])
        return compile_partition(backend, graph, self._settings, self._placer)

    def _discard(self, compiled: CompiledPartition) -> None:
        with compiled.backend.device.calling("closing a program"):
            compiled.backend.close_program(compiled.program)


class _Layout:
    """Gives each value a slot where it is written, and another on each device that reads it."""

    def __init__(
        self,
        graph: Graph,
        defaults: Mapping[Value, Constant],
        host: DeviceState,
        placer: WeightPlacer,
    ) -> None:
        self._graph = graph
        self._defaults = defaults
        self._captures = frozenset(graph.captures)
        self._host = host
        self._placer = placer
        self._steps: list[Step] = []
        self._slots: list[Data] = []
        self._last_use: dict[int, int] = {}
        self._origins: dict[Value, tuple[int, DeviceState | None]] = {}
        self._copies: dict[tuple[Value, DeviceState], int] = {}
        self._weights: list[PlacedWeight] = []
        for value in (*graph.inputs, *graph.captures):
            self._write(value, None)

    def add_program(self, part: Graph, compiled: CompiledPartition) -> None:
        backend, program = compiled.backend, compiled.program
        inputs = tuple(
            self._read(
                value,
                self._host if index in program.host_inputs else backend.device,
                part.consumers(value)[0],
            )
            for index, value in enumerate(part.inputs)
        )
        outputs = tuple(
            self._write(value, self._host if index in program.host_outputs else backend.device)
            for index, value in enumerate(part.outputs)
        )
        step = ProgramStep(backend, part, program, compiled.weights, inputs, outputs)
        self._add(step, inputs + outputs)

    def add_control(self, node: Node, bodies: Mapping[str, Plan]) -> None:
        reads = {value: self._read_anywhere(value, node) for value in node.reads}
        writes = {value: self._write(value, None) for value in node.writes}
        self._add(ControlStep(node, bodies, reads, writes), (*reads.values(), *writes.values()))

    def finish(self) -> Plan:
        outputs = tuple(self._read_anywhere(value, None) for value in self._graph.outputs)
        releases: list[list[int]] = [[] for _ in self._steps]
        for slot in self._last_use.keys() - set(outputs):
            releases[self._last_use[slot]].append(slot)
        return Plan(
            self._graph,
            tuple(self._steps),
            tuple(map(tuple, releases)),
            tuple(self._slots),
            outputs,
            tuple(self._weights),
        )

    def _new_slot(self, content: Data = None) -> int:
        self._slots.append(content)
        return len(self._slots) - 1

    def _add(self, step: Step, slots: tuple[int, ...]) -> None:
        self._last_use.update(dict.fromkeys(slots, len(self._steps)))
        self._steps.append(step)

    def _write(self, value: Value, device: DeviceState | None) -> int:
        self._origins[value] = self._new_slot(), device
        return self._origins[value][0]

    def _read(self, value: Value, device: DeviceState, reader: Node | None) -> int:
        source, origin = self._origins[value]
        if origin is device:
            return source
        if (value, device) not in self._copies:
            target = self._copies[value, device] = self._new_slot()
            default = None
            if constant := self._defaults.get(value):
                default = place(value.name, constant, device, self._placer, self._weights)
            captured = value in self._captures
            step = CopyStep(value, device, reader, source, target, default, captured)
            self._add(step, (source, target))
        return self._copies[value, device]

    def _read_anywhere(self, value: Value, reader: Node | None) -> int:
        if value in self._defaults:
            return self._read(value, self._host, reader)
        if value.constant is not None and value not in self._origins:
            tensor = place(value.name, value.constant, self._host, self._placer, self._weights)
            self._origins[value] = self._new_slot(tensor), self._host
        return self._origins[value][0]
