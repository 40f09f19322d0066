"""The kernel table. Each module adds its operators, and has its CUDA source beside it."""

from ortcore_cuda._kernels import (  # noqa: F401
    attention,
    block_matmul,
    convolution,
    elementwise,
    grouped_attention,
    matmul,
    movement,
    pooling,
    rows,
    sorting,
)
from ortcore_cuda._kernels.launch import KERNELS

__all__ = ["KERNELS"]
