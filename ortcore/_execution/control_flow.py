"""Runs If, Loop and Scan, whose bodies may run on any devices.

Loop state stays on the device that wrote it. Conditions, scanned inputs and scanned outputs go
through the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from ortcore._execution.accumulators import appended_state
from ortcore._execution.results import describe_data
from ortcore._memory.copies import to_host
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Data, Node, Tensor, TensorType, Value

# How often a loop waits for its devices, so that what their queues hold stays bounded.
_ITERATIONS_BETWEEN_WAITS = 64


class Operands(NamedTuple):
    """Which operands of an If, Loop or Scan the host reads, and which stay where they are."""

    on_host: slice
    """Node inputs that the host reads: the trip count, the condition or the scanned inputs."""
    state: slice
    """The node inputs that a loop carries. They have the same positions in the body's inputs."""
    tested: slice
    """The body output that the host tests: a Loop's condition."""
    carried: slice
    """The body outputs that are the next iteration's state."""
    stacked: slice
    """The body outputs that the host stacks."""

    @staticmethod
    def of(node: Node) -> Operands:
        if node.op_type == "Scan":
            count = len(node.inputs) - node.attributes["num_scan_inputs"]
            state = slice(count)
            return Operands(slice(count, None), state, slice(0), state, slice(count, None))
        end = 1 + len(node.inputs[2:])
        return Operands(slice(2), slice(2, None), slice(1), slice(1, end), slice(end, None))


def _as_list(sequence: Data) -> list[Data]:
    return cast(list[Data], sequence)


class ControlFlow:
    """Runs one If, Loop or Scan. `run_body` runs the body that an attribute names."""

    def __init__(
        self, node: Node, run_body: Callable[[str, Sequence[Data]], list[Data]], work: PendingWork
    ) -> None:
        self._node = node
        self._operands = Operands.of(node)
        self._run_body = run_body
        self._work = work

    def run(self, inputs: Sequence[Data]) -> list[Data]:
        if self._node.op_type == "If":
            taken = self._scalar(inputs[0], "condition")
            return self._run_body("then_branch" if taken else "else_branch", [])
        return self._loop(inputs) if self._node.op_type == "Loop" else self._scan(inputs)

    def _loop(self, inputs: Sequence[Data]) -> list[Data]:
        trips, condition = [*inputs[self._operands.on_host], None, None][:2]
        limit = None if trips is None else self._scalar(trips, "trip count")
        if condition is None:
            condition = Tensor.from_numpy(np.array(True))
        state = list(inputs[self._operands.state])
        scanned: Sequence[Value] = self._node.attributes["body"].outputs[self._operands.stacked]
        rows: list[list[Array]] = []
        appended = {index: [*_as_list(state[index])] for index in appended_state(self._node)}
        state = [[] if index in appended else data for index, data in enumerate(state)]
        iteration = 0
        while (limit is None or iteration < limit) and self._scalar(condition, "condition"):
            number = Tensor.from_numpy(np.array(iteration, np.int64))
            (condition,), state = self._iterate(iteration, [number, condition, *state], rows)
            for index, items in appended.items():
                items += _as_list(state[index])
                state[index] = []
            iteration += 1
        state = [appended.get(index, data) for index, data in enumerate(state)]
        stacks = [
            self._stack([row[index] for row in rows], value, index, 0)
            for index, value in enumerate(scanned)
        ]
        return [*state, *stacks]

    def _scan(self, inputs: Sequence[Data]) -> list[Data]:
        state, given = list(inputs[self._operands.state]), inputs[self._operands.on_host]
        scanned: Sequence[Value] = self._node.attributes["body"].outputs[self._operands.stacked]
        sources = []
        for data, (axis, step) in zip(given, self._scan_axes("input", len(given)), strict=True):
            array = self._array(data)
            sources.append(np.moveaxis(array, self._axis(axis, array.ndim), 0)[::step])
        if len(lengths := {len(source) for source in sources}) != 1:
            raise self._error(f"its scanned inputs have lengths {sorted(lengths)}, not one length")
        rows: list[list[Array]] = []
        for iteration in range(lengths.pop()):
            items = [Tensor.from_numpy(source[iteration, ...]) for source in sources]
            _, state = self._iterate(iteration, [*state, *items], rows)
        stacks = [
            self._stack([row[index] for row in rows[::step]], scanned[index], index, axis)
            for index, (axis, step) in enumerate(self._scan_axes("output", len(scanned)))
        ]
        return [*state, *stacks]

    def _iterate(
        self, iteration: int, inputs: Sequence[Data], rows: list[list[Array]]
    ) -> tuple[list[Data], list[Data]]:
        """Run the body, and add its scanned outputs to `rows`. Return its condition and state."""
        if (iteration + 1) % _ITERATIONS_BETWEEN_WAITS == 0:
            self._work.synchronize()
        results = self._run_body("body", inputs)
        if scanned := results[self._operands.stacked]:
            rows.append([self._array(data) for data in scanned])
        return results[self._operands.tested], results[self._operands.carried]

    def _scan_axes(self, side: str, count: int) -> list[tuple[int, int]]:
        """Return the axis of each scanned input or output, and 1 or -1 for its direction."""
        axes = self._node.attributes.get(f"scan_{side}_axes") or (0,) * count
        directions = self._node.attributes.get(f"scan_{side}_directions") or (0,) * count
        if not len(axes) == len(directions) == count:
            raise self._error(
                f"it has {len(axes)} axes and {len(directions)} directions for {count} {side}s"
            )
        return [(axis, -1 if back else 1) for axis, back in zip(axes, directions, strict=True)]

    def _stack(self, arrays: list[Array], value: Value, index: int, axis: int) -> Tensor:
        if not isinstance(value.type, TensorType):
            raise self._error(f"its scanned output {value.name!r} is {value.type}, not a tensor")
        if not arrays:
            known = self._node.attributes.get(f"item_shape_{index}", value.shape)
            shape = [size if isinstance(size, int) else 0 for size in known or ()]
            shape.insert(0 if known is None else self._axis(axis, len(shape) + 1), 0)
            return Tensor.from_numpy(np.empty(shape, value.type.element_type.dtype))
        if len(shapes := list(dict.fromkeys(array.shape for array in arrays))) > 1:
            raise self._error(
                f"its scanned output {value.name!r} changed shape from {list(shapes[0])} "
                f"to {list(shapes[1])}"
            )
        return Tensor.from_numpy(np.stack(arrays, self._axis(axis, arrays[0].ndim + 1)))

    def _axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise self._error(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def _array(self, data: Data) -> Array:
        if not isinstance(data, Tensor):
            raise self._error(f"it was given {describe_data(data)}, where a tensor is expected")
        return to_host(data, self._work).numpy()

    def _scalar(self, data: Data, role: str) -> int:
        array = self._array(data)
        if array.size != 1:
            raise self._error(f"its {role} has the shape {list(array.shape)}, not one element")
        return int(array.item())

    def _error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self._node}: {problem}.")
