"""Finds the device that first reads each input of a plan, and the one that writes each output."""

from __future__ import annotations

from ortcore._memory.device import DeviceState
from ortcore._planning.plan import CopyStep, Plan, ProgramStep


def input_devices(plan: Plan) -> dict[str, DeviceState | None]:
    """Return the device for each input's name, or None if no program reads the input."""
    readers: dict[int, DeviceState] = {}
    for step in reversed(plan.steps):
        if isinstance(step, CopyStep):
            readers[step.source] = step.device
        elif isinstance(step, ProgramStep):
            readers.update(dict.fromkeys(step.inputs, step.backend.device))
    return {value.name: readers.get(slot) for slot, value in enumerate(plan.graph.inputs)}


def output_devices(plan: Plan) -> list[DeviceState | None]:
    """Return each output's device, or None if it is the host or only known at run time."""
    writers: dict[int, DeviceState] = {}
    for step in plan.steps:
        if isinstance(step, CopyStep):
            writers[step.target] = step.device
        elif isinstance(step, ProgramStep):
            for position, slot in enumerate(step.outputs):
                if position not in step.program.host_outputs:
                    writers[slot] = step.backend.device
    return [writers.get(slot) for slot in plan.outputs]
