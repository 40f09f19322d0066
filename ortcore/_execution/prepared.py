"""A binding that has been checked once, for many runs on the fast path."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ortcore._execution.context import Context, Destination
from ortcore._execution.results import conforms
from ortcore._memory.device import DeviceState, host_can_use, owner_of
from ortcore_providers import Buffer, Data, Tensor, ValueType
from ortcore_providers._for_core import FastIoCheck, overlap


@dataclass(eq=False, repr=False)
class PreparedBinding:
    """A binding's inputs and outputs, in the program's order.

    A decoder binds dozens of caches once, and two or three other tensors at every step. So one
    tensor can be replaced, at a cost that does not grow with the number of caches.
    """

    token: object
    """Identifies the `DirectRun` that made it, without keeping that one's weights alive."""
    inputs: list[Data]
    declared: Mapping[str, tuple[int, ValueType]]
    """The position and the type of each input."""
    outputs: dict[str, Destination]
    positions: Mapping[str, int]
    """The position of each output among the program's."""
    context: Context
    devices: set[DeviceState]
    in_place: Collection[str] = ()
    """The outputs that the program computes in their inputs' memory."""
    fresh: Sequence[int] = ()
    """If any output is bound to a tensor, the positions of those that are not."""
    fresh_check: FastIoCheck | None = None
    """Checks the outputs in `fresh`. It is None if no output is bound to a tensor."""

    # Where each state starts and ends, in order, and the memory of all other inputs and outputs.
    _states: list[int] = field(init=False)
    _sources: dict[int, Buffer] = field(init=False)
    _targets: dict[str, Buffer] = field(init=False)

    def __post_init__(self) -> None:
        bound = {n: place.buffer for n, place in self.outputs.items() if isinstance(place, Tensor)}
        states = [bound.pop(name) for name in self.in_place]
        starts = {buffer.host_address: buffer.nbytes for buffer in states if buffer.nbytes}
        self._states = sorted(edge for at, size in starts.items() for edge in (at, at + size))
        self._targets = bound
        self._sources = {
            index: data.buffer
            for index, data in enumerate(self.inputs)
            if isinstance(data, Tensor) and data.buffer.host_address not in starts
        }

    def replace_input(self, name: str, data: Data) -> bool:
        """Replace one input, or return False if the binding must be prepared again."""
        if name not in self.declared:
            return False
        index, declared = self.declared[name]
        if data is self.inputs[index]:
            return True
        if not isinstance(data, Tensor) or index not in self._sources:
            return False
        if not conforms(data, declared) or not self._admit(data, self._targets.values()):
            return False
        self.inputs[index], self._sources[index] = data, data.buffer
        return True

    def replace_output(self, name: str, place: Destination) -> bool:
        """Replace one output's place, or return False if the binding must be prepared again."""
        if name in self.outputs and place is self.outputs[name]:
            return True
        if not isinstance(place, Tensor) or self._targets.pop(name, None) is None:
            return False
        if not self._admit(place, [*self._sources.values(), *self._targets.values()]):
            return False
        self.outputs[name], self._targets[name] = place, place.buffer
        self.context.rebind(self.positions[name], place)
        return True

    def _admit(self, tensor: Tensor, others: Collection[Buffer]) -> bool:
        """Whether the tensor is on the host, and overlaps no state and none of `others`."""
        buffer = tensor.buffer
        if not note_owner(tensor, self.devices):
            return False
        start = buffer.host_address or 0
        before = bisect_right(self._states, start)
        if before % 2 or bisect_left(self._states, start + buffer.nbytes) > before:
            return False
        return not any(overlap(buffer, other) for other in others)

    def are_delivered(self, results: list[Data]) -> bool:
        """Whether each bound output is in its place, and each other one has memory of its own."""
        places = self.context.bound_outputs
        if len(results) != len(places) or self.fresh_check is None:
            return False
        fresh = [results[index] for index in self.fresh]
        for index in self.fresh:
            results[index] = None  # The check requires that nothing else refers to the tensor.
        delivered = self.fresh_check.to_arrays(fresh) is not None and (
            all(map(operator.is_, results, places)) or all(map(_is_in, results, places))
        )
        for index, result in zip(self.fresh, fresh, strict=True):
            results[index] = result
        return delivered


def note_owner(tensor: object, devices: set[DeviceState]) -> bool:
    """Add the tensor's device to `devices`, and return whether it is a tensor on the host."""
    if not isinstance(tensor, Tensor):
        return False
    if (owner := owner_of(tensor.buffer)) is None:
        return True
    devices.add(owner)
    return host_can_use(tensor.buffer)


def _is_in(result: Data, place: Tensor | None) -> bool:
    return place is None or (
        isinstance(result, Tensor)
        and result.buffer is place.buffer
        and result.shape == place.shape
        and result.element_type is place.element_type
    )
