"""One session's settings, under onnxruntime's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

_ADDRESSES = (
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "user_compute_stream",
)


@dataclass(frozen=True)
class CudaOptions:
    """The CUDA provider's options, each of which docs/cuda.md describes."""

    device_id: int = 0
    gpu_mem_limit: int | None = None
    arena_extend_strategy: Literal["kNextPowerOfTwo", "kSameAsRequested"] = "kNextPowerOfTwo"
    cudnn_conv_algo_search: Literal["EXHAUSTIVE", "HEURISTIC", "DEFAULT"] = "EXHAUSTIVE"
    do_copy_in_default_stream: bool = True
    gpu_external_alloc: int = 0
    gpu_external_free: int = 0
    gpu_external_empty_cache: int = 0
    tunable_op_enable: bool = False
    tunable_op_tuning_enable: bool = False
    tunable_op_max_tuning_duration_ms: int = 0
    user_compute_stream: int | None = None
    has_user_compute_stream: bool | None = None
    enable_cuda_graph: bool = False
    use_tf32: bool = False
    cudnn_conv_use_max_workspace: bool = True
    use_ep_level_unified_stream: bool = False
    # These choose among onnxruntime's own kernels, so they have no effect here.
    cudnn_conv1d_pad_to_nc1d: bool = False
    enable_skip_layer_norm_strict_mode: bool = False
    fuse_conv_bias: bool = False
    prefer_nhwc: bool = False
    sdpa_kernel: int = 0

    def __post_init__(self) -> None:
        if self.gpu_mem_limit is not None and not 0 < self.gpu_mem_limit < 1 << 64:
            raise ValueError(f"gpu_mem_limit must be a positive size, not {self.gpu_mem_limit}")
        if (duration := self.tunable_op_max_tuning_duration_ms) < 0:
            raise ValueError(f"tunable_op_max_tuning_duration_ms must be 0 or more, not {duration}")
        for name in _ADDRESSES:
            address = getattr(self, name) or 0
            # Nothing lives in the first page. Streams 1 and 2 are CUDA's two default streams.
            special = (0, 1, 2) if name == "user_compute_stream" else (0,)
            if address not in special and not 4096 <= address < 1 << 64:
                raise ValueError(f"{name} must be an address, not {address}")
        external = self.gpu_external_alloc, self.gpu_external_free
        if any((*external, self.gpu_external_empty_cache)) and not all(external):
            raise ValueError("an external allocator needs gpu_external_alloc and gpu_external_free")
        if self.tunable_op_tuning_enable and not self.tunable_op_enable:
            raise ValueError("tunable_op_tuning_enable needs tunable_op_enable")

    @property
    def callers_stream(self) -> int | None:
        """The handle of the stream that the caller wants all work on, if there is one."""
        # onnxruntime writes "no stream" as two zeros, and otherwise ignores the flag.
        if self.has_user_compute_stream is False and self.user_compute_stream == 0:
            return None
        return self.user_compute_stream
