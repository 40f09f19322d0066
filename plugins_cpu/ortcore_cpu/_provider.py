"""The provider and its one device. Discovery imports this, so kernels load only on `open`."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import Literal

from ortcore_providers import (
    ArenaConfig,
    Backend,
    Device,
    HostAllocator,
    MemoryKind,
    Provider,
    import_atomically,
)


@dataclass(frozen=True, slots=True)
class CpuOptions:
    """The provider's options."""

    arena_extend_strategy: Literal["kNextPowerOfTwo", "kSameAsRequested"] = "kNextPowerOfTwo"
    """With `kSameAsRequested`, the session has its own arena, which grows only as needed."""


class CpuProvider(Provider):
    """Runs models on the host's processors."""

    name = "CPUExecutionProvider"
    contract_version = 1
    vendor = "ortcore"
    options = CpuOptions

    def devices(self) -> list[Device]:
        return [CpuDevice()]


class CpuDevice(Device):
    def __init__(self) -> None:
        self.name = _processor_name()
        # Separate, so that weights can be sealed, and a kept result never pins workspace.
        self.allocators = {kind: HostAllocator() for kind in MemoryKind}

    def open(self, options: CpuOptions) -> Backend:
        import_atomically("ortcore_cpu._backend")
        from ortcore_cpu._backend import CpuBackend

        exact = options.arena_extend_strategy == "kSameAsRequested"
        return CpuBackend(ArenaConfig(exact=True) if exact else None)


def _processor_name() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    except OSError:
        pass
    return platform.machine()
