"""What an accelerator and its backend both refer to: its vendor, its streams and a lock."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from ortcore_providers import Stream

CAPTURE_LOCK = threading.RLock()
"""Held to capture a graph, and to do what may wait for a whole device, which would fail a capture.

PyTorch allows one capture at a time in a process. A finaliser may free memory during one.
"""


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
