"""Going through a plan's steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from typing import Any, Final

from ortcore._execution.context import Context, Destination, RunSettings
from ortcore._execution.control_flow import ControlFlow
from ortcore._execution.results import check_results
from ortcore._memory.copies import tensors_in, to_device
from ortcore._memory.device import DeviceState, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.plan import ControlStep, CopyStep, Plan, ProgramStep
from ortcore_providers import Data, Tensor

NOT_FED: Final[Any] = object()
"""Stands for an overridable initializer that the run leaves at its default."""


def execute(
    plan: Plan,
    inputs: Sequence[Data],
    work: PendingWork,
    settings: RunSettings,
    destinations: Mapping[int, Destination],
    captures: dict[CopyStep, Data],
) -> list[Data]:
    """Return the plan's outputs, wherever they lie, with work on them perhaps still queued.

    `destinations` says, by slot, where a program should write if it can. `captures` keeps the
    copies of captured values from one turn of a loop to the next.
    """
    slots = [*inputs, *plan.slots[len(inputs) :]]
    for step, finished in zip(plan.steps, plan.releases, strict=True):
        if isinstance(step, CopyStep):
            source = slots[step.source]
            if source is NOT_FED:
                slots[step.target] = step.default
            elif step in captures:
                slots[step.target] = captures[step]
            else:
                slots[step.target] = to_device(source, step.device, work)
                if step.captured:
                    captures[step] = slots[step.target]
            del source
        else:
            settings.check_cancelled()
            if isinstance(step, ProgramStep):
                _run_program(step, slots, work, settings, destinations)
            else:
                _run_control(step, slots, work, settings)
        for slot in finished:
            slots[slot] = None
    return [slots[slot] for slot in plan.outputs]


def _run_program(
    step: ProgramStep,
    slots: list[Data],
    work: PendingWork,
    settings: RunSettings,
    destinations: Mapping[int, Destination],
) -> None:
    device = step.backend.device
    queue = work.queue(device)
    places: list[Destination] = []
    if destinations:
        places = [_if_writable(destinations.get(slot), device, work) for slot in step.outputs]
    inputs = [slots[slot] for slot in step.inputs]
    start_ns = 0 if work.trace is None else work.synchronized_time_ns()
    if queue.stream is not None:
        queue.mark_busy()
        tensors = tensors_in(inputs)
        queue.keep([tensor for tensor in tensors if tensor.buffer.memory is not device.default])
    try:
        # Ctrl-C may skip the end of a provider's `np.errstate`, so it gets its own variables.
        context = Context(work, queue, settings, places)
        results = copy_context().run(step.program.run, inputs, context)
    except Exception as error:
        device.reraise(error, f"running {step}")
    if work.trace is not None:
        queue.mark_busy()
        end_ns = work.synchronized_time_ns()
        work.trace.span("Program", str(step.backend), start_ns, end_ns, partition=str(step))
    check_results(step, results)
    for slot, result in zip(step.outputs, results, strict=True):
        slots[slot] = result


def _if_writable(place: Destination, device: DeviceState, work: PendingWork) -> Destination:
    if not isinstance(place, Tensor):
        return place if place is not None and (place.device is device or device.is_host) else None
    if not device.can_use(place.buffer):
        return None
    if (owner := owner_of(place.buffer)) is not device:
        work.wait_for(owner)
    return place


def _run_control(
    step: ControlStep, slots: list[Data], work: PendingWork, settings: RunSettings
) -> None:
    known = {value: slots[slot] for value, slot in step.reads.items()}
    captures: dict[CopyStep, Data] = {}

    def run_body(name: str, inputs: Sequence[Data]) -> list[Data]:
        settings.check_cancelled()
        body = step.bodies[name]
        captured = [known[value] for value in body.graph.captures]
        return execute(body, [*inputs, *captured], work, settings, {}, captures)

    inputs = [None if value is None else known[value] for value in step.node.inputs]
    results = ControlFlow(step.node, run_body, work).run(inputs)
    for value, result in zip(step.node.outputs, results, strict=False):
        if value is not None:
            slots[step.writes[value]] = result
