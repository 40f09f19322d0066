"""If, Loop and Scan, over bodies that may run on any devices.

State stays wherever a body leaves it. Conditions, scanned inputs and scanned outputs go through
the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from ortcore._execution.accumulators import appended_state
from ortcore._execution.results import describe_data
from ortcore._memory.copies import to_host
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Data, Node, Tensor, TensorType, Value

# How often a loop waits for its devices, so that what their queues hold stays bounded.
_TURNS_BETWEEN_WAITS = 64


def _as_list(sequence: Data) -> list[Data]:
    return cast(list[Data], sequence)


class ControlFlow:
    def __init__(
        self, node: Node, run_body: Callable[[str, Sequence[Data]], list[Data]], work: PendingWork
    ) -> None:
        self._node = node
        self._run_body = run_body
        self._work = work

    def run(self, inputs: Sequence[Data]) -> list[Data]:
        if self._node.op_type == "If":
            taken = self._scalar(inputs[0], "condition")
            return self._run_body("then_branch" if taken else "else_branch", [])
        return self._loop(inputs) if self._node.op_type == "Loop" else self._scan(inputs)

    def _loop(self, inputs: Sequence[Data]) -> list[Data]:
        trips, condition = [*inputs, None, None][:2]
        limit = None if trips is None else self._scalar(trips, "trip count")
        if condition is None:
            condition = Tensor.from_numpy(np.array(True))
        state = list(inputs[2:])
        scanned: Sequence[Value] = self._node.attributes["body"].outputs[1 + len(state) :]
        turns: list[list[Array]] = []
        appended = {index: [*_as_list(state[index])] for index in appended_state(self._node)}
        state = [[] if index in appended else data for index, data in enumerate(state)]
        turn = 0
        while (limit is None or turn < limit) and self._scalar(condition, "condition"):
            number = Tensor.from_numpy(np.array(turn, np.int64))
            condition, *results = self._turn(turn, [number, condition, *state])
            if scanned:
                turns.append([self._array(data) for data in results[len(state) :]])
            state = results[: len(state)]
            for index, items in appended.items():
                items += _as_list(state[index])
                state[index] = []
            turn += 1
        state = [appended.get(index, data) for index, data in enumerate(state)]
        stacks = [
            self._stack([row[index] for row in turns], value, index, 0)
            for index, value in enumerate(scanned)
        ]
        return [*state, *stacks]

    def _scan(self, inputs: Sequence[Data]) -> list[Data]:
        count = self._node.attributes["num_scan_inputs"]
        state = list(inputs[: len(inputs) - count])
        scanned: Sequence[Value] = self._node.attributes["body"].outputs[len(state) :]
        sources = []
        for data, (axis, step) in zip(
            inputs[len(state) :], self._ways("input", count), strict=True
        ):
            array = self._array(data)
            sources.append(np.moveaxis(array, self._axis(axis, array.ndim), 0)[::step])
        if len(lengths := {len(source) for source in sources}) != 1:
            raise self._error(f"its scanned inputs have lengths {sorted(lengths)}, not one length")
        turns = []
        for turn in range(lengths.pop()):
            items = [Tensor.from_numpy(source[turn, ...]) for source in sources]
            results = self._turn(turn, [*state, *items])
            turns.append([self._array(data) for data in results[len(state) :]])
            state = results[: len(state)]
        stacks = [
            self._stack([row[index] for row in turns[::step]], scanned[index], index, axis)
            for index, (axis, step) in enumerate(self._ways("output", len(scanned)))
        ]
        return [*state, *stacks]

    def _turn(self, turn: int, inputs: Sequence[Data]) -> list[Data]:
        if turn % _TURNS_BETWEEN_WAITS == _TURNS_BETWEEN_WAITS - 1:
            self._work.synchronize()
        return self._run_body("body", inputs)

    def _ways(self, side: str, count: int) -> list[tuple[int, int]]:
        """The axis of each scanned input or output, and 1 or -1 for its direction."""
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
