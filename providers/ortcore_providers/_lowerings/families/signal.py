"""Fourier transforms of a fixed length, as Cooley and Tukey's algorithm over small matmuls."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, larger, product

FAMILY = Family()
_RADIX = 64  # Lengths up to this are one matmul.
_MAX_PRIME = 512  # A prime factor takes a matrix of its square.
_MAX_LENGTH = 1 << 20  # The twiddle factors are computed while the model loads.


class _Complex(NamedTuple):
    real: Value
    imaginary: Value | None


def _multiply(build: LoweringBuilder, operator: str, x: _Complex, factors: Array) -> _Complex:
    c, s = (build.constant(part, x.real.element_type) for part in (factors.real, factors.imag))
    real, imaginary = build.add(operator, x.real, c), build.add(operator, x.real, s)
    if x.imaginary is not None:
        real = build.add("Sub", real, build.add(operator, x.imaginary, s))
        imaginary = build.add("Add", imaginary, build.add(operator, x.imaginary, c))
    return _Complex(real, imaginary)


def _fourier(build: LoweringBuilder, x: _Complex, count: Size, length: int, sign: int) -> _Complex:
    """Transform each row of [count, length], without scaling."""

    def roots(rows: int, columns: int, order: int) -> Array:
        return np.exp(sign * 2j * np.pi / order * (np.outer(range(rows), range(columns)) % order))

    def swapped(z: _Complex, rows: int, columns: int, *shape: Size) -> _Complex:
        def swap(part: Value) -> Value:
            return build.reshape(
                build.transpose(build.reshape(part, [count, rows, columns]), [0, 2, 1]), shape
            )

        return _Complex(swap(z.real), z.imaginary and swap(z.imaginary))

    candidates = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _MAX_PRIME + 1), length)
    radix = next(n for n in candidates if length % n == 0)
    if radix > _MAX_PRIME:
        raise ValueError(f"its length has a prime factor above {_MAX_PRIME}")
    if (rest := length // radix) == 1:
        return _multiply(build, "MatMul", x, roots(length, length, length))
    x = _multiply(
        build, "MatMul", swapped(x, radix, rest, count, rest, radix), roots(radix, radix, radix)
    )
    x = _multiply(build, "Mul", x, roots(rest, radix, length))
    x = _fourier(build, swapped(x, rest, radix, count * radix, rest), count * radix, rest, sign)
    return swapped(x, radix, rest, count, length)


def _fitted(build: LoweringBuilder, x: Value, axis: int, length: int) -> Value:
    """Crop an axis, or pad it with zeros."""
    if (size := build.size(x, axis)) == length:
        return x
    return build.add(
        "Pad", build.slice(x, axis, 0, length), [0, larger(length - size, 0)], None, [axis]
    )


def _length(build: LoweringBuilder, size: Size) -> int:
    if not 0 < (length := build.fixed(size, "the length of the transform")) <= _MAX_LENGTH:
        raise ValueError(f"its length is {length}, not from 1 to {_MAX_LENGTH}")
    return length


def _transform(build: LoweringBuilder, x: Value, length: int, bins: int, sign: int) -> Value:
    """From [..., length, 1 or 2] to [..., bins, 2]."""
    *leading, _, width = build.sizes(x)
    width, count = build.fixed(width, "whether the signal is complex"), product(leading)
    if build.attributes["onesided"] and sign < 0 and width != 1:
        raise ValueError("a one-sided transform takes a real signal")
    if width not in (1, 2):
        raise ValueError("the signal's last axis must have size 1 (real) or 2 (complex)")
    x = build.reshape(x, [count, length, width])
    parts = [build.add("Gather", x, build.scalar(n), axis=2) for n in range(width)]
    y = _fourier(build, _Complex(parts[0], parts[1] if width == 2 else None), count, length, sign)
    spectrum = build.concat([part and build.reshape(part, [*leading, length, 1]) for part in y], -1)
    return _fitted(build, spectrum, len(leading), bins)


@FAMILY.lowers("DFT", widen=True)
def transform(node: Node, build: LoweringBuilder) -> Value:
    x, size, along = build.required(0), build.input(1), build.input(2)
    axis, last = build.axis(x, build.integers(along)[0] if along else -2), build.rank(x) - 2
    inverse, onesided = node.attributes["inverse"], node.attributes["onesided"]
    to_real = inverse and onesided
    default = 2 * (build.size(x, axis) - 1) if to_real else build.size(x, axis)
    length = _length(build, build.elements(size)[0] if size else default)
    half, perm = length // 2 + 1, list(range(last + 2))
    perm[axis], perm[last] = last, axis
    x = build.transpose(x, perm)
    if to_real:  # Each bin also stands for its mirror image, unless it is its own.
        shares = np.where(2 * np.arange(half) % length, 2, 1)[:, None]
        x = build.add("Mul", _fitted(build, x, last, half), build.constant(shares, x.element_type))
    bins = half if onesided and not inverse else length
    y = _transform(build, _fitted(build, x, last, length), length, bins, 1 if inverse else -1)
    y = build.slice(y, last + 1, 0, 1) if to_real else y
    return build.transpose(build.add("Div", y, length) if inverse else y, perm)


@FAMILY.lowers("STFT", widen=True)
def short_time_transform(node: Node, build: LoweringBuilder) -> Value:
    x, (step,), window, size = (
        build.required(0),
        build.elements(build.required(1)),
        build.input(2),
        build.input(3),
    )
    x = build.add("Unsqueeze", x, [2]) if build.rank(x) == 2 else x
    samples = build.size(x, 1)
    length = _length(
        build, build.elements(size)[0] if size else build.size(window, 0) if window else samples
    )
    if build.rank(x) != 3 or (isinstance(step, int) and step < 1):
        raise ValueError("it takes a signal of [batch, length, 1 or 2] and a positive step")
    # A signal that is shorter than one frame is refused by the Gather.
    starts = build.add(
        "Mul", build.arange(larger(samples - length, 0) // larger(step, 0) + 1, 1), step
    )
    frames = build.add("Gather", x, build.add("Add", starts, build.arange(length)), axis=1)
    frames = build.add("Mul", frames, build.reshape(window, [length, 1])) if window else frames
    return _transform(
        build, frames, length, length // 2 + 1 if node.attributes["onesided"] else length, -1
    )
