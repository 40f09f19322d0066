"""Sequences and optionals. A sequence is a list or a `SequenceVersion`, shared and immutable."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ortcore_cpu._sequence import Edit
from ortcore_cpu._table import native, numpy_kernel
from ortcore_providers import Array, Tensor


def _position(position: Array, length: int, past_end: int = 0) -> int:
    index = int(position.item())
    if not -length <= index < length + past_end:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@numpy_kernel("SequenceEmpty")
def empty(dtype: int | None = None) -> list[Array]:
    return []


native("SequenceConstruct")


@numpy_kernel("SequenceLength")
def length(sequence: list[Tensor]) -> int:
    return len(sequence)


@numpy_kernel("SequenceAt")
def at(sequence: list[Tensor], position: Array) -> Tensor:
    return sequence[_position(position, len(sequence))]


@numpy_kernel("SequenceInsert")
def insert(sequence: list[Tensor], tensor: Array, position: Array | None = None) -> Edit:
    index = len(sequence) if position is None else _position(position, len(sequence), past_end=1)
    return Edit(sequence, index, tensor)


@numpy_kernel("SequenceErase")
def erase(sequence: list[Tensor], position: Array | None = None) -> Edit:
    index = _position(np.array(-1) if position is None else position, len(sequence))
    return Edit(sequence, index)


@numpy_kernel("ortcore_cpu.ToList")
def to_list(sequence: Iterable[Tensor] | None) -> list[Tensor] | None:
    return sequence if sequence is None or isinstance(sequence, list) else list(sequence)


@numpy_kernel("ConcatFromSequence")
def concatenate(sequence: list[Tensor], *, axis: int, new_axis: int) -> Array:
    arrays = [tensor.numpy() for tensor in sequence]
    return np.stack(arrays, axis) if new_axis else np.concatenate(arrays, axis)


@numpy_kernel("SplitToSequence")
def split(x: Array, sizes: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    extent = x.shape[axis]
    if sizes is None:
        lengths = [1] * extent
    elif sizes.ndim == 0:
        if (size := int(sizes)) <= 0:
            raise ValueError(f"the size of a part is {size}, but must be positive")
        lengths = [min(size, extent - start) for start in range(0, extent, size)]
    else:
        lengths = sizes.tolist()
        if sizes.ndim > 1 or min(lengths, default=0) < 0 or sum(lengths) != extent:
            raise ValueError(f"the sizes {lengths} do not split an axis of {extent}")
    parts = np.split(x, np.cumsum(lengths, dtype=np.int64), axis)[:-1]
    return [part.squeeze(axis) for part in parts] if sizes is None and not keepdims else parts


@numpy_kernel("Optional")
def optional(content: Any = None, *, type: object = None) -> Any:
    return content


@numpy_kernel("OptionalHasElement")
def has_element(content: Any = None) -> bool:
    return content is not None


@numpy_kernel("OptionalGetElement")
def get_element(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content
