"""Plans one stage as a flat list of calls into the array library, and makes those calls."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ortcore_providers._contract.contexts import RunContext
from ortcore_providers._errors import Fail, InvalidArgument, OrtError, OutOfMemory
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._kernels.arrays.library import ArrayLibrary
from ortcore_providers._kernels.arrays.table import ArrayOperation, Entry, Function
from ortcore_providers._kernels.plan import Plan
from ortcore_providers._kernels.schedule import EMPTY_SLOT, Schedule, Stage, Task
from ortcore_providers._kernels.standard_forms import standard_node
from ortcore_providers._kernels.steps import kernel_failure, time_after_sync
from ortcore_providers._kernels.table import Kernel
from ortcore_providers._native import byte_count
from ortcore_providers._operators.symbolic import Shape


class _Call(NamedTuple):
    function: Function
    arguments: Callable[[list[Any]], Sequence[Any]]
    """Picks the function's arguments from the slots."""
    result: int | tuple[int | None, ...]
    """The slot of its result, or of each of its results."""
    drops: Sequence[int]
    node: Node | None


class ArrayPlan(Plan):
    """A run's slots are the schedule's, then a flag for each output, then the arrays to verify.

    A flag says whether the output is bound to the input that it may be computed in.
    """

    def __init__(
        self,
        backend: Any,
        schedule: Schedule,
        stage: Stage,
        shapes: Mapping[Value, Shape],
        arrays: Mapping[Value, Array],
    ) -> None:
        self._backend = backend
        self._library: ArrayLibrary = backend.library
        self._first_flag = len(schedule.initial)
        self.first_check = self._first_flag + len(schedule.graph.outputs) + 1
        self.checks: list[tuple[Node, Callable[[Array], None]]] = []
        self.captured: Function | None = None
        self.has_run = False
        self._calls: list[_Call] = []
        self._tasks = {task.node: task for task in stage.tasks}
        super().__init__(schedule, stage, shapes, arrays)
        if backend.arena is not None and backend.arena.limit is not None:
            self._check_limit(stage, backend.arena.limit)

    def run(self, slots: list[Any], context: RunContext | None) -> None:
        """Make the calls. The first time, their results are checked against the shape rules."""
        slots[self.first_check :] = [None] * len(self.checks)
        watch = context and (not self.has_run or context.profiler or context.cancellation)
        node = None
        try:
            for function, arguments, result, drops, node in self._calls:
                if watch and context and node:
                    function = functools.partial(self._watch, function, node, context)
                if isinstance(result, int):
                    slots[result] = function(*arguments(slots))
                else:
                    _assign(slots, result, function(*arguments(slots)))
                for slot in drops:
                    slots[slot] = None
        except OrtError:
            raise
        except Exception as error:
            raise kernel_failure(cast(Node, node), error) from error
        self.has_run = True

    def verify(self, arrays: Sequence[Any]) -> None:
        for (node, check), array in zip(self.checks, arrays, strict=True):
            try:
                check(self._library.to_numpy(array))
            except ValueError as error:
                raise InvalidArgument(f"{node} failed: {error}.") from None

    def _watch(self, function: Function, node: Node, context: RunContext, *arrays: Any) -> Any:
        context.check_cancelled()
        profiler = context.profiler
        start = time_after_sync(context) if profiler else 0
        result = function(*arrays)
        if profiler:
            self._tasks[node].record(profiler, start, time_after_sync(context), self.shapes)
        results = result if isinstance(result, list | tuple) else [result]
        for value, array in zip(node.outputs, results, strict=False):
            if value is not None and value.element_type is not None:
                shape, dtype = self.shapes[value], self._library.dtypes[value.element_type]
                if tuple(array.shape) != shape or array.dtype != dtype:
                    raise Fail(
                        f"{node} gave {array.dtype}{[*array.shape]}, where "
                        f"{value.element_type}{[*shape]} is expected."
                    )
        return result

    def _add_steps(self, geometries: Sequence[tuple[Task, Any]]) -> None:
        slots = self._schedule.slots
        for task, geometry in geometries:
            try:
                for value in task.uploads:
                    upload = _returning(self._library.from_numpy(self.arrays[value]))
                    self._calls.append(_Call(upload, _picker([]), slots[value], (), None))
                if task.kernel is not None:
                    self._calls.append(self._kernel_call(task, task.kernel, geometry))
                elif not task.on_host:
                    self._calls.append(self._view_call(task))
            except OrtError:
                raise
            except Exception as error:
                raise kernel_failure(task.node, error) from error

    def _view_call(self, task: Task) -> _Call:
        slots, source, (target,) = self._schedule.slots, task.operands[0], task.node.writes
        reshape, shape = self._library.xp.reshape, self.shapes[target]
        function = (lambda x: x) if shape == self.shapes[source] else lambda x: reshape(x, shape)
        return _Call(function, _picker([slots[source]]), slots[target], task.drops, task.node)

    def _kernel_call(self, task: Task, kernel: Kernel, geometry: Any) -> _Call:
        node, slots = task.node, self._schedule.slots
        results = [None if value is None else slots[value] for value in node.outputs]
        while results[-1] is None:
            results.pop()
        if all(0 in self.shapes[value] for value in node.writes):
            empties = [value and self._empty(value) for value in node.outputs[: len(results)]]
            return _Call(_returning(empties), _picker([]), tuple(results), task.drops, node)

        given = standard_node(node, geometry)
        op = ArrayOperation(given, geometry, task.prepared, self._backend, self.shapes, self.arrays)
        function = cast(Entry, kernel.function).build(op)
        self.host_nbytes += op._constant_nbytes
        if op._check is not None:
            results.append(self.first_check + len(self.checks))
            self.checks.append((node, op._check))
        arguments = [self._flag_slot(node, output) for output in kernel.in_place]
        arguments += [
            slots[task.operands[index]] if index in task.operands else EMPTY_SLOT
            for index in kernel.arguments(node)
            if index not in kernel.host
        ]
        result = cast(int, results[0]) if len(results) == 1 else tuple(results)
        return _Call(function, _picker(arguments), result, task.drops, node)

    def _flag_slot(self, node: Node, position: int) -> int:
        """The last flag is always False."""
        schedule = self._schedule
        value = node.outputs[position] if position < len(node.outputs) else None
        if value is None or value not in schedule.destinations:
            return self.first_check - 1
        return self._first_flag + schedule.destinations[value][0]

    def _empty(self, value: Value) -> Any:
        library = self._library
        assert value.element_type is not None
        dtype = library.dtypes[value.element_type]
        return library.xp.empty(self.shapes[value], dtype=dtype, device=library.device)

    def _check_limit(self, stage: Stage, limit: int) -> None:
        """The library allocates the values between nodes, so the arena cannot refuse them."""
        live: dict[int, int] = {}
        for task in stage.tasks:
            for value in task.node.writes if not task.on_host else ():
                nbytes = byte_count(cast(int, value.element_type), self.shapes[value])
                live[self._schedule.slots[value]] = nbytes
            if task.kernel is not None and (total := sum(live.values())) > limit:
                raise OutOfMemory(
                    f"{task.node} needs {total} bytes for the values that are then live, "
                    f"but the session's memory limit is {limit}."
                )
            for slot in task.drops:
                live.pop(slot, None)


def _returning(result: Any) -> Function:
    return lambda: result


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter` returns a sequence only for several items, or for a slice."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _assign(slots: list[Any], targets: Sequence[int | None], results: Sequence[Any]) -> None:
    for index, slot in enumerate(targets):
        if slot is not None:
            slots[slot] = results[index]
