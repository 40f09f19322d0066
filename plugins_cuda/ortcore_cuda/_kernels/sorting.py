"""TopK and ScatterElements, which both sort. Neither uses atomics, so both are deterministic."""

from __future__ import annotations

import math
from collections.abc import Callable

from ortcore_cuda._kernels.launch import BY_WIDTH, C_TYPES, FLOATS, Launch, Step, Walk, planned
from ortcore_cuda._kernels.movement import copy, index_site
from ortcore_cuda._kernels.rows import accumulator
from ortcore_providers import Axis, Call, ElementType, Node, Tensor, strides_of

_COMBINE = {
    "none": "Second",
    "add": "Plus",
    "mean": "Plus",
    "mul": "Times",
    "max": "Larger",
    "min": "Smaller",
}


def _rows(x: Tensor, axis: int) -> tuple[int, int, int]:
    """Return the number of rows along `axis`, and their length and stride."""
    stride = math.prod(x.shape[axis + 1 :])
    return math.prod(x.shape[:axis]) * stride, x.shape[axis], stride


def _sorter(
    call: Call[Axis], x: Tensor, order: str, keep: int, size: int = 0
) -> Callable[[Call, Tensor], Tensor | None]:
    """Return a function that gives `SortedRows::order`, valid for each row's first `keep`."""
    count, length, _ = rows = _rows(x, call.geometry)
    kernel, merges = f"Merge<{C_TYPES[x.element_type]}, {order}>", []
    for width in (1 << level for level in range((length - 1).bit_length())):
        threads = count * -(-length // width) * min(width, keep)
        merges.append(Launch(call, "sorting", kernel, 3, [*rows, width, keep, size], threads))

    def sort(call: Call, x: Tensor) -> Tensor | None:
        buffers = [call.context.empty(ElementType.INT64, [x.size]) for _ in merges[:2]]
        latest = None
        for level, merge in enumerate(merges):
            merge(call, buffers[level % 2], x, latest)
            latest = buffers[level % 2]
        return latest

    return sort


@planned("TopK", dtypes=C_TYPES, optional_outputs=True)
def top_k(call: Call[Axis], x: Tensor) -> Step:
    keep = next(y for y in call.outputs if y is not None).shape[call.geometry]
    sort = _sorter(call, x, "Descending" if call.attributes["largest"] else "Ascending", keep)
    rows, kernel = _rows(x, call.geometry), f"TakeFirst<{C_TYPES[x.element_type]}>"
    take = Launch(call, "sorting", kernel, 4, [*rows, keep], rows[0] * keep)

    def step(call: Call, x: Tensor, values: Tensor | None, indices: Tensor | None = None) -> None:
        take(call, values, indices, x, sort(call, x))

    return step


def _unknown_reduction(node: Node) -> str | None:
    reduction, kind = node.attributes["reduction"], node.reads[0].element_type
    if reduction not in _COMBINE or (
        reduction == "mean" and kind not in (*FLOATS, ElementType.DOUBLE)
    ):
        return f"the ScatterElements kernel has no reduction {reduction!r} for {kind}"
    return None


@planned("ScatterElements", dtypes=C_TYPES, decline=_unknown_reduction, in_place={0: 0})
def scatter(call: Call[Axis], x: Tensor, indices: Tensor, updates: Tensor) -> Step:
    duplicate = copy(call, x.shape, strides_of(x.shape))
    if not indices.size:
        return lambda call, x, indices, updates, y: duplicate(call, x, y)
    axis, reduction, strides = call.geometry, call.attributes["reduction"], strides_of(x.shape)
    others = [other for other in range(len(x.shape)) if other != axis]
    targets = Walk.over([indices.shape[i] for i in others], [strides[i] for i in others])
    _, length, stride = _rows(indices, axis)
    types = [C_TYPES[x.element_type], accumulator(x)]
    if reduction == "none":
        types = [BY_WIDTH[x.dtype.itemsize]] * 2
    types += [C_TYPES[indices.element_type], _COMBINE[reduction], targets.type]
    words = [length, stride, x.shape[axis], strides[axis], reduction == "mean", *targets.words]
    kernel, site = f"Scatter<{', '.join(types)}>", index_site(call)
    apply = Launch(call, "sorting", kernel, 4, words, indices.size, site=site)
    sort = _sorter(call, indices, "ByPosition", length, x.shape[axis])

    def step(call: Call, x: Tensor, indices: Tensor, updates: Tensor, y: Tensor) -> None:
        if x.address != y.address:
            duplicate(call, x, y)
        apply(call, y, updates, indices, sort(call, indices))

    return step
