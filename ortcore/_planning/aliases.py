"""Finds the model's outputs that may be computed in the memory of one of its inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore._memory.device import DeviceState
from ortcore._planning.plan import ControlStep, Plan, ProgramStep
from ortcore_providers import Value


class Alias(NamedTuple):
    """The input that an output may overwrite, and the device that would do it."""

    input: str
    device: DeviceState


def find_aliases(plan: Plan, output_names: Sequence[str]) -> dict[str, Alias]:
    """Return the `Program.aliases` that hold for the whole model, by the output's name.

    An input is left out if anything outside the partition reads its elements. That includes
    earlier steps, whose results may be views of it, or whose work on it may still be queued.
    """
    readers = Counter(_reads(plan))
    inputs = set(plan.graph.inputs)
    by_slot: dict[int, Alias] = {}
    for step in plan.steps:
        if not isinstance(step, ProgramStep):
            continue
        program = step.program
        for output, index in program.aliases.items():
            value = step.partition.inputs[index]
            on_host = index in program.host_inputs or output in program.host_outputs
            if value in inputs and readers[value] == 1 and not on_host:
                by_slot[step.outputs[output]] = Alias(value.name, step.backend.device)
    slots = zip(output_names, plan.outputs, strict=True)
    return {name: by_slot[slot] for name, slot in slots if slot in by_slot}


def _reads(plan: Plan) -> Iterator[Value]:
    """Yield a value for each step that needs more than its shape, and again if it is returned."""
    yield from plan.graph.outputs
    for step in plan.steps:
        if isinstance(step, ControlStep):
            yield from step.reads
        elif isinstance(step, ProgramStep):
            for value in step.partition.inputs:
                if any(
                    n.operator not in ("Shape", "Size") for n in step.partition.consumers(value)
                ):
                    yield value
