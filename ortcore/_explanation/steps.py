"""Lists the steps of a plan as its programs describe them, with what profiled runs found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ortcore._execution.trace import Timing, Timings
from ortcore._explanation.records import ExplainedStep, ExplainedValue, StepKind
from ortcore._planning.plan import ControlStep, Plan, ProgramStep, Step
from ortcore._reports.text import short_name
from ortcore.errors import EPFail
from ortcore_providers import Node, StepDescription, TensorType, Value, ValueType


class StepLister:
    """Each step comes before those of its bodies.

    `indices` numbers the partitions, `types` has what the input shapes imply, and `functions` has
    the model's node for each part of a lowering.
    """

    def __init__(
        self,
        indices: Mapping[Step, int],
        types: Mapping[str, ValueType],
        functions: Mapping[Node, Node],
        timings: Timings,
    ) -> None:
        self._indices, self._types, self._functions = indices, types, functions
        self._timings = timings
        self.steps: list[ExplainedStep] = []
        self._written: dict[Value, ExplainedValue] = {}
        # A program may have values of its own for its partition's inputs and outputs.
        self._named: dict[str, ExplainedValue] = {}
        self._returned: set[str] = set()
        self._own: set[Value] = set()

    def add_plan(self, plan: Plan, parent: int | None = None, body: str | None = None) -> None:
        self._own.update(plan.graph.inputs)
        for node in plan.graph.walk():
            self._own.update(node.writes)
        for step in plan.steps:
            if isinstance(step, ProgramStep):
                self._add_program(step, parent, body)
            elif isinstance(step, ControlStep):
                node = step.node
                self._returned = {value.name for value in node.writes}
                described = StepDescription(node.op_type, [node], node.reads, node.writes)
                index = self._add(described, "control", self._indices[step], parent, body, None)
                for name, inner in step.bodies.items():
                    self.add_plan(inner, index, name)

    def _add_program(self, step: ProgramStep, parent: int | None, body: str | None) -> None:
        graph, partition = step.partition, self._indices[step]
        self._returned = {value.name for value in graph.outputs}
        if described := _described(step):
            self._add_described(described, partition, parent, body)
        else:
            name = f"{short_name(step.backend.name)} program"
            whole = StepDescription(name, graph.nodes, graph.inputs, graph.outputs)
            self._add(whole, "program", partition, parent, body, self._timings.of.get(graph))

    def _add_described(
        self, steps: Sequence[StepDescription], partition: int, parent: int | None, body: str | None
    ) -> int:
        """Return the nanoseconds that the steps took, with their bodies."""
        total = 0
        for step in steps:
            timing = self._timings.of.get(step) or self._timings.of.get((step.name, *step.nodes))
            kind = "control" if step.bodies else step.kind
            index = self._add(step, kind, partition, parent, body, timing)
            inside = sum(
                self._add_described(inner, partition, index, name)
                for name, inner in step.bodies.items()
            )
            if timing is not None:
                total += timing.nanoseconds
                if inside:
                    seconds = self._seconds(max(timing.nanoseconds - inside, 0))
                    self.steps[index] = replace(self.steps[index], seconds=seconds)
        return total

    def _add(
        self,
        step: StepDescription,
        kind: StepKind,
        partition: int,
        parent: int | None,
        body: str | None,
        timing: Timing | None,
    ) -> int:
        index, runs = len(self.steps), self._timings.runs
        read, written = (timing.input_shapes, timing.output_shapes) if timing else ((), ())
        shapes = dict(zip(step.inputs, read, strict=False))
        shapes |= zip(step.outputs, written, strict=False)
        inputs = dict.fromkeys(
            value
            for position, value in enumerate(step.inputs)
            if value.constant is None and position not in step.weights
        )
        weights = {v: None for node in step.nodes for v in node.inputs if v and v.constant}
        outputs = {value: self._value(value, shapes.get(value), index) for value in step.outputs}
        functions = [*filter(None, map(self._functions.get, step.nodes)), *step.lowered]
        self.steps.append(
            ExplainedStep(
                index=index,
                name=step.name,
                kind=kind,
                partition=partition,
                parent=parent,
                body=body,
                nodes=tuple(node.name for node in step.nodes),
                operators=tuple(node.operator for node in step.nodes),
                lowered_from=tuple(dict.fromkeys(map(str, functions))),
                inputs=tuple(self._read(value, shapes.get(value)) for value in inputs),
                outputs=tuple(outputs.values()),
                weights=tuple(self._value(value, None) for value in weights),
                calls=None if not runs else timing.calls / runs if timing else 0.0,
                seconds=self._seconds(timing.nanoseconds) if timing and runs else None,
            )
        )
        self._written |= outputs
        self._named |= {v.name: each for v, each in outputs.items() if v.name in self._returned}
        return index

    def _read(self, value: Value, seen: Sequence[int] | None) -> ExplainedValue:
        return self._written.get(value) or self._named.get(value.name) or self._value(value, seen)

    def _value(
        self, value: Value, seen: Sequence[int] | None, step: int | None = None
    ) -> ExplainedValue:
        # The name of a program's own value may be that of an unrelated one of the model.
        known = self._types.get(value.name, value.type) if value in self._own else value.type
        if not isinstance(known, TensorType):
            return ExplainedValue(value.name, str(known), None, step)
        shape = known.shape if seen is None else tuple(seen)
        return ExplainedValue(value.name, str(known.element_type), shape, step)

    def _seconds(self, nanoseconds: int) -> float:
        return nanoseconds / max(self._timings.runs, 1) / 1e9


def _described(step: ProgramStep) -> list[StepDescription]:
    doing = f"describing the steps of {step}"
    with step.backend.device.calling(doing):
        steps = list(step.program.describe_steps())
    for each in steps:
        if not isinstance(each, StepDescription):
            raise EPFail(
                f"{step.backend.name} broke the contract {doing}: it gave a "
                f"{type(each).__name__}, not a StepDescription."
            )
    return steps
