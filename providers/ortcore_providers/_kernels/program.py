"""Runs a schedule, planning once for each set of input shapes."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ortcore_providers._contract.contexts import RunContext
from ortcore_providers._contract.roles import Program
from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Value
from ortcore_providers._kernels.plan import Plan
from ortcore_providers._kernels.schedule import Schedule, Stage
from ortcore_providers._native import Tensor
from ortcore_providers._operators.symbolic import Shape

# Sequence lengths vary a lot. A plan for MiniLM's 800 nodes takes about 200 KB.
_MAX_PLANS = 64
_MAX_HOST_NBYTES = 64 << 20
# Host operands larger than this are data, which is unlikely to come twice.
_MAX_KEY_NBYTES = 1 << 16


class KernelProgram(Program):
    """A partition as a sequence of kernels. Made by `KernelBackend.compile`."""

    def __init__(self, backend: Any, schedule: Schedule) -> None:
        self.host_inputs = schedule.host_inputs
        self.host_outputs = schedule.host_outputs
        self.aliases = schedule.aliases
        self._backend = backend
        self._schedule = schedule
        self._keyed = [schedule.graph.inputs.index(value) for value in schedule.stages[0].reads]
        # Each call on it is atomic, so it needs no lock that a fork could leave held.
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        """Pass the run to `KernelBackend.run`, which by default calls `launch`."""
        outputs: Sequence[Data] = self._backend.run(self, inputs, context)
        return outputs

    def signature(self, inputs: Sequence[Any]) -> Hashable | None:
        """Return a key that is equal for runs that launch the same kernels on the same shapes.

        Their uploads and host outputs are then equal too, so a device may record one run and
        replay it. It returns None if the launches depend on the data.
        """
        return self._first_key(inputs) if len(self._schedule.stages) == 1 else None

    def launch(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Data]:
        """Call the kernels in order. They are given `context`, and all memory comes from it."""
        schedule, backend = self._schedule, self._backend
        slots: list[Any] = schedule.initial.copy()
        for slot, tensor in zip(schedule.input_slots, inputs, strict=True):
            slots[slot] = tensor

        key = self._first_key(inputs)
        plan = self._cached_plan(key) or self._cache_plan(key, self._first_plan(inputs))
        for step in plan.steps:
            step(slots, context, backend)
        for stage in schedule.stages[1:]:
            arrays = [context.download(slots[schedule.slots[value]]) for value in stage.reads]
            key = extend_key(key, arrays)
            plan = self._cached_plan(key) or self._cache_plan(
                key, self._next_plan(plan, stage, arrays)
            )
            for step in plan.steps:
                step(slots, context, backend)

        return [
            Tensor.from_numpy(np.array(plan.arrays[value], order="C"))
            if index in self.host_outputs
            else slots[schedule.slots[value]]
            for index, value in enumerate(schedule.graph.outputs)
        ]

    def describe_steps(self) -> Sequence[StepDescription]:
        return [task.describe() for stage in self._schedule.stages for task in stage.tasks]

    def close(self) -> None:
        self._plans.clear()
        self._schedule.initial.clear()
        self._schedule.arrays.clear()
        self._schedule.stages.clear()

    def _first_key(self, inputs: Sequence[Tensor]) -> Hashable | None:
        shapes = tuple([tensor.shape for tensor in inputs])
        return (
            extend_key(shapes, [inputs[i].numpy() for i in self._keyed]) if self._keyed else shapes
        )

    def _first_plan(self, inputs: Sequence[Tensor]) -> Plan:
        schedule = self._schedule
        values = schedule.graph.inputs
        shapes = {value: tensor.shape for value, tensor in zip(values, inputs, strict=True)}
        arrays = {values[index]: _snapshot(inputs[index].numpy()) for index in self._keyed}
        return self._plan(schedule.stages[0], schedule.shapes | shapes, schedule.arrays | arrays)

    def _next_plan(self, last: Plan, stage: Stage, downloads: Sequence[Array]) -> Plan:
        arrays = dict(zip(stage.reads, map(_snapshot, downloads), strict=True))
        return self._plan(stage, last.shapes, last.arrays | arrays)

    def _plan(self, stage: Stage, shapes: dict[Value, Shape], arrays: dict[Value, Array]) -> Plan:
        return Plan(self._schedule, stage, shapes, arrays)

    def _cached_plan(self, key: Hashable | None) -> Plan | None:
        try:
            self._plans.move_to_end(key)
            return self._plans[key]
        except KeyError:
            return None

    def _cache_plan(self, key: Hashable | None, plan: Plan) -> Plan:
        if key is not None and plan.host_nbytes <= _MAX_HOST_NBYTES:
            self._plans[key] = plan
            # Another thread may be evicting too.
            with contextlib.suppress(KeyError, RuntimeError):
                while (
                    len(self._plans) > _MAX_PLANS
                    or sum(p.host_nbytes for p in [*self._plans.values()]) > _MAX_HOST_NBYTES
                ):
                    self._plans.popitem(last=False)
        return plan


def extend_key(key: Hashable | None, arrays: Sequence[Array]) -> Hashable | None:
    """Add the values of host operands to a key, which already determines their shapes."""
    if key is None or sum(array.nbytes for array in arrays) > _MAX_KEY_NBYTES:
        return None
    return key, *[array.tobytes() for array in arrays]


def _snapshot(array: Array) -> Array:
    copy = array.copy()
    copy.flags.writeable = False
    return copy
