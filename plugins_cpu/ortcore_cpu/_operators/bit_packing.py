"""Pack and Unpack, which store small unsigned values densely in words."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._table import numpy_kernel
from ortcore_providers import Array, ElementType, Node

_WORDS = frozenset({ElementType.UINT8, ElementType.UINT32})


def _guard(node: Node) -> str | None:
    bits, radix, size = map(node.attributes.get, ("bits", "radix", "group_size"))
    if bits is not None and radix is None and size is None:
        return None if 1 <= bits <= 8 else f"bits is {bits} where 1 to 8 was expected"
    if bits is not None or radix is None or size is None:
        return "it needs either bits, or both radix and group_size"
    if 2 <= radix <= 256 and 1 <= size < 63 and radix**size < 2**63:
        return None
    return f"groups of {size} values in radix {radix} are out of range"


class _Packing:
    """Groups of `size` digits, each stored as one number of `width` bits."""

    def __init__(self, bits: int = 0, radix: int = 0, group_size: int = 1) -> None:
        self.radix, self.size = radix or 2**bits, group_size
        self.width = (self.radix**self.size - 1).bit_length()
        self.place_values = self.radix ** np.arange(self.size, dtype=np.int64)


def _padded(x: Array, unit: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % unit)])


@numpy_kernel("Pack", types={ElementType.UINT8}, guard=_guard)
def pack(x: Array, *, axis: int, output_type: int, **settings: int) -> Array:
    packing, word = _Packing(**settings), ElementType(output_type)
    if x.size and x.max() >= packing.radix:
        raise ValueError(f"the value {x.max()} is not below {packing.radix}")
    digits = _padded(np.moveaxis(x, axis, -1), packing.size)
    rows, groups = digits.shape[:-1], digits.shape[-1] // packing.size
    numbers = digits.reshape(*rows, groups, packing.size) @ packing.place_values
    octets = np.ascontiguousarray(numbers, "<i8")[..., None].view(np.uint8)
    bits = np.unpackbits(octets, -1, packing.width, "little").reshape(*rows, groups * packing.width)
    packed = np.packbits(_padded(bits, word.bits), -1, "little")
    return np.moveaxis(np.ascontiguousarray(packed).view(word.dtype), -1, axis)


@numpy_kernel("Unpack", types=_WORDS, guard=_guard)
def unpack(x: Array, count: Array, *, axis: int, **settings: int) -> Array:
    packing, length = _Packing(**settings), int(count.item())
    words = np.ascontiguousarray(np.moveaxis(x, axis, -1))
    rows, groups = words.shape[:-1], -(-length // packing.size)
    if length < 0 or words.shape[-1] != -(-groups * packing.width // (8 * x.itemsize)):
        raise ValueError(f"{words.shape[-1]} words do not hold exactly {length} values")
    bits = np.unpackbits(words.view(np.uint8), -1, None, "little")[..., : groups * packing.width]
    numbers = bits.reshape(*rows, groups, packing.width) @ (
        1 << np.arange(packing.width, dtype=np.int64)
    )
    digits = numbers[..., None] // packing.place_values % packing.radix
    return np.moveaxis(digits.reshape(*rows, groups * packing.size)[..., :length], -1, axis)
