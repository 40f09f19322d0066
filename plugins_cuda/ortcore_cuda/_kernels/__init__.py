"""The kernel table. Each module adds its operators, and has its CUDA source beside it."""

from ortcore_cuda._kernels import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    matmul,
    movement,
    pooling,
    rows,
)
from ortcore_cuda._kernels.launch import KERNELS

__all__ = ["KERNELS"]
