"""The provider for NVIDIA GPUs. Importing it touches neither the driver nor any CUDA package."""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Sequence

from ortcore_cuda._options import CudaOptions
from ortcore_providers import (
    Device,
    Provider,
    Unavailable,
    call_importing,
    hookimpl,
    import_atomically,
)

__all__ = ["CudaProvider"]


class CudaProvider(Provider):
    """Offers one device for each NVIDIA GPU."""

    name = "CUDAExecutionProvider"
    vendor = "NVIDIA"
    contract_version = 1
    options = CudaOptions

    def devices(self) -> Sequence[Device]:
        missing = []
        modules = "cuda", "cuda.bindings", "pynvml"
        if not call_importing(lambda: all(map(importlib.util.find_spec, modules))):
            missing.append("the cuda extra is not installed: run pip install 'ortcore[cuda]'")
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            missing.append(
                "there is no NVIDIA driver (libcuda.so.1): install version 580 or later, and "
                "start a container with --gpus all"
            )
        if missing:
            raise Unavailable("; and ".join(missing))

        import_atomically("ortcore_cuda._device")
        from ortcore_cuda._device import find_devices

        return find_devices()


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [CudaProvider()]
