"""The options that onnxruntime's GPU providers have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ortcore_providers._public_names import publish

_FUNCTIONS = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")
# CUDA and HIP name their default streams with these handles.
_DEFAULT_STREAMS = (0, 1, 2)


@dataclass(frozen=True)
class GpuOptions:
    """The options that scripts for onnxruntime give to a GPU. Subclass it to add your own."""

    device_id: int = 0
    """Which of the provider's devices to use."""
    gpu_mem_limit: int | None = None
    """The most bytes in the session's arena."""
    arena_extend_strategy: Literal["kNextPowerOfTwo", "kSameAsRequested"] = "kNextPowerOfTwo"
    """How that arena grows."""
    do_copy_in_default_stream: bool = True
    """Whether copies use the stream that computes."""
    gpu_external_alloc: int = 0
    """The address of the caller's function that supplies the arena. See `ExternalAllocator`."""
    gpu_external_free: int = 0
    """The address of the function that takes such memory back."""
    gpu_external_empty_cache: int = 0
    """The address of a function that empties the caller's own cache."""
    tunable_op_enable: bool = False
    """Whether to use kernels that were chosen by timing."""
    tunable_op_tuning_enable: bool = False
    """Whether to time kernels that have not been chosen yet."""
    tunable_op_max_tuning_duration_ms: int = 0
    """The longest time for one such choice, or 0 for the provider's default."""
    user_compute_stream: int | None = None
    """The handle of the caller's stream. Read it through `callers_stream`."""
    has_user_compute_stream: bool | None = None
    """onnxruntime's flag for the option above."""
    use_tf32: bool = False
    """Whether float32 matmuls and convolutions may compute in TF32."""

    def __post_init__(self) -> None:
        if self.gpu_mem_limit is not None and not 0 < self.gpu_mem_limit < 1 << 64:
            raise ValueError(f"gpu_mem_limit must be a positive size, not {self.gpu_mem_limit}")
        if not 0 <= (limit := self.tunable_op_max_tuning_duration_ms) < 1 << 31:
            raise ValueError(f"tunable_op_max_tuning_duration_ms must be 0 to 2**31, not {limit}")
        for name in (*_FUNCTIONS, "user_compute_stream"):
            address = getattr(self, name) or 0
            special = (0,) if name in _FUNCTIONS else _DEFAULT_STREAMS
            # Nothing lives in the first page.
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


publish("ortcore_providers", [GpuOptions])
