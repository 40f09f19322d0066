"""An ortcore provider that compiles whole partitions with OpenVINO."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ortcore_openvino._runtime import import_openvino
from ortcore_providers import Backend, Device, DeviceIdentity, DeviceType, Provider, hookimpl

__all__ = ["OpenVINOOptions", "OpenVINOProvider", "import_openvino"]


@dataclass(frozen=True)
class OpenVINOOptions:
    device_type: str = "CPU"
    """One of OpenVINO's names, such as "GPU.1", "NPU" or "AUTO:GPU,CPU"."""
    precision: Literal["float32", "float16", "bfloat16", "FP32", "FP16"] = "float32"
    """What to compute in, where the hardware can. The capitals are onnxruntime's spelling."""
    num_of_threads: int = 0
    """0 follows the session's `intra_op_num_threads`."""
    cache_dir: str | None = None
    """Where OpenVINO keeps compiled models from one process to the next."""
    keep_nan: bool = True
    """False is faster, but lets Relu, Clip, HardSigmoid, MaxPool and Softmax hide a NaN."""

    def __post_init__(self) -> None:
        if not 0 <= self.num_of_threads < 2**31:
            raise ValueError(f"num_of_threads must be 0 or a count, not {self.num_of_threads}")


class OpenVINODevice(Device):
    """OpenVINO takes and gives host memory whatever it computes on, so there are no allocators."""

    identity = DeviceIdentity(DeviceType.CPU, vendor_id=0x8086)
    label = "openvino"

    def __init__(self) -> None:
        self._openvino = import_openvino()
        self._core: Any = None
        self.name = f"OpenVINO {self._openvino.get_version().partition('-')[0]}"

    @property
    def survives_fork(self) -> bool:  # type: ignore[override]
        """Its drivers and its pool of threads do not, so only a session starts them."""
        return self._core is None

    def open(self, options: OpenVINOOptions) -> Backend:
        from ortcore_openvino._backend import OpenVINOBackend

        self._core = self._core or self._openvino.Core()
        return OpenVINOBackend(self._core, options)


class OpenVINOProvider(Provider):
    name = "OpenVINOExecutionProvider"
    vendor = "ortcore"
    contract_version = 1
    expected_failures = dict.fromkeys(
        ("sizes/AveragePool", "sizes/MaxPool"), "OpenVINO's pools refuse an empty batch"
    )
    options = OpenVINOOptions

    def devices(self) -> list[Device]:
        return [OpenVINODevice()]


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [OpenVINOProvider()]
