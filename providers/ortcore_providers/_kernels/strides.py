"""Stride arithmetic, with which one strided copy kernel serves many movement operators.

Strides and offsets count elements, not bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


def strides_of(shape: Sequence[int], within: Sequence[int] | None = None) -> list[int]:
    """Return the strides of a row-major tensor.

    If it is broadcast to the shape `within`, there is a stride for each axis of that shape, which
    is 0 where the tensor repeats.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if within is None:
        return strides
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (len(within) - len(shape)) + own


def merge_axes(shape: Sequence[int], *operands: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Return the fewest axes that walk `shape`, outermost first, given each operand's strides.

    Each is a size, and a stride for each operand. Axes of size 1 are dropped, and neighbours are
    merged if every operand steps evenly across them.
    """
    axes: list[tuple[int, list[int]]] = []
    for size, *strides in zip(shape, *operands, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    return axes


class StridedView(NamedTuple):
    """Elements of a row-major tensor. The one at `index` lies at `start + dot(index, strides)`."""

    shape: Sequence[int]
    """The view's sizes."""
    strides: Sequence[int]
    """The step along each axis, which may be 0 or negative."""
    start: int = 0
    """The offset of the first element."""

    @classmethod
    def transposed(cls, shape: Sequence[int], perm: Sequence[int]) -> StridedView:
        """Return the view that Transpose copies from a tensor of `shape`."""
        strides = strides_of(shape)
        return cls([shape[axis] for axis in perm], [strides[axis] for axis in perm])

    @classmethod
    def sliced(cls, shape: Sequence[int], ranges: Sequence[range]) -> StridedView:
        """Return the view that Slice copies, given the indices that it takes on each axis."""
        axes = list(zip(ranges, strides_of(shape), strict=True))
        start = sum(taken.start * stride for taken, stride in axes)
        return cls(list(map(len, ranges)), [taken.step * stride for taken, stride in axes], start)

    @classmethod
    def part(cls, shape: Sequence[int], axis: int, first: int, size: int) -> StridedView:
        """Return `size` indices of one axis, as Concat writes them and Split reads them."""
        strides = strides_of(shape)
        return cls([*shape[:axis], size, *shape[axis + 1 :]], strides, first * strides[axis])
