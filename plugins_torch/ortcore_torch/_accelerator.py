"""One of PyTorch's accelerators: its three memories, its copies and its streams.

Making one imports no torch. That waits until it is first used.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ortcore_providers import (
    Allocator,
    Backend,
    Buffer,
    Device,
    DeviceIdentity,
    DeviceType,
    ElementType,
    MemoryKind,
    OutOfMemory,
    Stream,
    Tensor,
    Unavailable,
    import_atomically,
)
from ortcore_torch._hardware import AMD, CAPTURE_LOCK, NVIDIA, TorchStream, Vendor
from ortcore_torch._options import RocmOptions, TorchOptions

if TYPE_CHECKING:
    from ortcore_torch._library import TorchLibrary


def find_accelerator(target: str) -> Accelerator:
    """Ask PyTorch for a device that was not listed, such as "xpu:0"."""
    torch, (kind, _, index) = import_atomically("torch"), target.partition(":")
    _require(torch, kind, int(index))
    if kind == "cuda":
        return Accelerator(kind, int(index), AMD if torch.version.hip else NVIDIA)
    dlpack_type, _ = torch.empty(0, device=target).__dlpack_device__()
    return Accelerator(kind, int(index), Vendor(kind.upper(), 0, int(dlpack_type), None))


def _require(torch: Any, kind: str, index: int) -> None:
    present, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    if present is None or present.type != kind or index >= count:
        names = [f"{present.type}:{each}" for each in range(count if present else 0)]
        raise Unavailable(
            f"PyTorch {torch.__version__} has no device {kind}:{index}. "
            f"It has: {', '.join(['cpu', *names])}."
        )


class Accelerator(Device):
    def __init__(self, kind: str, index: int, vendor: Vendor) -> None:
        self.target = f"{kind}:{index}"
        self.vendor = vendor
        self.identity = DeviceIdentity(DeviceType.GPU, vendor.pci_id, index)
        self.name = f"{vendor.name} GPU {index}"
        self.label = kind  # Like onnxruntime, PyTorch calls an AMD GPU "cuda".
        self.allocators = {
            MemoryKind.DEFAULT: _DeviceAllocator(self),
            MemoryKind.HOST_ACCESSIBLE: _PinnedAllocator(self),
            # Weights outlive every run, so they have blocks of their own. PyTorch cannot seal them.
            MemoryKind.READ_ONLY: _DeviceAllocator(self),
        }
        self._library: TorchLibrary | None = None

    @property
    def library(self) -> TorchLibrary:
        if self._library is None:
            self.survives_fork = False
            module = import_atomically("ortcore_torch._library")
            _require(module.torch, self.label, self.identity.device_id)
            if self.label == "cuda":
                self.name = module.torch.cuda.get_device_name(self.identity.device_id)
            self._library = module.TorchLibrary(self.target, self.vendor.dlpack_type)
        return self._library

    def open(self, options: TorchOptions | RocmOptions) -> Backend:
        import_atomically("ortcore_torch._gpu_backend")
        from ortcore_torch._gpu_backend import GpuBackend

        if isinstance(options, TorchOptions):
            options = RocmOptions(use_tf32=options.use_tf32)
        return GpuBackend(self.library, self.vendor, options)

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self.copy(source, target, stream)

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self.copy(source, target, stream)

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        origin, destination = (
            self.library.view(Tensor(buffer, ElementType.UINT8, [buffer.nbytes]))
            for buffer in (source, target)
        )
        queue = stream.stream if isinstance(stream, TorchStream) else None
        if source.host_address and target.host_address:  # PyTorch would not queue this copy.
            (stream or self).synchronize()
        with queue or contextlib.nullcontext():
            destination.copy_(origin, non_blocking=True)
        if queue is None:
            self.wait_for_current_stream()

    def create_stream(self) -> TorchStream:
        return TorchStream(import_atomically("torch").Stream(self.library.device))

    def synchronize(self) -> None:
        accelerator, place = import_atomically("torch").accelerator, self.library.device
        with CAPTURE_LOCK:
            accelerator.synchronize(place)

    def wait_for_current_stream(self) -> None:
        import_atomically("torch").accelerator.current_stream(self.library.device).synchronize()


class _DeviceAllocator(Allocator):
    """A handle is a list that holds a tensor of bytes, from PyTorch's caching allocator."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self.dlpack_device_type = device.vendor.dlpack_type

    def allocate(self, nbytes: int) -> list[Any]:
        torch = import_atomically("torch")
        try:
            block = torch.empty(nbytes, dtype=torch.uint8, **self._placement())
        except RuntimeError as error:
            if self._device.library.is_out_of_memory(error):
                raise OutOfMemory(str(error)) from None
            raise
        # PyTorch reuses a block while its stream still works on it, and we use other streams.
        self._device.wait_for_current_stream()
        return [block]

    def free(self, handle: list[Any]) -> None:
        handle.clear()

    def address(self, handle: list[Any]) -> int:
        return int(handle[0].data_ptr())

    def empty_cache(self) -> None:
        accelerator = import_atomically("torch").accelerator
        with CAPTURE_LOCK:
            accelerator.empty_cache()

    def _placement(self) -> dict[str, Any]:
        return {"device": self._device.library.device}


class _PinnedAllocator(_DeviceAllocator):
    def __init__(self, device: Accelerator) -> None:
        super().__init__(device)
        self.dlpack_device_type = device.vendor.pinned_dlpack_type

    def host_address(self, handle: list[Any]) -> int:
        return self.address(handle)

    def empty_cache(self) -> None:
        torch = import_atomically("torch")
        if torch.__version__ >= (2, 13):  # Older ones keep freed blocks, for later allocations.
            with CAPTURE_LOCK:
                torch.accelerator.empty_host_cache()

    def _placement(self) -> dict[str, Any]:
        return {"device": "cpu", "pin_memory": True}
