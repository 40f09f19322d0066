"""Fourier transforms and their windows. The last axis has size 1 if real, and 2 if complex."""

from __future__ import annotations

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import (
    Shape,
    Symbol,
    may_equal,
    may_reach,
    replaced,
    size_at,
    symbols,
)

FAMILY = Family()


@FAMILY.rule("BlackmanWindow HammingWindow HannWindow", types=["output_datatype"], host=[0])
def window(node: Node, size: Array) -> Resolved:
    length = check.scalar(size, "size")
    require(may_reach(length, 0), f"size is {length}, which is negative")
    return [(length,)], None


@FAMILY.rule("MelWeightMatrix", types=["output_datatype"], host=[0, 1], partial=True)
def mel_weights(node: Node, bands: Array, length: Array, *_: Shape) -> Resolved:
    bins = check.scalar(length, "dft_length") // 2 + 1
    return [(bins, check.scalar(bands, "num_mel_bins"))], None


@FAMILY.rule("DFT", host=[1, 2], partial=True)
def transform(
    node: Node, x: Shape, length: Array | None = None, axis: Array | None = None
) -> Resolved:
    require(len(x) >= 2, "the input must have at least two axes")
    onesided = node.attributes["onesided"]
    to_real = onesided and node.attributes["inverse"]
    is_valid = may_equal(x[-1], 1) or may_equal(x[-1], 2)
    require(is_valid, "the signal's last axis must have size 1 (real) or 2 (complex)")
    is_valid = to_real or not onesided or may_equal(x[-1], 1)
    require(is_valid, "a one-sided transform takes a real signal")
    along, parts = -2 if axis is None else check.scalar(axis, "axis"), 1 if to_real else 2
    if isinstance(along, Symbol):
        keeps_sizes = length is None and not onesided
        return [(*(x[:-1] if keeps_sizes else symbols(len(x) - 1)), parts)], None
    along = check.axis(along, len(x))
    require(along < len(x) - 1, "the last axis holds real and imaginary parts, and is no signal")
    size = 2 * (x[along] - 1) if to_real else x[along]
    size = size if length is None else check.scalar(length, "dft_length")
    size = size // 2 + 1 if onesided and not to_real else size
    return [(*replaced(x[:-1], along, size), parts)], along


@FAMILY.rule("STFT", host=[1, 3], partial=True)
def short_time_transform(
    node: Node, x: Shape, step: Array, window: Shape | None = None, length: Array | None = None
) -> Resolved:
    samples = size_at(x, 1)
    size = samples if window is None else size_at(window, 0)
    size = size if length is None else check.scalar(length, "frame_length")
    frames = (samples - size) // check.scalar(step, "frame_step") + 1
    bins = size // 2 + 1 if node.attributes["onesided"] else size
    return [(size_at(x, 0), frames, bins, 2)], None
