"""Runs a schedule on an array library. Only a partition's inputs and outputs are converted."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ortcore_providers._contract.contexts import RunContext
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Value
from ortcore_providers._kernels.arrays.library import INTEGERS, ArrayLibrary
from ortcore_providers._kernels.arrays.plan import ArrayPlan
from ortcore_providers._kernels.program import KernelProgram, extend_key
from ortcore_providers._kernels.schedule import Schedule, Stage
from ortcore_providers._native import Tensor
from ortcore_providers._operators.symbolic import Shape

# Indices and divisors up to this size are checked once for each plan, and not in each run.
_MAX_KNOWN_INTEGERS = 4096


class ArrayProgram(KernelProgram):
    def __init__(self, backend: Any, schedule: Schedule) -> None:
        super().__init__(backend, schedule)
        self._library: ArrayLibrary = backend.library
        self._initial: list[Any] | None = None
        graph, slots = schedule.graph, schedule.slots
        tasks = [task for stage in schedule.stages for task in stage.tasks]
        used = {value for task in tasks for value in task.operands.values()}
        for value in used:
            if (constant := value.constant) is not None:
                most = _MAX_KNOWN_INTEGERS if constant.element_type in INTEGERS else 1
                if constant.size <= most:
                    schedule.arrays[value] = constant.numpy()
        used.update(graph.outputs, *(stage.reads for stage in schedule.stages[1:]))
        self._loaded = [
            (index, slots[value])
            for index, value in enumerate(graph.inputs)
            if value in used and index not in self.host_inputs
        ]
        self._stored = [
            (index, value, slots[value])
            for index, value in enumerate(graph.outputs)
            if index not in self.host_outputs
        ]

    def launch(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Data]:
        library, schedule = self._library, self._schedule
        key = self._first_key(inputs)
        with np.errstate(all="ignore"):  # For the libraries that are built on NumPy.
            found = self._cached_plan(key) or self._cache_plan(key, self._first_plan(inputs))
            plan = cast(ArrayPlan, found)
            arrays = [library.load(inputs[index]) for index, _ in self._loaded]
            if (captured := self._captured(plan, context)) is not None:
                results = captured(*arrays)
                plan.verify(results[len(self._stored) :])
                return self._deliver(plan, results, context)

            slots = self._slots(arrays)
            for output, source in self.aliases.items() if context.bound_outputs else ():
                bound = context.bound_outputs[output]
                slots[len(schedule.initial) + output] = _is_same(bound, inputs[source])
            plan.run(slots, context)
            for stage in schedule.stages[1:]:
                plan.verify(slots[plan.first_check :])
                reads = [library.to_numpy(slots[schedule.slots[value]]) for value in stage.reads]
                key = extend_key(key, reads)
                found = self._cached_plan(key) or self._cache_plan(
                    key, self._next_plan(plan, stage, reads)
                )
                plan = cast(ArrayPlan, found)
                plan.run(slots, context)
            plan.verify(slots[plan.first_check :])
            return self._deliver(plan, [slots[slot] for _, _, slot in self._stored], context)

    def close(self) -> None:
        self._initial = None
        super().close()

    def _plan(
        self, stage: Stage, shapes: dict[Value, Shape], arrays: dict[Value, Array]
    ) -> ArrayPlan:
        return ArrayPlan(self._backend, self._schedule, stage, shapes, arrays)

    def _slots(self, arrays: Sequence[Any]) -> list[Any]:
        if self._initial is None:  # Weights are ready only once the session has been created.
            schedule, load = self._schedule, self._library.load
            weights = [None if tensor is None else load(tensor) for tensor in schedule.initial]
            self._initial = weights + [False] * (len(schedule.graph.outputs) + 1)
        slots = self._initial.copy()
        for (_, slot), array in zip(self._loaded, arrays, strict=True):
            slots[slot] = array
        return slots

    def _captured(self, plan: ArrayPlan, context: RunContext) -> Any:
        """A plan is captured at its second run, unless later stages depend on its data."""
        if not plan.has_run or context.profiler or len(self._schedule.stages) > 1:
            return None
        if not self._backend.captures(context):
            return None
        if plan.captured is None:
            # With no cycle, what was recorded is freed as soon as the plan is dropped.
            compute = functools.partial(self._compute, weakref.proxy(plan))
            plan.captured = self._backend.capture(compute)
        return plan.captured

    def _compute(self, plan: ArrayPlan, *arrays: Any) -> list[Any]:
        slots = self._slots(arrays)
        plan.run(slots, None)
        return [slots[slot] for _, _, slot in self._stored] + slots[plan.first_check :]

    def _deliver(self, plan: ArrayPlan, results: Sequence[Any], context: RunContext) -> list[Data]:
        values = self._schedule.graph.outputs
        outputs: list[Data] = [None] * len(values)
        for index in self.host_outputs:
            outputs[index] = Tensor.from_numpy(np.array(plan.arrays[values[index]], order="C"))
        for (index, value, _), array in zip(self._stored, results, strict=False):
            element_type = cast(ElementType, value.element_type)
            outputs[index] = tensor = context.output(index, element_type, plan.shapes[value])
            if tensor.nbytes:
                self._library.store(array, tensor)
        return outputs


def _is_same(bound: Tensor | None, source: Tensor) -> bool:
    return bound is not None and bound.address == source.address != 0
