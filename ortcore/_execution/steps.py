"""Interpreting a plan, step by step."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeAlias

from ortcore._execution.context import NOT_FED, Context, Destination, RunSettings
from ortcore._execution.control_flow import ControlFlow
from ortcore._execution.results import check_results
from ortcore._memory.copies import tensors_in, to_device
from ortcore._memory.device import DeviceState, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.float16_range import check_range
from ortcore._planning.per_shape import PerShapeProgram
from ortcore._planning.plan import ControlStep, CopyStep, Plan, ProgramStep, Replanned, Step
from ortcore_providers import Data, Tensor, Value

CapturedCopies: TypeAlias = dict[CopyStep, Any]
"""The copies of captured values, kept from one iteration of a loop to the next."""


class Interpreter(abc.ABC):
    """Goes through a plan's steps.

    A real run passes data through it, and the dry run behind `explain` passes only the places
    where data would be. So the two visit the same copy steps.
    """

    def execute(self, plan: Plan, inputs: Sequence[Any], captured: CapturedCopies) -> list[Any]:
        """Return the plan's outputs, wherever they are. Work on them may still be queued."""
        slots = [*inputs, *plan.slots[len(inputs) :]]
        for step, finished in zip(plan.steps, plan.releases, strict=True):
            self._step(step, slots, captured)
            for slot in finished:
                slots[slot] = None
        return [slots[slot] for slot in plan.outputs]

    def _step(self, step: Step, slots: list[Any], captured: CapturedCopies) -> None:
        if isinstance(step, ProgramStep):
            results = self.run_program(step, [slots[slot] for slot in step.inputs])
            for slot, result in zip(step.outputs, results, strict=True):
                slots[slot] = result
        elif isinstance(step, ControlStep):
            known = {value: slots[slot] for value, slot in step.reads.items()}
            for value, result in zip(
                step.node.outputs, self.run_control(step, known), strict=False
            ):
                if value is not None:
                    slots[step.writes[value]] = result
        elif slots[step.source] is NOT_FED:
            slots[step.target] = step.default
        elif step in captured:
            slots[step.target] = captured[step]
        else:
            slots[step.target] = self.copy(step, slots[step.source])
            if step.captured:
                captured[step] = slots[step.target]

    @abc.abstractmethod
    def copy(self, step: CopyStep, source: Any) -> Any:
        """Return `source` in a place that the step's device can use."""

    @abc.abstractmethod
    def run_program(self, step: ProgramStep, inputs: list[Any]) -> Sequence[Any]: ...

    @abc.abstractmethod
    def run_control(self, step: ControlStep, known: Mapping[Value, Any]) -> Sequence[Any]:
        """Return the node's outputs. `known` has its inputs and what its bodies capture."""


class Run(Interpreter):
    """Runs a plan on real data."""

    def __init__(
        self, work: PendingWork, settings: RunSettings, destinations: Mapping[int, Destination]
    ) -> None:
        """`destinations` says, by slot, where a program should write its output if it can."""
        self._work = work
        self._settings = settings
        self._destinations = destinations

    def copy(self, step: CopyStep, source: Data) -> Data:
        if step.device in self._settings.range_checked:
            check_range(step.value, source, step.device, self._work)
        return to_device(source, step.device, self._work)

    def run_program(self, step: ProgramStep, inputs: list[Data]) -> Sequence[Data]:
        self._settings.check_cancelled()
        device, work = step.backend.device, self._work
        queue = work.queue(device)
        places: list[Destination] = []
        if wanted := self._destinations:
            places = [_if_writable(wanted.get(slot), device, work) for slot in step.outputs]
        start_ns = 0 if work.trace is None else work.synchronized_time_ns()
        if queue.stream is not None:
            queue.mark_busy()
            tensors = tensors_in(inputs)
            queue.keep([tensor for tensor in tensors if tensor.buffer.memory is not device.default])
        try:
            # Ctrl-C may skip the end of a provider's `np.errstate`, so it runs in its own context.
            context = Context(work, queue, self._settings, places)
            run = copy_context().run
            results: Sequence[Data]
            # A PerShapeProgram may compile first, and takes the lock itself after that.
            if device.exclusive and not isinstance(step.program, PerShapeProgram):
                results = queue.run_exclusively(run, step.program.run, inputs, context)
            else:
                results = run(step.program.run, inputs, context)
        except Replanned as replanned:
            return self._run_instead(step, replanned)
        except Exception as error:
            device.reraise(error, f"running {step}")
        if work.trace is not None:
            queue.mark_busy()
            end_ns = work.synchronized_time_ns()
            work.trace.record_program(str(step.backend), step.partition, start_ns, end_ns)
        check_results(step, results)
        return results

    def _run_instead(self, step: ProgramStep, replanned: Replanned) -> list[Data]:
        """Run a declined partition elsewhere, and put its results where later steps expect them."""
        settings = self._settings
        if self._work.trace is not None:
            from ortcore._execution.trace import Trace  # A session that has one has imported it.

            if isinstance(settings.profiler, Trace):
                settings = replace(settings, profiler=settings.profiler.for_plan(replanned.plan))
        try:
            results = Run(self._work, settings, {}).execute(replanned.plan, replanned.inputs, {})
            return [to_device(data, step.backend.device, self._work) for data in results]
        finally:
            self._work.synchronize()  # The plan may be evicted as soon as we let go.

    def run_control(self, step: ControlStep, known: Mapping[Value, Data]) -> list[Data]:
        self._settings.check_cancelled()
        inner = Run(self._work, self._settings, {})
        captured: CapturedCopies = {}

        def run_body(name: str, inputs: Sequence[Data]) -> list[Data]:
            self._settings.check_cancelled()
            body = step.bodies[name]
            outer = [known[value] for value in body.graph.captures]
            return inner.execute(body, [*inputs, *outer], captured)

        inputs = [None if value is None else known[value] for value in step.node.inputs]
        return ControlFlow(step.node, run_body, self._work).run(inputs)


def _if_writable(place: Destination, device: DeviceState, work: PendingWork) -> Destination:
    if not isinstance(place, Tensor):
        return place if place is not None and (place.device is device or device.is_host) else None
    if not device.can_use(place.buffer):
        return None
    if (owner := owner_of(place.buffer)) is not device:
        work.wait_for(owner)
    return place
