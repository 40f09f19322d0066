"""PyTorch as an array library, whose tensors share the core's buffers through DLPack."""

from __future__ import annotations

from typing import Any

import torch

from ortcore_providers import Array, ArrayLibrary, Tensor
from ortcore_torch._operators import unsigned

_DLPACK_CPU = 1


class TorchLibrary(ArrayLibrary):
    def __init__(self, device: str, dlpack_type: int = _DLPACK_CPU) -> None:
        super().__init__(torch, device)
        self.dtypes = {**self.dtypes, **unsigned.DTYPES}
        self._dlpack_device = dlpack_type, self.device.index or 0

    def view(self, tensor: Tensor) -> Any:
        """Return a tensor over the same memory. For pinned memory, it is on the CPU."""
        place = (_DLPACK_CPU, 0) if tensor.buffer.host_address else self._dlpack_device
        return torch.from_dlpack(self.capsule(tensor, *place))

    def load(self, tensor: Tensor) -> Any:
        if not tensor.nbytes:
            dtype = self.dtypes[tensor.element_type]
            return torch.empty(tensor.shape, dtype=dtype, device=self.device)
        return self.view(tensor).to(self.device, non_blocking=True)

    def store(self, array: Any, tensor: Tensor) -> None:
        # An output that was updated in place is already there.
        if array.data_ptr() != tensor.address or not array.is_contiguous():
            self.view(tensor).copy_(array, non_blocking=True)

    def to_numpy(self, array: Any) -> Array:
        return super().to_numpy(array.cpu())

    @staticmethod
    def is_out_of_memory(error: BaseException | None) -> bool:
        """For host memory and pinned memory, PyTorch's error has no type of its own."""
        phrases = "can't allocate memory", "out of memory"
        return isinstance(error, torch.OutOfMemoryError) or any(p in str(error) for p in phrases)
