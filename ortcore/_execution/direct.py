"""The short way through a plan that is one program on the host, where overhead shows most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortcore._execution.context import Context, RunSettings
from ortcore._execution.delivery import Delivery, writable_array
from ortcore._execution.results import check_results
from ortcore._memory.copies import tensors_in
from ortcore._memory.work import Work
from ortcore._planning.preparation import Preparation
from ortcore_providers import Data, TensorType, Value
from ortcore_providers._native import Gate


class DirectRun:
    """Arrays in and arrays out, through the native gate."""

    def __init__(self, preparation: Preparation) -> None:
        (self._step,) = preparation.plan.program_steps()
        backend, partition = self._step.backend, self._step.partition
        outputs = preparation.plan.graph.outputs
        order = [partition.outputs.index(value) for value in outputs]
        self._order = None if order == sorted(order) else order
        self._device = backend.device
        self._host = preparation.host
        self._admit = _gate(partition.inputs).admit
        self._release = _gate(partition.outputs).release
        self._run = self._step.program.run
        # With no stream there is nothing to wait for, so one context serves every run.
        work = Work(self._host, {backend.device: (backend.arena, None)})
        self._context = Context(work, work.queue(backend.device), RunSettings(), ())

    @staticmethod
    def of(preparation: Preparation) -> DirectRun | None:
        plan = preparation.plan
        steps = plan.program_steps()
        if len(steps) != 1 or len(list(plan.walk())) != 1:
            return None
        graph, partition, device = plan.graph, steps[0].partition, steps[0].backend.device
        if not device.is_host or set(partition.inputs) != set(graph.inputs):
            return None
        if len(graph.outputs) != len(partition.outputs) or {*graph.outputs} != {*partition.outputs}:
            return None
        if not all(isinstance(value.type, TensorType) for value in graph.inputs + graph.outputs):
            return None
        if (stream := device.borrow_stream()) is not None:
            device.return_stream(stream)
            return None
        return DirectRun(preparation)

    def run(self, feed: object) -> list[Any] | None:
        inputs = self._admit(feed)
        if inputs is None or self._device.fault is not None:
            return None
        try:
            results = self._run(inputs, self._context)
        except Exception as error:
            self._device.reraise(error, f"running {self._step}")
        arrays = self._release(results) or self._release_slowly(results)
        return arrays if self._order is None else [arrays[index] for index in self._order]

    def _release_slowly(self, results: Sequence[Data]) -> list[Any]:
        check_results(self._step, results)
        named = {str(index): data for index, data in enumerate(results)}
        with Work(self._host) as work:
            delivered = Delivery([], dict.fromkeys(named)).deliver(named, work)
        return [writable_array(tensor) for tensor in tensors_in(delivered)]


def _gate(values: Sequence[Value]) -> Gate:
    return Gate([(value.name, value.element_type or 0, _sizes(value)) for value in values])


def _sizes(value: Value) -> list[int] | None:
    if value.shape is None:
        return None
    return [size if isinstance(size, int) else -1 for size in value.shape]
