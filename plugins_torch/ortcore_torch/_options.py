"""One session's settings, each of which docs/torch.md describes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

_ADDRESSES = (
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "user_compute_stream",
)


@dataclass(frozen=True)
class TorchOptions:
    device: str | None = None
    use_tf32: bool = False

    def __post_init__(self) -> None:
        if self.device is not None and not re.fullmatch("[a-z_]+(:(0|[1-9][0-9]?))?", self.device):
            raise ValueError(f"device must be one such as 'cpu' or 'cuda:1', not {self.device!r}")


@dataclass(frozen=True)
class RocmOptions:
    """The options of onnxruntime's ROCm provider."""

    device_id: int = 0
    gpu_mem_limit: int | None = None
    arena_extend_strategy: Literal["kNextPowerOfTwo", "kSameAsRequested"] = "kNextPowerOfTwo"
    gpu_external_alloc: int = 0
    gpu_external_free: int = 0
    gpu_external_empty_cache: int = 0
    user_compute_stream: int | None = None
    has_user_compute_stream: bool | None = None
    miopen_conv_exhaustive_search: bool = False
    tunable_op_enable: bool = False
    tunable_op_tuning_enable: bool = False
    tunable_op_max_tuning_duration_ms: int = 0
    enable_hip_graph: bool = False
    use_tf32: bool = False
    # PyTorch has nothing that these could control.
    do_copy_in_default_stream: bool = True
    miopen_conv_use_max_workspace: bool = True

    def __post_init__(self) -> None:
        if self.gpu_mem_limit is not None and not 0 < self.gpu_mem_limit < 1 << 64:
            raise ValueError(f"gpu_mem_limit must be a positive size, not {self.gpu_mem_limit}")
        if not 0 <= (limit := self.tunable_op_max_tuning_duration_ms) < 1 << 31:
            raise ValueError(f"tunable_op_max_tuning_duration_ms must be 0 to 2**31, not {limit}")
        for name in _ADDRESSES:
            # Nothing lives in the first page.
            if (address := getattr(self, name)) and not 4096 <= address < 1 << 64:
                raise ValueError(f"{name} must be an address, not {address}")
        external = self.gpu_external_alloc, self.gpu_external_free
        if any((*external, self.gpu_external_empty_cache)) and not all(external):
            raise ValueError("an external allocator needs gpu_external_alloc and gpu_external_free")
        if self.tunable_op_tuning_enable and not self.tunable_op_enable:
            raise ValueError("tunable_op_tuning_enable needs tunable_op_enable")

    @property
    def callers_stream(self) -> int | None:
        """The handle of the caller's stream, if there is one. 0 is the default stream."""
        # onnxruntime writes "no stream" as two zeros, and otherwise ignores the flag.
        if self.has_user_compute_stream is False and self.user_compute_stream == 0:
            return None
        return self.user_compute_stream
