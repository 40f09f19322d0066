"""Plans one stage for given input shapes: its host values, its output shapes and its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_providers._contract.contexts import ProvisionalShape
from ortcore_providers._errors import InvalidArgument
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._kernels.placement import is_shape_query
from ortcore_providers._kernels.schedule import EMPTY_SLOT, Schedule, Stage, Task
from ortcore_providers._kernels.standard_forms import placeholder_shapes, standard_node
from ortcore_providers._kernels.steps import Launch, Result, Step, Upload, View
from ortcore_providers._kernels.table import Kernel
from ortcore_providers._native import byte_count
from ortcore_providers._operators.host import evaluate
from ortcore_providers._operators.index import OPERATORS
from ortcore_providers._operators.symbolic import Shape


class Plan:
    """The steps of one stage. Building it checks every operand before any kernel is launched."""

    def __init__(
        self,
        schedule: Schedule,
        stage: Stage,
        shapes: Mapping[Value, Shape],
        arrays: Mapping[Value, Array],
    ) -> None:
        self._schedule = schedule
        self.shapes = dict(shapes)
        self.arrays = dict(arrays)
        geometries = [(task, self._resolve(task)) for task in stage.tasks]
        self.host_nbytes = sum(
            array.nbytes for value, array in self.arrays.items() if value.constant is None
        )
        self.steps: list[Step] = []
        self._add_steps(geometries)

    def _add_steps(self, geometries: Sequence[tuple[Task, Any]]) -> None:
        slots = self._schedule.slots
        for task, geometry in geometries:
            self.steps += [Upload(self.arrays[value], slots[value]) for value in task.uploads]
            if task.kernel is not None:
                self.steps.append(self._launch(task, task.kernel, geometry))
            elif not task.on_host:
                source, (target,) = task.operands[0], task.node.writes
                view = View(slots[source], slots[target], self.shapes[target], task.drops)
                self.steps.append(view)

    def _resolve(self, task: Task) -> Any:
        """Record the shapes of a task's outputs, and return its geometry."""
        node, kernel = task.node, task.kernel
        if task.on_host:
            for value, array in zip(node.outputs, self._evaluate(node), strict=False):
                if value is not None:
                    array.flags.writeable = False
                    self.arrays[value], self.shapes[value] = array, array.shape
            return None

        operator = OPERATORS[node.operator] if kernel is None else kernel.operator
        by_value = {*operator.resolved, *operator.host}
        if kernel is not None and kernel.rule is not None:
            by_value |= kernel.host
        operands = [
            value and (self.arrays[value] if index in by_value else self.shapes[value])
            for index, value in enumerate(node.inputs)
        ]
        try:
            shapes, geometry = operator.rule(node, *operands)
            if len(shapes) < len(node.outputs):
                raise ValueError(f"its rule gave {len(shapes)} shapes for {len(node.outputs)}")
            for value, shape in zip(node.outputs, shapes, strict=False):
                if value is not None and value.element_type is not None:
                    byte_count(value.element_type, shape)
                    self.shapes[value] = tuple(shape)
        except (ValueError, ArithmeticError) as error:
            given = ", ".join("none" if v is None else str([*self.shapes[v]]) for v in node.inputs)
            reason = str(error).rstrip(".")
            raise InvalidArgument(
                f"{node} cannot take inputs of shape {given}: {reason}."
            ) from None
        return geometry

    def _evaluate(self, node: Node) -> Sequence[Array]:
        if not is_shape_query(node):
            return evaluate(node, [None if v is None else self.arrays[v] for v in node.inputs])
        (shape,), elements = OPERATORS[node.operator].rule(node, self.shapes[node.reads[0]])
        return [np.array(elements, np.int64).reshape(shape)]

    def _launch(self, task: Task, kernel: Kernel, geometry: Any) -> Launch:
        node, slots = task.node, self._schedule.slots
        positions = kernel.arguments(node)
        arguments = [
            slots[task.operands[i]] if i in task.operands else EMPTY_SLOT for i in positions
        ]
        host_arguments = [
            (argument, self.arrays[value])
            for argument, index in enumerate(positions)
            if index in kernel.host and (value := node.inputs[index]) is not None
        ]
        has_work = any(0 not in self.shapes[value] for value in node.writes)
        results = [None if value is None else self._result(value) for value in node.outputs]
        function = kernel.function if has_work else None
        given, reshaped = standard_node(node, geometry), placeholder_shapes(node, self.shapes)
        if has_work and given is not node and kernel.prepare is not None:
            raise InvalidArgument(
                f"{node} cannot take an input of shape {[*self.shapes[node.reads[0]]]}: "
                "its kernel was prepared for a window that does not fit in it."
            )
        return Launch(
            task,
            given,
            function,
            arguments,
            host_arguments,
            reshaped,
            results,
            geometry,
            self.shapes,
        )

    def _result(self, value: Value) -> Result:
        slot, shape = self._schedule.slots[value], self.shapes[value]
        assert value.element_type is not None
        index, output = self._schedule.destinations.get(value, (None, value))
        # A view in a later stage has no shape yet, but its result must still not be workspace.
        output_shape = self.shapes.get(output, ProvisionalShape(shape))
        return Result(slot, value.element_type, shape, index, output_shape)
