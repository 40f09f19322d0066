"""What an accelerator and its backend both refer to: its vendor and its streams."""

from __future__ import annotations

from typing import Any, NamedTuple

from ortcore_providers import Stream


class Vendor(NamedTuple):
    name: str
    pci_id: int
    dlpack_type: int
    pinned_dlpack_type: int | None


AMD = Vendor("AMD", 0x1002, 10, 11)
NVIDIA = Vendor("NVIDIA", 0x10DE, 2, 3)


class TorchStream(Stream):
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.handle = stream.native_handle

    def synchronize(self) -> None:
        self.stream.synchronize()
