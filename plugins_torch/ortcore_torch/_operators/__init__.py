"""PyTorch's fast kernels. The array kit has the primitives, and other operators are lowered."""

from ortcore_torch._operators import attention, basic, caches, matmul, normalization, windows

TABLES = tuple(m.OPERATORS for m in (attention, basic, caches, matmul, normalization, windows))
