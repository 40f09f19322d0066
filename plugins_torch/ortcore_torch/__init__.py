"""The providers for PyTorch's devices, ROCm among them. Listing them does not import torch."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_providers import Device, Provider, hookimpl, import_atomically
from ortcore_torch._options import RocmOptions, TorchOptions

__all__ = ["RocmProvider", "TorchProvider"]


class TorchProvider(Provider):
    """Offers PyTorch's GPUs and then its CPU. Other accelerators are found when they are named."""

    name = "TorchExecutionProvider"
    vendor = "ortcore"
    contract_version = 1
    options = TorchOptions

    def __init__(self) -> None:
        self._devices: dict[str, Device] = {}

    def devices(self) -> Sequence[Device]:
        self._devices = import_atomically("ortcore_torch._listing").torch_devices()
        return list(self._devices.values())

    def find_device(self, options: TorchOptions) -> Device | None:
        if (name := options.device) is None:
            return None
        name = "cpu" if name.partition(":")[0] == "cpu" else name if ":" in name else f"{name}:0"
        if name not in self._devices:
            found = import_atomically("ortcore_torch._accelerator").find_accelerator(name)
            self._devices.setdefault(name, found)
        return self._devices[name]


class RocmProvider(Provider):
    """Offers one device for each AMD GPU, where PyTorch is a ROCm build."""

    name = "ROCMExecutionProvider"
    vendor = "AMD"
    contract_version = 1
    options = RocmOptions

    def devices(self) -> Sequence[Device]:
        devices: list[Device] = import_atomically("ortcore_torch._listing").rocm_devices()
        return devices


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [RocmProvider(), TorchProvider()]
