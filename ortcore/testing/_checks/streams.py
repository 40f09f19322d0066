"""Queues. Each case first loads the stream with long copies, so that a race is always lost."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortcore.testing._blocks import host_buffer, noise
from ortcore.testing._cases import Batch, Skipped, require, single
from ortcore.testing._rig import Rig
from ortcore_providers import Array, MemoryKind, Stream

_BALLAST_NBYTES, _BALLAST_COPIES = 4 << 20, 24
_NBYTES = 4096


def batches() -> Iterator[Batch]:
    for check in (synchronize, order, device_synchronize):
        yield single(f"streams/{check.__name__}", check)


class Ballast:
    """Delays a stream, using only what every device has."""

    def __init__(self, rig: Rig) -> None:
        self._device = rig.device
        nbytes = min(_BALLAST_NBYTES, rig.state.default.allocator.max_nbytes or _BALLAST_NBYTES)
        self._buffers = [rig.block(rig.state.default, nbytes).buffer for _ in range(2)]
        rig.cleanup.callback(rig.device.synchronize)

    def queue(self, stream: Stream) -> None:
        for _ in range(_BALLAST_COPIES):
            self._device.copy(self._buffers[0], self._buffers[1], stream)


def open_stream(rig: Rig) -> Stream:
    if (stream := rig.device.create_stream()) is None:
        raise Skipped("the device has no streams")
    rig.cleanup.callback(stream.close)
    return stream


def synchronize(rig: Rig) -> None:
    stream = open_stream(rig)
    sent, received = _round_trip(rig, stream)
    stream.synchronize()
    require(
        np.array_equal(received, sent),
        "Missing wait: Stream.synchronize() returned before the queued upload and download were "
        "complete, or they ran out of order.",
    )


def device_synchronize(rig: Rig) -> None:
    streams = [open_stream(rig) for _ in range(2)]
    trips = [_round_trip(rig, stream) for stream in streams]
    for stream in streams:
        rig.cleanup.callback(stream.synchronize)
    rig.device.synchronize()
    require(
        all(np.array_equal(received, sent) for sent, received in trips),
        "Missing wait: Device.synchronize() returned before the work on its streams was complete.",
    )


def order(rig: Rig) -> None:
    """A value passes through two buffers, and is overwritten as soon as it has moved on."""
    stream, device = open_stream(rig), rig.device
    first, second = (rig.block(rig.state.default, _NBYTES) for _ in range(2))
    for block in (first, second):
        block.write(np.zeros(block.nbytes, np.uint8))
    sent = [_host_array(rig, noise(first.nbytes, turn)) for turn in range(3)]
    received = [_host_array(rig, np.zeros(first.nbytes, np.uint8)) for _ in sent]
    ballast = Ballast(rig)
    for source, target in zip(sent, received, strict=True):
        ballast.queue(stream)
        device.upload(host_buffer(source), first.buffer, stream)
        device.copy(first.buffer, second.buffer, stream)
        device.download(second.buffer, host_buffer(target), stream)
    stream.synchronize()
    require(
        all(map(np.array_equal, sent, received)),
        "Out of order: upload(), copy() and download() on one stream did not take effect in that "
        "order. Does one of them ignore its stream?",
    )


def _round_trip(rig: Rig, stream: Stream) -> tuple[Array, Array]:
    block = rig.block(rig.state.default, _NBYTES)
    sent = _host_array(rig, noise(block.nbytes))
    received = _host_array(rig, np.zeros(block.nbytes, np.uint8))
    Ballast(rig).queue(stream)
    rig.device.upload(host_buffer(sent), block.buffer, stream)
    rig.device.download(block.buffer, host_buffer(received), stream)
    return sent, received


def _host_array(rig: Rig, content: Array) -> Array:
    """Prefer host-accessible memory: drivers may not queue a copy to any other host memory."""
    if memory := rig.state.memories.get(MemoryKind.HOST_ACCESSIBLE):
        block = rig.block(memory, content.nbytes)
        if block.host_address:
            view = block.buffer.numpy()[: content.nbytes]
            view[:] = content
            return view
    rig.cleanup.callback(content.view)  # Keeps it alive until the queue has drained.
    return content
