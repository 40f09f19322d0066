"""Checks that a caller's value can be written to, and writes to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ortcore._api.values.transfers import as_array
from ortcore._memory.copies import copy_buffer, tensors_in
from ortcore._memory.counting import note_copy
from ortcore._memory.device import DeviceState, host_can_use, owner_of
from ortcore._memory.failed_outputs import check_readable, note_written
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Data, ElementType, Tensor
from ortcore_providers._for_core import byte_count


class Writable(Protocol):
    """What this module needs of an `OrtValue`."""

    _content: Data
    _array: Array | None
    _host: DeviceState

    def is_tensor(self) -> bool: ...
    def element_type(self) -> int: ...
    def shape(self) -> list[int]: ...
    def _tensor(self, user: str) -> Tensor: ...


def check_writable(target: Writable, user: str) -> None:
    array = target._array
    if target._tensor(user).buffer.read_only if array is None else not array.flags.writeable:
        raise InvalidArgument(f"{user} cannot write to {target!r}: its memory is read-only.")
    if array is not None and _may_overlap_itself(array):
        raise InvalidArgument(
            f"{user} cannot write to {target!r}: with the strides {array.strides}, its elements "
            "may share memory. Copy the array first."
        )


def check_assignable(source: Writable, target: Writable, user: str) -> None:
    check_writable(target, user)
    if not source.is_tensor():
        raise InvalidArgument(f"{user} needs a tensor, not {source!r}.")
    given, own = ElementType(source.element_type()), ElementType(target.element_type())
    if given is not own:
        raise InvalidArgument(
            f"{user} cannot write {given} into a tensor of {own}. Convert it first."
        )
    shapes = source.shape(), target.shape()
    if byte_count(ElementType.UINT8, shapes[0]) != byte_count(ElementType.UINT8, shapes[1]):
        raise InvalidArgument(
            f"{user} cannot write shape {shapes[0]} ({byte_count(own, shapes[0])} bytes) into "
            f"shape {shapes[1]} ({byte_count(own, shapes[1])} bytes): their sizes differ."
        )


def check_apart(outputs: Mapping[str, Writable]) -> None:
    """Refuse an output whose `_array` overlaps another output, which the executor cannot see."""
    for name, value in outputs.items():
        if value._array is None:
            continue
        for other_name, other in outputs.items():
            if other_name != name and np.shares_memory(value._array, _host_memory(other)):
                raise InvalidArgument(
                    f"Outputs {name!r} and {other_name!r} are bound to memory that overlaps."
                )


def assign_all(
    sources: Sequence[Writable], targets: Sequence[Writable], work: PendingWork, user: str
) -> None:
    """Write each source to its target, and wait.

    A source from a failed run is refused, and a target's failure mark is cleared.
    """
    with work:
        for tensor in tensors_in([source._content for source in sources]):
            check_readable(tensor)
        for source, target in zip(sources, targets, strict=True):
            assign(source._tensor(user), target, work)
    note_written(tensors_in([target._content for target in targets]))


def assign(source: Tensor, target: Writable, work: PendingWork) -> None:
    """Write a tensor of the same type and size. It is complete when `work` is."""
    if target._array is None and source.element_type is not ElementType.STRING:
        copy_buffer(source.buffer, target._tensor("A copy").buffer, work)
        return
    place = target._tensor("A copy").numpy() if target._array is None else target._array
    work.wait_for(owner_of(source.buffer))
    on_host = host_can_use(source.buffer)
    array = (source.numpy() if on_host else as_array(source, target._host)).reshape(place.shape)
    place[...] = _fitted_strings(array, place.dtype) if place.dtype.kind in "SU" else array
    if on_host and source.nbytes:
        note_copy(source.nbytes)


def _may_overlap_itself(array: Array) -> bool:
    """Whether some axis has a stride smaller than the span of the faster axes."""
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return array.size > 0
        span += stride * (size - 1)
    return False


def _host_memory(value: Writable) -> Array:
    if value._array is not None:
        return value._array
    if isinstance(content := value._content, Tensor) and content.buffer.host_address:
        return content.buffer.numpy()
    return np.empty(0)


def _fitted_strings(strings: Array, dtype: np.dtype[Any]) -> Array:
    text = strings.astype(str)
    fitted = np.strings.encode(text) if dtype.kind == "S" else text
    if fitted.itemsize > dtype.itemsize:
        raise InvalidArgument(
            f"The strings are too long for an array of {dtype}. Use dtype=object."
        )
    return fitted
