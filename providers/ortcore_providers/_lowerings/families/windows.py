"""Gemm, convolutions and pools.

A window is applied a few taps at a time, so memory does not grow with the size of the kernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import FLOATS, MAX_NODES, LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product, smaller

FAMILY = Family()

# Padding takes memory here, so it may be this many times an axis's size, or this many elements.
_MAX_PADDING_RATIO = 4
_SMALL_PADDING = 128
_MIN_STACKED_TAPS = 4  # Fewer do not repay the copy that stacks them.


@FAMILY.lowers("Gemm")
def gemm(node: Node, build: LoweringBuilder) -> Value:
    a, b, c = build.required(0), build.required(1), build.input(2)
    alpha, beta = node.attributes["alpha"], node.attributes["beta"]
    if node.attributes["transA"] and (rank := build.rank(a)) > 1:
        a = build.transpose(a, [*range(rank - 2), rank - 1, rank - 2])
    b = build.transpose(b, [1, 0] if node.attributes["transB"] else [0, 1])
    y = build.add("MatMul", build.widened(a), build.widened(b))
    y = build.scaled(y if (alpha, beta) == (1, 1) else build.floating(y), alpha)
    if c is None or not beta:
        return y
    return build.shaped_like(build.add("Add", y, build.scaled(build.cast_like(c, y), beta)), y)


class _Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    position: int
    size: Size
    kernel: int
    stride: int
    dilation: int
    before: Size
    after: Size
    outputs: Size = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> Size:
        """How far the last window reaches beyond the padding."""
        reach = (self.outputs - 1) * self.stride + self.span
        return larger(reach - self.before - self.size - self.after, 0)


def _axes(build: LoweringBuilder, x: Value, kernel: Sequence[Size]) -> Iterator[_Axis]:
    """Read the attributes, leaving `auto_pad` and the number of outputs open."""
    given, rank = build.attributes, build.rank(x) - 2
    taps = [build.fixed(size, "the size of the kernel") for size in kernel]
    mode = given["auto_pad"] or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad {mode!r} is unknown")
    if max(taps) > MAX_NODES:
        raise ValueError(f"its kernel has {math.prod(taps)} taps")
    pads = (given.get("pads") if mode == "NOTSET" else None) or (0,) * 2 * rank
    steps = (given.get(name) or (1,) * rank for name in ("strides", "dilations"))
    fields = range(2, 2 + rank), build.sizes(x)[2:], taps, *steps, pads[:rank], pads[rank:]
    return itertools.starmap(_Axis, zip(*fields, strict=True))


def _shared(build: LoweringBuilder, axis: _Axis, padding: Size, outputs: Size) -> _Axis:
    """Divide an automatic padding between the two ends."""
    before = (larger(padding, 0) + int(build.attributes["auto_pad"] != "SAME_UPPER")) // 2
    return axis._replace(before=before, after=padding - before, outputs=outputs)


def _sliding(build: LoweringBuilder, x: Value, kernel: Sequence[Size]) -> Iterator[_Axis]:
    """Resolve the axes of a convolution or a pool, as `_operators.families.windows` does."""
    for axis in _axes(build, x, kernel):
        size, stride = axis.size, axis.stride
        is_same = build.attributes["auto_pad"].startswith("SAME")
        padding = axis.span - 1 if is_same else axis.before + axis.after
        limit = max(_MAX_PADDING_RATIO * size if isinstance(size, int) else 0, _SMALL_PADDING)
        if build.fixed(padding, "the padding") > limit:
            raise ValueError(f"its padding of {padding} would take far more memory than its input")
        if is_same:
            outputs = (size + (stride - 1)) // stride
            yield _shared(
                build, axis, larger((outputs - 1) * stride + axis.span - size, 0), outputs
            )
            continue
        room = size + (padding - axis.span + stride)
        whole, begun = larger(room, 0) // stride, larger(room + (stride - 1), 0) // stride
        if build.op_type == "Conv":  # If no window fits, the run fails at a Reshape.
            outputs = larger(whole, smaller(size, 1))
        elif build.attributes["ceil_mode"]:  # No window starts in the padding at the end.
            last = (size + (axis.before + stride - 1)) // stride
            outputs = begun - smaller(larger(begun - last, 0), 1)
        else:  # A window is kept if it overhangs the whole input by less than a stride.
            outputs = larger(whole, smaller(smaller(begun, size), 1))
        yield axis._replace(outputs=outputs)


def _tap(build: LoweringBuilder, x: Value, axes: Sequence[_Axis], taps: Sequence[int]) -> Value:
    """Return the element of a padded tensor that each window reads at one position."""
    if all(axis.kernel == axis.stride == 1 for axis in axes):
        return x
    starts = [tap * axis.dilation for axis, tap in zip(axes, taps, strict=True)]
    ends = [axis.outputs * axis.stride + start for axis, start in zip(axes, starts, strict=True)]
    positions, strides = [axis.position for axis in axes], [axis.stride for axis in axes]
    return build.add("Slice", x, starts, ends, positions, strides)


def _every_tap(axes: Sequence[_Axis]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(axis.kernel) for axis in axes))


def _combined(build: LoweringBuilder, operator: str, terms: Iterable[Value]) -> Value:
    """Combine each term as it is made, so that only one at a time needs memory."""
    return functools.reduce(functools.partial(build.add, operator), terms)


def _multiplied(build: LoweringBuilder, weight: Value, x: Value) -> Value:
    """Multiply matrices. With one channel in each group, that needs no sum."""
    return build.add("Mul" if build.size(weight, -1) == 1 else "MatMul", build.widened(weight), x)


def _with_bias(build: LoweringBuilder, y: Value) -> Value:
    if (bias := build.input(2)) is None:
        return y
    column = build.reshape(bias, [build.size(y, 1), *[1] * (build.rank(y) - 2)])
    return build.add("Add", y, build.widened(column))


@FAMILY.lowers("Conv")
def convolution(node: Node, build: LoweringBuilder) -> Value:
    x, w, groups = build.widened(build.required(0)), build.required(1), node.attributes["group"]
    batch, (filters, depth, *kernel) = build.size(x, 0), build.sizes(w)
    axes = list(_sliding(build, x, kernel))
    for axis in axes:
        x = build.padded(x, axis.position, axis.before, axis.after, 0)
    outputs, matrices = [axis.outputs for axis in axes], [groups, filters // groups, depth]
    w, count = build.reshape(w, [*matrices, product(kernel)]), product(outputs)

    def terms() -> Iterator[Value]:
        remaining, start = _every_tap(axes), 0
        while chosen := list(itertools.islice(remaining, _taps_per_matmul(*matrices[1:]))):
            end, width = start + len(chosen), depth * len(chosen)
            shape = [batch, groups, depth, count]
            stacked = build.concat(
                [build.reshape(_tap(build, x, axes, t), shape) for t in chosen], 3
            )
            weight = build.reshape(build.slice(w, 3, start, end), [*matrices[:2], width])
            yield _multiplied(build, weight, build.reshape(stacked, [batch, groups, width, count]))
            start = end

    y = _combined(build, "Add", terms())
    return _with_bias(build, build.reshape(y, [batch, filters, *outputs]))


def _taps_per_matmul(filters: Size, depth: Size) -> int:
    """With few input channels, stack as many taps as take no more memory than the result."""
    fitting = (
        filters // depth if isinstance(filters, int) and isinstance(depth, int) and depth else 0
    )
    return fitting if fitting >= _MIN_STACKED_TAPS else 1


def _spreading(build: LoweringBuilder, x: Value, kernel: Sequence[Size]) -> Iterator[_Axis]:
    """Resolve the axes of a transposed convolution."""
    given = build.attributes
    extras = given.get("output_padding") or (0,) * len(kernel)
    for axis, extra in zip(_axes(build, x, kernel), extras, strict=True):
        full = (axis.size - 1) * axis.stride + (axis.span + extra)
        if wanted := given.get("output_shape"):
            outputs = wanted[axis.position - 2 - len(kernel)]
        elif given["auto_pad"].startswith("SAME"):
            outputs = smaller(axis.size * axis.stride, full)  # As on the CPU and in onnxruntime.
        else:
            yield axis._replace(outputs=full - (axis.before + axis.after))
            continue
        yield _shared(build, axis, full - outputs, outputs)


def _writers(build: LoweringBuilder, axis: _Axis, tap: int) -> Value:
    """Return the input that writes each output through one tap, or the position after the last."""
    distance = build.add("Add", build.arange(axis.outputs), axis.before - tap * axis.dilation)
    steps = build.add("Div", distance, axis.stride)
    is_written = build.add("Equal", build.add("Mul", steps, axis.stride), distance)
    inside = build.add("Min", build.add("Max", steps, -1), axis.size)
    return build.add("Where", is_written, inside, axis.size)


@FAMILY.lowers("ConvTranspose")
def transposed_convolution(node: Node, build: LoweringBuilder) -> Value:
    x, w, groups = build.widened(build.required(0)), build.required(1), node.attributes["group"]
    (batch, _, *spatial), (channels, filters, *kernel) = build.sizes(x), build.sizes(w)
    axes, depth = list(_spreading(build, x, kernel)), channels // groups
    columns = build.reshape(x, [batch, groups, depth, product(spatial)])
    w = build.reshape(w, [groups, depth, filters, product(kernel)])
    writers = [[_writers(build, axis, tap) for tap in range(axis.kernel)] for axis in axes]

    def spread(level: int, index: int) -> Value:
        """Sum the taps along the axes from `level` on. `index` numbers those along the others."""
        if level == len(axes):
            matrices = build.reshape(build.slice(w, 3, index, index + 1), [groups, depth, filters])
            y = _multiplied(build, build.transpose(matrices, [0, 2, 1]), columns)
            return build.reshape(y, [batch, groups * filters, *spatial])
        axis = axes[level]

        def term(tap: int) -> Value:
            y = build.padded(spread(level + 1, index * axis.kernel + tap), axis.position, 0, 1, 0)
            return build.add("Gather", y, writers[level][tap], axis=axis.position)

        return _combined(build, "Add", map(term, range(axis.kernel)))

    return _with_bias(build, spread(0, 0))


def _surrounded(build: LoweringBuilder, x: Value, axis: _Axis, value: float) -> Value:
    return build.padded(x, axis.position, axis.before, axis.after + axis.overhang, value)


def _taps_along(build: LoweringBuilder, padded: Value, axis: _Axis) -> Iterator[Value]:
    return (_tap(build, padded, [axis], [tap]) for tap in range(axis.kernel))


def _pooled(build: LoweringBuilder, operator: str, padded: Value, axis: _Axis) -> Value:
    """Pool along one axis. Pools are separable, so their axes can be taken in turn."""
    return _combined(build, operator, _taps_along(build, padded, axis))


@FAMILY.lowers("MaxPool")
def max_pool(node: Node, build: LoweringBuilder) -> list[Value]:
    x = y = build.required(0)
    lowest = (
        -math.inf if x.element_type in FLOATS else int(np.iinfo(build.element_type().dtype).min)
    )
    axes = list(_sliding(build, x, node.attributes["kernel_shape"]))
    for axis in axes:
        y = _pooled(build, "Max", _surrounded(build, y, axis, lowest), axis)
    return [y, _positions_of(build, y, x, axes)] if build.wants(1) else [y]


def _positions_of(build: LoweringBuilder, y: Value, x: Value, axes: Sequence[_Axis]) -> Value:
    """Return where in the flattened `x` each window first has its maximum."""
    sizes = build.sizes(x)
    order = list(range(len(sizes)))
    if build.attributes["storage_order"]:
        order[2:] = reversed(order[2:])
    numbers = build.reshape(build.arange(product(sizes)), [sizes[axis] for axis in order])
    numbers = build.transpose(numbers, order)
    for axis in axes:
        x, numbers = _surrounded(build, x, axis, 0), _surrounded(build, numbers, axis, -1)
    found = build.scalar(-1, ElementType.INT64)
    for taps in _every_tap(axes):
        value, number = (_tap(build, each, axes, taps) for each in (x, numbers))
        is_nan = build.add("Not", build.add("Equal", value, value))
        is_best = build.add("Or", build.add("Equal", value, y), is_nan)
        is_first = build.add("And", is_best, build.add("Less", found, 0))
        found = build.add("Where", is_first, number, found)
    return found


@FAMILY.lowers("AveragePool", widen=True)
def average_pool(node: Node, build: LoweringBuilder) -> Value:
    y, divisors = build.required(0), []
    for axis in list(_sliding(build, y, node.attributes["kernel_shape"])):
        y = _pooled(build, "Add", _surrounded(build, y, axis, 0), axis)
        line = axis._replace(position=0)
        counted = build.full([axis.size, *[1] * (build.rank(y) - axis.position - 1)], 1, y)
        padding = int(bool(node.attributes["count_include_pad"]))
        counted = build.padded(counted, 0, axis.before, axis.after, padding)
        divisors.append(_pooled(build, "Add", build.padded(counted, 0, 0, axis.overhang, 0), line))
    return build.add("Div", y, build.add("Max", _combined(build, "Mul", divisors), 1))


@FAMILY.lowers("LpPool", widen=True)
def lp_pool(node: Node, build: LoweringBuilder) -> Value:
    """A norm of norms is the norm of the whole, and each is scaled by its window's largest."""
    x, p = build.required(0), node.attributes["p"]
    if p <= 0:
        raise ValueError(f"p is {p}")
    y = build.add("Abs", x)
    for axis in _sliding(build, x, node.attributes["kernel_shape"]):
        y = _surrounded(build, y, axis, 0)
        scale = build.divisor(_pooled(build, "Max", y, axis))
        taps = _taps_along(build, y, axis)
        powers = (build.add("Pow", build.add("Div", tap, scale), p) for tap in taps)
        y = build.add("Mul", build.add("Pow", _combined(build, "Add", powers), 1 / p), scale)
    return y
