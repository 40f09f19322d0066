"""Values narrower than a byte, which stay packed on the device until they are used.

Unpacking is one Gather from a table of what each of the 256 bytes holds.
"""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.sizes import Size


def unpacked(build: LoweringBuilder, packed: Value, levels: Array, length: Size) -> Value:
    """Return the first `length` values of each row of bytes, the low bits first, as float32.

    `levels` has the number that each pattern of bits stands for.
    """
    bits = len(levels).bit_length() - 1
    table = levels[np.arange(256)[:, None] >> np.arange(0, 8, bits) & len(levels) - 1]
    indices = build.cast(packed, ElementType.INT32)
    values = build.add("Gather", build.constant(table, ElementType.FLOAT), indices)
    *rows, nbytes = build.sizes(packed)
    values = build.reshape(values, [*rows, count := nbytes * (8 // bits)])
    return values if count == length else build.slice(values, -1, 0, length)


def as_bytes(build: LoweringBuilder, x: Value) -> tuple[Value, Array] | None:
    """Return a constant of 2 or 4 bits as rows of bytes, which any device holds, and its levels."""
    if (
        x.constant is None
        or not x.constant.shape
        or (bits := x.constant.element_type.bits) not in (2, 4)
    ):
        return None
    *rows, length = x.constant.shape
    shape = (*rows, -(-length * bits // 8))

    def pack(values: Array) -> Array:
        patterns = np.zeros((*rows, shape[-1] * 8 // bits), np.uint8)
        patterns[..., :length] = values.view(np.uint8) & 2**bits - 1
        shifted = patterns.reshape(*shape, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(np.bitwise_or.reduce(shifted, -1))

    packed = DerivedConstant(ElementType.UINT8, shape, pack, [x], "as rows of bytes")
    levels = np.arange(2**bits, dtype=np.uint8).view(x.constant.element_type.dtype)
    return packed.named(build.new_name("packed")), levels.astype(np.float32)


def as_floats(build: LoweringBuilder, x: Value) -> Value:
    """Convert to float32. A constant needs no support for its own type if that is below a byte."""
    if found := as_bytes(build, x):
        return unpacked(build, *found, build.size(x, -1))
    if x.constant is not None and x.constant.size == 1:
        return build.constant(x.constant.numpy(), ElementType.FLOAT)
    return build.cast(x, ElementType.FLOAT)
