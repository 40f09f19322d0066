"""Operators that move, select or generate elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cuda._kernels.launch import (
    BY_WIDTH,
    C_TYPES,
    FLOATS,
    INTEGERS,
    Launch,
    Step,
    Walk,
    planned,
)
from ortcore_cuda._stream import ErrorSite
from ortcore_providers import (
    Array,
    Axis,
    AxisPadding,
    AxisSamples,
    Call,
    Diagonal,
    ElementType,
    FillValue,
    Node,
    Permutation,
    Progression,
    Repeats,
    SliceRanges,
    SplitPoints,
    StridedView,
    Tensor,
    strides_of,
)

_NEAREST: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _word(call: Call) -> str:
    return BY_WIDTH[next(y for y in call.outputs if y is not None).dtype.itemsize]


def copy(
    call: Call,
    shape: Sequence[int],
    source: Sequence[int],
    target: Sequence[int] | None = None,
    starts: tuple[int, int] = (0, 0),
) -> Launch:
    """Return the kernel that copies `shape` between strides. By default the target is dense."""
    walk = Walk.over(shape, source, strides_of(shape) if target is None else target)
    kernel = f"Copy<{_word(call)}, {walk.type}>"
    return Launch(call, "movement", kernel, 2, [*starts, *walk.words], walk.size)


def _copy_view(call: Call, view: StridedView) -> Launch:
    return copy(call, view.shape, view.strides, starts=(view.start, 0))


def fill(call: Call, count: int, bits: int = 0) -> Launch:
    return Launch(call, "movement", f"Fill<{_word(call)}>", 1, [count, bits], count)


@planned("Transpose", dtypes=C_TYPES)
def transpose(call: Call[Permutation], x: Tensor) -> Step:
    return _copy_view(call, StridedView.transposed(x.shape, call.geometry))


@planned("Expand", dtypes=C_TYPES)
def expand(call: Call, x: Tensor) -> Step:
    return copy(call, call.output.shape, strides_of(x.shape, call.output.shape))


@planned("Slice", dtypes=C_TYPES)
def slice_(call: Call[SliceRanges], x: Tensor) -> Step:
    return _copy_view(call, StridedView.sliced(x.shape, call.geometry))


@planned("Tile", dtypes=C_TYPES)
def tile(call: Call[Repeats], x: Tensor) -> Step:
    shape = [size for pair in zip(call.geometry, x.shape, strict=True) for size in pair]
    return copy(call, shape, [each for stride in strides_of(x.shape) for each in (0, stride)])


@planned("Concat", dtypes=C_TYPES)
def concat(call: Call[Axis], *parts: Tensor) -> Step:
    axis, launches, first = call.geometry, {}, 0
    for index, part in enumerate(parts):
        if part.size:
            shape, strides, start = StridedView.part(
                call.output.shape, axis, first, part.shape[axis]
            )
            launches[index] = copy(call, shape, strides_of(shape), strides, (0, start))
        first += part.shape[axis]

    def step(call: Call, *tensors: Tensor) -> None:
        for index, launch in launches.items():
            launch(call, tensors[index], tensors[-1])

    return step


@planned("Split", dtypes=C_TYPES)
def split(call: Call[SplitPoints], x: Tensor) -> Step:
    axis, starts = call.geometry
    launches = {
        index: _copy_view(call, StridedView.part(x.shape, axis, starts[index], y.shape[axis]))
        for index, y in enumerate(call.outputs)
        if y is not None and y.size
    }

    def step(call: Call, x: Tensor, *outputs: Tensor) -> None:
        for index, launch in launches.items():
            launch(call, x, outputs[index])

    return step


def index_site(call: Call[Axis]) -> ErrorSite:
    subject, axis = str(call.node), call.geometry
    return ErrorSite(
        lambda index, size: (
            f"{subject} was given the index {index}, which is out of range: axis {axis} has "
            f"{size} elements."
        )
    )


@planned("Gather", "GatherElements", dtypes=C_TYPES)
def gather(call: Call[Axis], x: Tensor, indices: Tensor) -> Step:
    axis, strides, own = call.geometry, strides_of(x.shape), strides_of(indices.shape)
    before, after = strides[:axis], strides[axis + 1 :]
    if call.node.op_type == "Gather":
        operands = [*before, *[0] * len(own), *after], [*[0] * axis, *own, *[0] * len(after)]
    else:
        operands = [*before, 0, *after], own
    walk = Walk.over(call.output.shape, *operands)
    kernel = f"Gather<{_word(call)}, {C_TYPES[indices.element_type]}, {walk.type}>"
    words = [x.shape[axis], strides[axis], *walk.words]
    return Launch(call, "movement", kernel, 3, words, walk.size, site=index_site(call))


def _lookup(call: Call, x: Tensor, sources: Sequence[Array]) -> Step:
    """`sources` has, for each axis, the input index of each output index, or -1 for padding."""
    shape, count = call.output.shape or (1,), call.output.size
    axes = zip(sources, strides_of(x.shape), strict=True)
    tables = [np.where(source < 0, -1, source * stride) for source, stride in axes]
    table = np.concatenate(tables or [np.zeros(1)]).astype(np.int64)
    starts = [sum(shape[:axis]) for axis in range(len(shape))]
    kernel = f"Lookup<{_word(call)}, {len(shape)}>"
    launch = Launch(call, "movement", kernel, 4, [count, *shape, *starts], count)

    def step(call: Call, x: Tensor, *others: Tensor | None) -> None:
        filler = others[0] if len(others) > 1 else None
        launch(call, x, filler, call.context.upload(table), others[-1])

    return step


@planned("Pad", dtypes=C_TYPES)
def pad(call: Call[tuple[AxisPadding, ...]], x: Tensor, value: Tensor | None = None) -> Step:
    mode, sources = call.attributes["mode"], []
    for size, (before, after) in zip(x.shape, call.geometry, strict=True):
        if mode == "constant":
            source = np.arange(-before, size + after)
            sources.append(np.where(source < size, source, -1))
        else:
            kept = np.arange(max(-before, 0), size + min(after, 0))
            sources.append(np.pad(kept, (max(before, 0), max(after, 0)), mode))
    return _lookup(call, x, sources)


def _interpolates(node: Node) -> str | None:
    given = node.attributes
    crops = given["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if given["mode"] != "nearest" or given["nearest_mode"] not in _NEAREST or crops:
        return "the Resize kernel has only the nearest mode, without cropping"
    return None


@planned("Resize", dtypes=C_TYPES, decline=_interpolates)
def resize(call: Call[tuple[AxisSamples, ...]], x: Tensor) -> Step:
    nearest = _NEAREST[call.attributes["nearest_mode"]]
    sources = [
        np.arange(len(coordinates))
        if scale == 1 and len(coordinates) == size
        else nearest(coordinates.clip(0, size - 1)).astype(np.int64)
        for size, (scale, coordinates) in zip(x.shape, call.geometry, strict=True)
    ]
    return _lookup(call, x, sources)


@planned("Trilu", dtypes=C_TYPES)
def trilu(call: Call[Diagonal], x: Tensor) -> Step:
    words = [x.size, *x.shape[-2:], call.geometry, call.attributes["upper"]]
    return Launch(call, "movement", f"Triangle<{_word(call)}>", 2, words, x.size)


@planned("ConstantOfShape", dtypes=C_TYPES)
def constant_of_shape(call: Call[FillValue]) -> Step:
    bits = int.from_bytes(call.geometry.tobytes(), "little", signed=True)
    return fill(call, math.prod(call.output.shape), bits)


@planned("Range", dtypes=[*FLOATS, ElementType.DOUBLE, *INTEGERS])
def range_(call: Call[Progression]) -> Step:
    y = call.output
    kernel = (
        f"Range<{C_TYPES[y.element_type]}, {'i64' if y.element_type in INTEGERS else 'double'}>"
    )
    return Launch(call, "movement", kernel, 1, [y.size, *call.geometry], y.size)
