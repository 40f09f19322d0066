"""Describes a plan's steps, from the emitter's records. Only `explain` and profiles import it."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_cpu._composites import is_composite
from ortcore_cpu._lowering import Records, Shapes
from ortcore_providers import Node, Profiler, StepDescription, Value


class DescribedPlan:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._values = {slot: value for value, slot in records.computed}
        self._values |= {
            slot: Value(name, type_) for slot, (name, type_) in records.weights.items()
        }
        split = _split_nodes(records)
        self._steps: list[StepDescription] = []
        for name, kind, nodes, inputs, outputs, bodies in records.steps:
            read = [slot for slot in inputs if slot in self._values]
            step = StepDescription(
                name,
                nodes,
                inputs=[self._values[slot] for slot in read],
                outputs=[self._values[slot] for slot in outputs if slot in self._values],
                kind=kind,
                weights=[index for index, slot in enumerate(read) if slot in records.weights],
                lowered=[node for node in nodes if node in split or is_composite(node)],
                bodies={key: self.steps(number) for key, number in bodies.items()},
            )
            self._steps.append(step)

    def steps(self, number: int = -1) -> Sequence[StepDescription]:
        """Return the steps of one list. The partition's is the last."""
        return [self._steps[index] for index in self._records.lists[number]]

    def report(
        self, profiler: Profiler, step: int, start: int, end: int, inputs: Shapes, outputs: Shapes
    ) -> None:
        *_, read, written, _ = self._records.steps[step]
        shapes = self._described(read, inputs), self._described(written, outputs)
        profiler.record_step(self._steps[step], start, end, *shapes)

    def _described(self, slots: Sequence[int], shapes: Shapes) -> Shapes:
        """Leave out the operands that are omitted or packed, as a description does."""
        return [shape for slot, shape in zip(slots, shapes, strict=True) if slot in self._values]


def _split_nodes(records: Records) -> set[Node]:
    """Return the nodes that have no kernel of their own, and run as those of several others."""
    names: dict[Node, list[str]] = {}
    for name, kind, nodes, *_ in records.steps:
        if kind == "kernel" and len(nodes) == 1 and name != "Cast":
            names.setdefault(nodes[0], []).append(name)
    return {node for node, each in names.items() if len(each) > 1 and node.op_type not in each}
