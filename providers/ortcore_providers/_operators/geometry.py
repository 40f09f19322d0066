"""The types of `Call.geometry`: what a shape rule works out for a kernel, besides shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ortcore_providers._graph.element_types import Array

Axis: TypeAlias = int
"""The axis that an operator works along, never negative. For a layer norm it is the first one."""
ReducedAxes: TypeAlias = tuple[int, ...]
"""The axes of a reduction or a global pool, in rising order. There may be none."""
Permutation: TypeAlias = tuple[int, ...]
"""For each axis of a Transpose's output, the input axis that it is."""
SliceRanges: TypeAlias = tuple[range, ...]
"""For each axis of a Slice's input, the indices that are taken."""
Repeats: TypeAlias = tuple[int, ...]
"""For each axis of a Tile's input, how many copies are made."""
Diagonal: TypeAlias = int
"""Trilu's `k`, clamped to the matrix."""
FillValue: TypeAlias = Array
"""ConstantOfShape's value, as an array with no axes."""


@dataclass(frozen=True, slots=True)
class Window:
    """How a convolution or pool slides, by spatial axis, with `auto_pad` and defaults resolved.

    Output `i` reads inputs `i * stride - before + j * dilation`, for `j` in `range(kernel)`. In
    ConvTranspose, input `i` writes those outputs. Under `ceil_mode`, the last window may reach
    beyond `after`.
    """

    kernel: tuple[int, ...]
    """The number of taps."""
    strides: tuple[int, ...]
    """The distance from one window to the next."""
    dilations: tuple[int, ...]
    """The distance from one tap to the next."""
    before: tuple[int, ...]
    """The padding before the first element."""
    after: tuple[int, ...]
    """The padding after the last element."""


class MatMulSizes(NamedTuple):
    """The sizes of a MatMul, or of a Gemm after its transposes. A vector is one row or column."""

    batch: tuple[int, ...]
    """The shape that the operands' leading axes broadcast to."""
    m: int
    """The rows of A."""
    k: int
    """The columns of A, and the rows of B."""
    n: int
    """The columns of B."""


class AttentionSizes(NamedTuple):
    """The sizes of an `ortcore.Attention`, after its operands have been broadcast."""

    batch: int
    """The number of sequences."""
    heads: int
    """The number of heads."""
    queries: int
    """The length of Q."""
    keys: int
    """The length of K and V."""
    head_size: int
    """The width of one head of Q or K."""
    value_head_size: int
    """The width of one head of V."""


class SplitPoints(NamedTuple):
    """Where a Split cuts its input."""

    axis: int
    """The axis that is cut, never negative."""
    starts: tuple[int, ...]
    """The index at which each output starts."""


class AxisPadding(NamedTuple):
    """What Pad adds to one axis. Negative amounts crop, which happens before any padding."""

    before: int
    """The amount before the first element."""
    after: int
    """The amount after the last element."""


class AxisSamples(NamedTuple):
    """Where Resize samples one axis."""

    scale: float
    """The output's size over the input's, as the node gives or implies it."""
    coordinates: Array
    """For each output index, its coordinate in the input, in float64."""


class Progression(NamedTuple):
    """The elements of a Range, of which number `i` is `start + i * delta`."""

    start: int | float
    """The first element."""
    delta: int | float
    """The difference between one element and the next."""
