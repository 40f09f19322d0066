"""Operators that move elements, of any type."""

from __future__ import annotations

import functools
import math

from ortcore_providers import (
    Axis,
    Call,
    ElementType,
    Node,
    Permutation,
    SliceRanges,
    StridedView,
    Tensor,
    strides_of,
)
from ortcore_webgpu._shaders import (
    KERNELS,
    Parameters,
    Shader,
    each,
    launch,
    new_flag,
    raise_if_set,
    shader,
)
from ortcore_webgpu._types import MOVED, NUMBERS, family

_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "larger", "min": "smaller"}
_UPDATES_PER_DISPATCH = 32768  # Along the axis, which keeps a loop within lavapipe's limit.


def _move(p: Parameters, count: int, source: str, target: str = "i") -> Shader:
    """Copy `count` elements, each `i` from the offset `source` to the offset `target`."""
    return each(p, count, f"set_y0({target}, get_x0({source}));")


def _offset(p: Parameters, view: StridedView) -> str:
    return f"{p(view.start)} + {p.offset('i', view.shape, view.strides)}"


@shader("Transpose", dtypes=MOVED)
def transpose(call: Call[Permutation], p: Parameters, x: Tensor) -> Shader:
    return _move(p, x.size, _offset(p, StridedView.transposed(x.shape, call.geometry)))


@shader("Expand", dtypes=MOVED)
def expand(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _move(p, call.output.size, p.broadcast("i", x.shape, call.output.shape))


@shader("Slice", dtypes=MOVED)
def slice_(call: Call[SliceRanges], p: Parameters, x: Tensor) -> Shader:
    return _move(p, call.output.size, _offset(p, StridedView.sliced(x.shape, call.geometry)))


@KERNELS.kernel("Concat", dtypes=MOVED)
def concat(call: Call[Axis], *parts: Tensor) -> None:
    axis = call.geometry

    def build(part: Tensor, start: int, p: Parameters) -> Shader:
        target = StridedView.part(call.output.shape, axis, start, part.shape[axis])
        return _move(p, part.size, "i", _offset(p, target))

    start = 0
    for part in parts:
        if part.size:
            launch(call, start, functools.partial(build, part, start), [part], [call.output])
        start += part.shape[axis]


@KERNELS.kernel("Gather", dtypes=MOVED)
def gather(call: Call[Axis], x: Tensor, indices: Tensor) -> None:
    size = x.shape[call.geometry]

    def build(p: Parameters) -> Shader:
        inner, count = p(math.prod(x.shape[call.geometry + 1 :])), p(indices.size)
        body = f"""
            let at = position_of(get_x1(i / {inner} % {count}), {p(size)});
            if (at < 0) {{ y1[0] = 1; return; }}
            set_y0(i, get_x0((i / {inner} / {count} * {p(size)} + at) * {inner} + i % {inner}));"""
        return each(p, call.output.size, body)

    launch(call, None, build, [x, indices], [call.output, flag := new_flag(call)])
    raise_if_set(call, flag, f"an index outside {-size} to {size - 1}")


def _cannot_reduce(node: Node) -> str | None:
    reduction, element_type = node.attributes["reduction"], node.writes[0].element_type
    is_number = element_type in [ElementType.of(name) for name in NUMBERS]
    fits = reduction == "none" or (is_number and reduction in _REDUCTIONS)
    return None if fits else f"the kernel has no reduction {reduction!r} for {element_type}"


@KERNELS.kernel("ScatterElements", dtypes=MOVED, decline=_cannot_reduce)
def scatter(call: Call[Axis], x: Tensor, indices: Tensor, updates: Tensor) -> None:
    """An invocation applies a line of updates in order, so repeated indices need no atomics."""
    axis, size, value = call.geometry, x.shape[call.geometry], "get_x1(source)"
    if function := _REDUCTIONS.get(call.attributes["reduction"]):
        value = f"{family(x.element_type)}_{function}(get_y0(place), {value})"
    lines = [1 if each == axis else length for each, length in enumerate(indices.shape)]

    def build(start: int, p: Parameters) -> Shader:
        end = min(start + _UPDATES_PER_DISPATCH, indices.shape[axis])
        first, step = p.offset("i", lines, strides_of(indices.shape)), _inner(p, indices, axis)
        body = f"""
            for (var j = {p(start)}; j < {p(end)}; j++) {{
                let source = {first} + j * {step};
                let at = position_of(get_x0(source), {p(size)});
                if (at < 0) {{ y1[0] = 1; return; }}
                let place = {p.offset("i", lines, strides_of(x.shape))} + at * {_inner(p, x, axis)};
                set_y0(place, {value});
            }}"""
        return each(p, math.prod(lines), body, iterations=end - start + 1)

    launch(call, None, lambda p: _move(p, x.size, "i"), [x], [call.output])
    flag = new_flag(call)
    for start in range(0, indices.shape[axis] if indices.size else 0, _UPDATES_PER_DISPATCH):
        launch(
            call, start, functools.partial(build, start), [indices, updates], [call.output, flag]
        )
    raise_if_set(call, flag, f"an index outside {-size} to {size - 1}")


def _inner(p: Parameters, x: Tensor, axis: int) -> str:
    return p(math.prod(x.shape[axis + 1 :]))
