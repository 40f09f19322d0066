"""Devices, as scripts see them."""

from __future__ import annotations

from ortcore._memory.device import DeviceState
from ortcore._memory.memory import AllocatorStats
from ortcore_providers import MemoryKind


class OrtEpDevice:
    """One device of one provider."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state

    @property
    def ep_name(self) -> str:
        return self._state.provider.name

    @property
    def ep_vendor(self) -> str:
        return self._state.provider.vendor

    def allocator_stats(self) -> dict[str, AllocatorStats]:
        """Return each allocator's use over all sessions. One that the device lacks shows zeros."""
        memories = self._state.memories
        return {
            kind.value: memories[kind].stats() if kind in memories else AllocatorStats()
            for kind in MemoryKind
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrtEpDevice) and other._state is self._state

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return f"<OrtEpDevice {self._state}>"
