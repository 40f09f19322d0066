"""One session's settings, under onnxruntime's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ortcore_providers import GpuOptions


@dataclass(frozen=True)
class CudaOptions(GpuOptions):
    """The CUDA provider's options, each of which docs/cuda.md describes."""

    cudnn_conv_algo_search: Literal["EXHAUSTIVE", "HEURISTIC", "DEFAULT"] = "EXHAUSTIVE"
    enable_cuda_graph: bool = False
    cudnn_conv_use_max_workspace: bool = True
    use_ep_level_unified_stream: bool = False
    # These choose among onnxruntime's own kernels, so they have no effect here.
    cudnn_conv1d_pad_to_nc1d: bool = False
    enable_skip_layer_norm_strict_mode: bool = False
    fuse_conv_bias: bool = False
    prefer_nhwc: bool = False
    sdpa_kernel: int = 0
