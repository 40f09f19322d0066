"""PyTorch's fast kernels. The array kit has the primitives, and other operators are lowered."""

from ortcore_torch._operators import (
    attention,
    basic,
    caches,
    matmul,
    normalization,
    unsigned,
    windows,
)

_FAMILIES = attention, basic, caches, matmul, normalization, unsigned, windows
TABLES = tuple(family.OPERATORS for family in _FAMILIES)
