"""A GPU, as the core sees it: three memories, copies and streams."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from ortcore_cuda._driver import Gpu, cu, invoke
from ortcore_cuda._listing import list_gpus
from ortcore_cuda._memory import DeviceAllocator, PinnedAllocator, SealableAllocator
from ortcore_cuda._options import CudaOptions
from ortcore_cuda._stream import CudaStream
from ortcore_providers import (
    Backend,
    Buffer,
    Device,
    DeviceIdentity,
    DeviceType,
    MemoryKind,
    Stream,
    Unavailable,
    import_atomically,
)

if TYPE_CHECKING:
    from ortcore_cuda._backend import Toolkit

_NVIDIA = 0x10DE
# The libraries of the cuda extra are CUDA 13's.
_OLDEST_DRIVER = 13000
_OLDEST_ARCHITECTURE = 75
_PER_THREAD_STREAM = 2


def find_devices() -> list[Device]:
    if (version := invoke(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise Unavailable(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but 13.0 "
            "is needed: install version 580 or later"
        )
    gpus = list_gpus()
    if not gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        remedy = "check nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}"
        raise Unavailable(f"the NVIDIA driver finds no GPU: {remedy}")
    if all(gpu.architecture < _OLDEST_ARCHITECTURE for gpu in gpus):
        raise Unavailable(
            f"{gpus[0].name} has compute capability {gpus[0].architecture / 10}, but CUDA 13 needs "
            f"{_OLDEST_ARCHITECTURE / 10} or later"
        )
    return [
        CudaDevice(Gpu(ordinal), gpu.name)
        for ordinal, gpu in enumerate(gpus)
        if gpu.architecture >= _OLDEST_ARCHITECTURE
    ]


class CudaDevice(Device):
    label = "cuda"

    def __init__(self, gpu: Gpu, name: str) -> None:
        self.gpu = gpu
        self.identity = DeviceIdentity(DeviceType.GPU, _NVIDIA, gpu.ordinal)
        self.name = name
        self.allocators = {
            MemoryKind.DEFAULT: DeviceAllocator(gpu),
            MemoryKind.HOST_ACCESSIBLE: PinnedAllocator(gpu),
            MemoryKind.READ_ONLY: SealableAllocator(gpu),
        }
        self._toolkit: Toolkit | None = None
        self._peers: dict[Gpu, bool] = {}

    @property
    def survives_fork(self) -> bool:  # type: ignore[override]
        return not Gpu.driver_is_started

    def open(self, options: CudaOptions) -> Backend:
        import_atomically("ortcore_cuda._backend")
        from ortcore_cuda._backend import CudaBackend, Toolkit

        self.name = self.gpu.name  # This starts the driver, whose name overrides NVML's.
        self._toolkit = self._toolkit or Toolkit(self.gpu)
        return CudaBackend(self._toolkit, options)

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self._copy(stream, cu.cuMemcpyHtoDAsync, target.address, source.host_address, source.nbytes)

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self._copy(stream, cu.cuMemcpyDtoHAsync, target.host_address, source.address, source.nbytes)

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        # With unified addressing, the driver tells from an address whose memory it is.
        self._copy(stream, cu.cuMemcpyAsync, target.address, source.address, source.nbytes)

    def is_peer(self, other: Device) -> bool:
        if not isinstance(other, CudaDevice) or other.gpu.ordinal == self.gpu.ordinal:
            return False
        if other.gpu not in self._peers:
            self._peers[other.gpu] = self._connect(other.gpu)
        return self._peers[other.gpu]

    def create_stream(self) -> Stream:
        return CudaStream(self.gpu)

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def _connect(self, peer: Gpu) -> bool:
        if not invoke(cu.cuDeviceCanAccessPeer, self.gpu.handle, peer.handle):
            return False
        with self.gpu:
            (status,) = cu.cuCtxEnablePeerAccess(peer.context, 0)
        return not status or status == cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED

    def _copy(self, stream: Stream | None, function: Any, *arguments: int) -> None:
        command = functools.partial(invoke, function, *arguments)
        with self.gpu:
            if isinstance(stream, CudaStream):
                stream.submit_copy(command)
            else:
                command(_PER_THREAD_STREAM)
                invoke(cu.cuStreamSynchronize, _PER_THREAD_STREAM)
