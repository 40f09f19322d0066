"""One adapter as an ortcore device, and its backend."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_providers import (
    STANDARD_REWRITES,
    Buffer,
    Device,
    DeviceIdentity,
    DeviceType,
    KernelBackend,
    MemoryKind,
    Node,
    Stream,
)
from ortcore_webgpu import _elementwise, _matmul, _movement, _reductions, _sorting  # noqa: F401
from ortcore_webgpu._memory import BlockAllocator, Gpu
from ortcore_webgpu._shaders import KERNELS
from ortcore_webgpu._stream import WebGpuStream


class WebGpuDevice(Device):
    label = "webgpu"

    def __init__(self, described: dict[str, Any], device_id: int) -> None:
        self.identity = DeviceIdentity(DeviceType.GPU, described["info"]["vendor_id"], device_id)
        self.name = described["info"]["device"]
        self.emulated = described["info"]["adapter_type"] == "CPU"
        self._gpu = gpu = Gpu(described, device_id)
        kinds = [k for k in MemoryKind if gpu.mappable or k is not MemoryKind.HOST_ACCESSIBLE]
        self.allocators = {kind: BlockAllocator(gpu, kind) for kind in kinds}
        self._streams: set[weakref.ref[WebGpuStream]] = set()

    @property
    def survives_fork(self) -> bool:  # type: ignore[override]
        return not Gpu.driver_is_started

    def open(self, options: object) -> KernelBackend:
        return WebGpuBackend(self._gpu, self.allocators[MemoryKind.DEFAULT].max_nbytes or 0)

    def create_stream(self) -> Stream:
        stream = WebGpuStream(self._gpu)
        # The callback is native. One in Python, like WeakSet's, would swallow Ctrl-C.
        self._streams.add(weakref.ref(stream, self._streams.discard))
        return stream

    def synchronize(self) -> None:
        for reference in self._streams.copy():
            if (stream := reference()) is not None:
                stream.drain()

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self._enqueue(stream, lambda queue: queue.write(target, source.numpy()))

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        receive = functools.partial(np.copyto, target.numpy())
        self._enqueue(stream, lambda queue: queue.read(source, receive))

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self._enqueue(stream, lambda queue: queue.copy(source, target))

    def _enqueue(self, stream: Any, command: Callable[[WebGpuStream], None]) -> None:
        queue = stream or WebGpuStream(self._gpu)
        with self._gpu.lock:
            command(queue)
        if stream is None:
            queue.synchronize()


class WebGpuBackend(KernelBackend):
    rewrites = STANDARD_REWRITES

    def __init__(self, gpu: Gpu, max_nbytes: int) -> None:
        super().__init__(KERNELS)
        self.gpu = gpu
        self._max_nbytes = max_nbytes

    def decline(self, node: Node) -> str | None:
        for value in (*node.reads, *node.writes):
            sizes = [size for size in value.shape or () if isinstance(size, int)]
            if value.element_type and len(sizes) == len(value.shape or ()):
                nbytes = math.prod(sizes) * value.element_type.bits // 8
                if nbytes > self._max_nbytes:
                    return f"{value.name!r} has {nbytes} bytes, and the limit is {self._max_nbytes}"
        return super().decline(node)
