"""Operators that only move elements. They see 32-bit words, so an int64 is an axis of two."""

from __future__ import annotations

import functools
import math

import numpy as np

from ortcore_providers import (
    Array,
    Axis,
    Call,
    InvalidArgument,
    Permutation,
    SliceRanges,
    StridedView,
    Tensor,
)
from ortcore_webgpu._shaders import (
    KERNELS,
    Parameters,
    Shader,
    each,
    launch,
    shader,
    stream_of,
)

_TYPES = ["float32", "int32", "uint32", "int64", "uint64", "float64"]


def _words(x: Tensor) -> int:
    return x.element_type.bits // 32


def _move(p: Parameters, x: Tensor, count: int, source: str, target: str = "e") -> Shader:
    """Copy `count` elements, each `e` from the offset `source` to the offset `target`."""
    n = _words(x)
    body = f"let e = i / {n}; y0[({target}) * {n} + i % {n}] = x0[({source}) * {n} + i % {n}];"
    return each(p, count * n, body, element="u32")


def _offset(p: Parameters, view: StridedView) -> str:
    return f"{p(view.start)} + {p.offset('e', view.shape, view.strides)}"


@shader("Transpose", dtypes=_TYPES)
def transpose(call: Call[Permutation], p: Parameters, x: Tensor) -> Shader:
    return _move(p, x, x.size, _offset(p, StridedView.transposed(x.shape, call.geometry)))


@shader("Expand", dtypes=_TYPES)
def expand(call: Call, p: Parameters, x: Tensor) -> Shader:
    return _move(p, x, call.output.size, p.broadcast("e", x.shape, call.output.shape))


@shader("Slice", dtypes=_TYPES)
def slice_(call: Call[SliceRanges], p: Parameters, x: Tensor) -> Shader:
    return _move(p, x, call.output.size, _offset(p, StridedView.sliced(x.shape, call.geometry)))


@KERNELS.kernel("Concat", dtypes=_TYPES)
def concat(call: Call[Axis], *parts: Tensor) -> None:
    axis = call.geometry

    def build(part: Tensor, start: int, p: Parameters) -> Shader:
        target = StridedView.part(call.output.shape, axis, start, part.shape[axis])
        return _move(p, part, part.size, "e", _offset(p, target))

    start = 0
    for part in parts:
        if part.size:
            launch(call, start, functools.partial(build, part, start), [part], [call.output])
        start += part.shape[axis]


@KERNELS.kernel("Gather", dtypes=_TYPES)
def gather(call: Call[Axis], x: Tensor, indices: Tensor) -> None:
    """A shader cannot raise, so it sets a flag that is read when the run has been submitted."""
    node, size = call.node, x.shape[call.geometry]

    def build(p: Parameters) -> Shader:
        inner = p(math.prod(x.shape[call.geometry + 1 :]) * _words(x))
        count, limit, n = p(indices.size), p(size), _words(indices)
        body = f"""
            let at = i / {inner} % {count} * {n};
            let index = i32(x1[at]);
            let fits = {"i32(x1[at + 1]) == (index >> 31)" if n == 2 else "true"};
            if (!fits || index < -{limit} || index >= {limit}) {{ y1[0] = 1; return; }}
            let row = i / {inner} / {count} * {limit} + select(index, index + {limit}, index < 0);
            y0[i] = x0[row * {inner} + i % {inner}];"""
        return each(p, call.output.nbytes // 4, body, element="u32")

    def check(flag: Array) -> None:
        if flag.any():
            raise InvalidArgument(f"{node} was given an index outside {-size} to {size - 1}.")

    flag = call.context.upload(np.zeros(1, np.uint32))
    launch(call, None, build, [x, indices], [call.output, flag])
    with call.backend.gpu.lock:
        stream_of(call).read(flag.buffer, check)
