"""The fast path for a plan that is a single program on the host, where overhead matters most."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from contextvars import copy_context
from typing import Any

from ortcore._execution.context import Context, Destination, RunSettings
from ortcore._execution.delivery import OutputDelivery, writable_array
from ortcore._execution.prepared import PreparedBinding, note_owner
from ortcore._execution.results import check_results, conforms
from ortcore._memory.copies import tensors_in
from ortcore._memory.failed_outputs import failures, has_failed
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.plan import Replanned
from ortcore_providers import (
    Data,
    ElementType,
    MapType,
    SequenceType,
    Tensor,
    TensorType,
    Value,
)
from ortcore_providers._for_core import FastIoCheck


class DirectRun:
    """Calls the program directly. Each method returns None if the general path is needed."""

    def __init__(self, compiled: CompiledSession) -> None:
        (self._step,) = compiled.plan.program_steps()
        backend, partition = self._step.backend, self._step.partition
        outputs = compiled.plan.graph.outputs
        order = [partition.outputs.index(value) for value in outputs]
        self._order = None if order == sorted(order) else order
        self._device = backend.device
        self._host = compiled.host
        self._to_tensors = _fast_check(partition.inputs).to_tensors
        self._to_arrays = _fast_check(partition.outputs).to_arrays
        self._declared = {v.name: (index, v.type) for index, v in enumerate(partition.inputs)}
        self._run = self._step.program.run
        # With no stream there is nothing to wait for, so one context serves every run.
        work = PendingWork(self._host, {backend.device: (backend.arena, None)})
        self._context = Context(work, work.queue(backend.device), RunSettings(), ())
        self._work = work
        positions = {str(index): index for index in range(len(outputs))}
        self._unbound = PreparedBinding(
            work, [], {}, dict.fromkeys(positions), positions, self._context, set()
        )

    @staticmethod
    def of(compiled: CompiledSession) -> DirectRun | None:
        plan = compiled.plan
        steps = plan.program_steps()
        if len(steps) != 1 or len(list(plan.walk())) != 1:
            return None
        graph, partition, device = plan.graph, steps[0].partition, steps[0].backend.device
        if not device.is_host or set(partition.inputs) != set(graph.inputs):
            return None
        if device.exclusive or steps[0].backend.checks_range:
            return None
        if len(graph.outputs) != len(partition.outputs) or {*graph.outputs} != {*partition.outputs}:
            return None
        tensors = [*graph.inputs, *(value for value in graph.outputs if not _is_maps(value))]
        if not all(isinstance(value.type, TensorType) for value in tensors):
            return None
        if (stream := device.borrow_stream()) is not None:
            device.return_stream(stream)
            return None
        return DirectRun(compiled)

    def run(self, feed: object) -> list[Any] | None:
        try:
            inputs = self._to_tensors(feed)
        except MemoryError:
            return None  # The general path will name the input.
        if inputs is None or self._device.fault is not None:
            return None
        try:
            results = copy_context().run(self._run, inputs, self._context)
        except Replanned:
            return None
        except Exception as error:
            self._device.reraise(error, f"running {self._step}")
        if not (arrays := self._to_arrays(results)):
            arrays = [*map(_owned_by_caller, self._deliver(results, self._unbound).values())]
        return arrays if self._order is None else [arrays[index] for index in self._order]

    def prepare(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Destination],
        order: Mapping[str, int],
        in_place: Collection[str],
    ) -> PreparedBinding | None:
        """Prepare a binding whose types have been checked. `order` numbers the model's outputs."""
        types = {value.element_type for value in self._step.partition.outputs}
        if None in types or ElementType.STRING in types:
            return None
        given = [inputs.get(value.name) for value in self._step.partition.inputs]
        if not all(map(conforms, given, [value.type for value in self._step.partition.inputs])):
            return None  # An input that is planned as a scalar may be bound to any tensor.
        bound = [place for place in outputs.values() if place is not None]
        devices = {self._device}
        if not all(note_owner(tensor, devices) for tensor in (*given, *bound)):
            return None
        if bound and OutputDelivery(given, outputs, in_place).over_inputs:
            return None
        moved = self._order
        positions = {name: moved[order[name]] if moved else order[name] for name in outputs}
        prepared = PreparedBinding(
            self._work,
            given,
            self._declared,
            dict(outputs),
            positions,
            self._context,
            devices,
            in_place,
        )
        if bound:
            places: list[Destination] = [None] * len(self._step.outputs)
            for name, position in positions.items():
                places[position] = outputs[name]
            queue, values = self._work.queue(self._device), self._step.partition.outputs
            prepared.context = Context(self._work, queue, RunSettings(), places)
            prepared.fresh = [index for index, place in enumerate(places) if place is None]
            prepared.fresh_check = _fast_check([values[index] for index in prepared.fresh])
        return prepared

    def run_prepared(
        self, prepared: PreparedBinding, settings: RunSettings | None
    ) -> dict[str, Data] | None:
        if prepared.token is not self._work:
            return None
        for device in prepared.devices:
            if device.unfinished or device.fault is not None:
                return None
        if failures and _touches_failed_output(prepared):
            return None
        context = prepared.context
        if settings is not None:
            settings.check_cancelled()
            queue = self._work.queue(self._device)
            context = Context(self._work, queue, settings, context.bound_outputs)
        try:
            results = copy_context().run(self._run, [*prepared.inputs], context)
        except Replanned:
            return None
        except Exception as error:
            self._device.reraise(error, f"running {self._step}")
        if prepared.fresh_check is not None and type(results) is list:
            results = [*results]  # The check moves its items, and the program may keep its list.
            delivered = prepared.are_delivered(results)
        else:
            delivered = prepared.fresh_check is None and bool(self._to_arrays(results))
        if delivered:
            return {name: results[position] for name, position in prepared.positions.items()}
        return self._deliver(results, prepared)

    def _deliver(self, results: Sequence[Data], binding: PreparedBinding) -> dict[str, Data]:
        """The slow path, for results that are wrong, shared, or not where they are wanted."""
        check_results(self._step, results)
        wanted = {name: results[position] for name, position in binding.positions.items()}
        with PendingWork(self._host) as work:
            delivery = OutputDelivery(binding.inputs, binding.outputs, binding.in_place)
            delivered = delivery.deliver(wanted, work)
        return dict(zip(binding.outputs, delivered, strict=True))


def _owned_by_caller(data: Data) -> Any:
    return writable_array(data) if isinstance(data, Tensor) else copy.deepcopy(data)


def _touches_failed_output(prepared: PreparedBinding) -> bool:
    tensors = tensors_in([*prepared.inputs, *prepared.context.bound_outputs])
    return any(map(has_failed, tensors))


def _is_maps(value: Value) -> bool:
    return isinstance(value.type, SequenceType) and isinstance(value.type.element, MapType)


def _fast_check(values: Sequence[Value]) -> FastIoCheck:
    return FastIoCheck([(value.name, value.element_type or 0, _sizes(value)) for value in values])


def _sizes(value: Value) -> list[int] | None:
    if value.shape is None:
        return None
    return [size if isinstance(size, int) else -1 for size in value.shape]
