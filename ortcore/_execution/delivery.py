"""Delivers a run's results to the memory where the caller wants them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from ortcore._execution.context import Destination
from ortcore._execution.results import describe_data
from ortcore._memory.copies import clone, copy_buffer, map_tensors, tensors_in
from ortcore._memory.device import Memory, Place, host_can_use, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.aliases import Alias
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Buffer, Data, Tensor
from ortcore_providers._for_core import overlap

IS_INPUT = "it is an input, and outputs never share the caller's memory"
_IS_RETURNED = "it is returned twice, and outputs never share memory"


def take_as_output(
    buffer: Buffer | Place, memory: Memory | None, taken: dict[Buffer | Place, str]
) -> str | None:
    """Add `buffer` to `taken` if the caller can be given it, or return why it must be copied.

    `memory` is where the output is wanted, and None is the host. `taken` has the reason for each
    buffer that the caller already holds.
    """
    if memory is not None and buffer.memory is not memory:
        return "it is bound to another memory"
    if memory is None and not host_can_use(buffer):
        return "run returns host arrays"
    if buffer in taken:
        return taken[buffer]
    if buffer.read_only:
        return "it is a weight, and outputs are writable"
    owner = owner_of(buffer)
    if buffer.borrowed or owner is None or not (memory or owner.is_host):
        return "it was made outside the host's allocator"
    taken[buffer] = _IS_RETURNED
    return None


def bound_in_place(
    aliases: Mapping[str, Alias],
    inputs: Mapping[str, Data],
    destinations: Mapping[str, Destination],
) -> set[str]:
    """Return the outputs that are bound to the very input which their program can update."""
    return {
        name
        for name, (input_name, device) in aliases.items()
        if isinstance(target := destinations.get(name), Tensor)
        and isinstance(source := inputs.get(input_name), Tensor)
        and (source is target or _same_tensor(source, target))
        and device.can_use(source.buffer)
        and device.can_use(target.buffer)
    }


class OutputDelivery:
    """Delivers one run's outputs. An unbound output gets memory that nothing else shares."""

    def __init__(
        self, inputs: list[Data], destinations: Mapping[str, Destination], in_place: Collection[str]
    ) -> None:
        """`in_place` is what `bound_in_place` returns."""
        self._destinations = destinations
        self._inputs = [tensor.buffer for tensor in tensors_in(inputs)]
        self._taken: dict[Buffer | Place, str] = dict.fromkeys(self._inputs, IS_INPUT)
        self._bound = {
            name: place for name, place in destinations.items() if isinstance(place, Tensor)
        }
        self.over_inputs = self._check_bound(in_place) if self._bound else set[str]()
        """The outputs that would overwrite an input too soon, and so are written after the run."""

    def deliver(self, results: Mapping[str, Data], work: PendingWork) -> list[Data]:
        for name, target in self._bound.items():
            _check_fit(name, results[name], target)
            self._taken[target.buffer] = _IS_RETURNED
        if self.over_inputs:
            results = {
                name: self._copy_if_overwritten(data, work) for name, data in results.items()
            }
            work.synchronize()
        return [
            self._deliver(results[name], place, work) for name, place in self._destinations.items()
        ]

    def _check_bound(self, in_place: Collection[str]) -> set[str]:
        buffers: list[tuple[str | None, Buffer]] = [(None, buffer) for buffer in self._inputs]
        for name, target in self._bound.items():
            if target.buffer.read_only:
                raise InvalidArgument(f"Output {name!r} is bound to read-only memory.")
            buffers.append((name, target.buffer))
        inputs_under: Counter[str] = Counter()
        for first, second in _overlaps(buffers):
            if first is not None and second is not None:
                raise InvalidArgument(
                    f"Outputs {first!r} and {second!r} are bound to memory that overlaps."
                )
            if (output := second if first is None else first) is not None:
                inputs_under[output] += 1
        # If the memory is bound to a second input too, that one must keep its value.
        return {name for name, count in inputs_under.items() if count > 1 or name not in in_place}

    def _copy_if_overwritten(self, data: Data, work: PendingWork) -> Data:
        """Copy any result that is a view of an input which an output is about to overwrite."""

        def copy(tensor: Tensor) -> Tensor:
            buffer = tensor.buffer
            if not any(overlap(buffer, self._bound[name].buffer) for name in self.over_inputs):
                return tensor
            return clone(tensor, (owner_of(buffer) or work.host).default, work)

        return map_tensors(data, copy)

    def _deliver(self, data: Data, place: Destination, work: PendingWork) -> Data:
        if not isinstance(place, Tensor):
            return map_tensors(data, lambda tensor: self._unshared(tensor, place, work))
        if isinstance(data, Tensor) and not _same_bytes(data.buffer, place.buffer):
            copy_buffer(data.buffer, place.buffer, work)
        return place

    def _unshared(self, tensor: Tensor, memory: Memory | None, work: PendingWork) -> Tensor:
        if take_as_output(tensor.buffer, memory, self._taken) is None:
            return tensor
        return clone(tensor, memory or work.host.default, work)


def writable_array(tensor: Tensor) -> Array:
    """Return a delivered host tensor as an array that is the caller's own."""
    array = tensor.numpy()
    return array if array.flags.writeable else array.copy()


def _check_fit(name: str, result: Data, target: Tensor) -> None:
    if not (
        isinstance(result, Tensor)
        and result.element_type is target.element_type
        and result.shape == target.shape
    ):
        raise InvalidArgument(
            f"Output {name!r} is {describe_data(result)}, but is bound to a buffer of "
            f"{describe_data(target)}. Bind one of that shape, or bind the output to a device "
            "so that it can change size."
        )


def _start(buffer: Buffer) -> tuple[int, int]:
    """Return a key for the buffer's address space, and its position in that space."""
    if address := buffer.host_address:
        return 0, address
    if address := buffer.address:
        return id(owner_of(buffer)), address
    return id(buffer.handle), buffer.offset


def _same_bytes(first: Buffer, second: Buffer) -> bool:
    return first is second or _start(first) == _start(second)


def _same_tensor(first: Tensor, second: Tensor) -> bool:
    return (
        first.element_type is second.element_type
        and first.shape == second.shape
        and _same_bytes(first.buffer, second.buffer)
    )


def _overlaps(
    buffers: Sequence[tuple[str | None, Buffer]],
) -> Iterator[tuple[str | None, str | None]]:
    """Yield the names of each pair that overlaps. Sorting keeps this cheap for a large KV cache."""
    spans = [(_start(buffer), buffer.nbytes, name) for name, buffer in buffers if buffer.nbytes]
    spans.sort(key=lambda span: span[0])
    reaching: list[tuple[tuple[int, int], str | None]] = []
    for start, nbytes, name in spans:
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            yield other, name
        reaching.append(((start[0], start[1] + nbytes), name))
