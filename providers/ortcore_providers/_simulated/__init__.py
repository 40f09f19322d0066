"""A simulated accelerator. It needs no hardware, but has a GPU's rules for memory and streams."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_providers import Device, Provider, hookimpl, import_atomically
from ortcore_providers._simulated.options import SimulatedOptions


class SimulatedProvider(Provider):
    """Two devices, which can read each other's memory unless `peer_access` is False."""

    name = "SimulatedExecutionProvider"
    vendor = "ortcore"
    contract_version = 1
    options = SimulatedOptions

    def __init__(self, peer_access: bool = True) -> None:
        self._peer_access = peer_access

    def devices(self) -> Sequence[Device]:
        import_atomically("ortcore_providers._simulated.device")
        from ortcore_providers._simulated.device import SimulatedDevice

        return [SimulatedDevice(device_id, self._peer_access) for device_id in (0, 1)]


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [SimulatedProvider()]
