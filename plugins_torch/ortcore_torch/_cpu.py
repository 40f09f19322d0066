"""PyTorch's CPU device, which computes in ordinary host memory."""

from __future__ import annotations

from ortcore_providers import (
    Backend,
    Device,
    DeviceIdentity,
    HostAllocator,
    MemoryKind,
    import_atomically,
)
from ortcore_torch._options import TorchOptions


class Cpu(Device):
    name = "PyTorch on the CPU"
    emulated = True  # The CPU provider is faster, so this one is used only when it is named.

    def __init__(self, device_id: int) -> None:
        self.identity = DeviceIdentity(device_id=device_id)
        self.allocators = {kind: HostAllocator() for kind in MemoryKind}

    def open(self, options: TorchOptions) -> Backend:
        self.survives_fork = False  # OpenMP's threads do not, and a child would wait for them.
        import_atomically("ortcore_torch._backend")
        from ortcore_torch._backend import TorchBackend
        from ortcore_torch._library import TorchLibrary

        return TorchBackend(TorchLibrary("cpu"), options.use_tf32)
