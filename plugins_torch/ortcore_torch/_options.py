"""One session's settings, each of which docs/torch.md describes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ortcore_providers import GpuOptions


@dataclass(frozen=True)
class TorchOptions:
    device: str | None = None
    use_tf32: bool = False

    def __post_init__(self) -> None:
        if self.device is not None and not re.fullmatch("[a-z_]+(:(0|[1-9][0-9]?))?", self.device):
            raise ValueError(f"device must be one such as 'cpu' or 'cuda:1', not {self.device!r}")


@dataclass(frozen=True)
class RocmOptions(GpuOptions):
    """The options of onnxruntime's ROCm provider."""

    miopen_conv_exhaustive_search: bool = False
    enable_hip_graph: bool = False
    # PyTorch has nothing that this or `do_copy_in_default_stream` could control.
    miopen_conv_use_max_workspace: bool = True
