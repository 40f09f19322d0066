"""The sets of element types that operators accept."""

from collections.abc import Set
from typing import TypeAlias

from ortcore_providers import ElementType, import_atomically

Types: TypeAlias = Set[ElementType]

FLOAT32 = frozenset({ElementType.FLOAT})
FLOATS = FLOAT32 | {ElementType.DOUBLE}
HALVES = frozenset({ElementType.FLOAT16, ElementType.BFLOAT16})
SIGNED = frozenset({ElementType.INT8, ElementType.INT16, ElementType.INT32, ElementType.INT64})
UNSIGNED = frozenset(
    {ElementType.UINT8, ElementType.UINT16, ElementType.UINT32, ElementType.UINT64}
)
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
"""As `kNumbers` in C++. With `widen=True`, an operator that takes float32 takes `HALVES` too."""
BOOL = frozenset({ElementType.BOOL})
STRING = frozenset({ElementType.STRING})
ANY = frozenset(ElementType)
PACKED = frozenset(type_ for type_ in ANY if 0 < type_.bits < 8)
"""The types narrower than a byte, whose elements are packed together."""
MOVABLE = ANY - PACKED
"""The types that a step can copy element by element, strings included."""


def largest_float(element_type: ElementType) -> float:
    """Return the largest finite value of a floating-point type, even of one that NumPy lacks."""
    return float(import_atomically("ml_dtypes").finfo(element_type.dtype).max)
