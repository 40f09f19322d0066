"""Stream ordering. Each case first queues long copies, so that a missing wait always shows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortcore.testing._blocks import host_buffer, random_bytes
from ortcore.testing._cases import Batch, single
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, require
from ortcore_providers import Array, MemoryKind, Stream

_DELAY_NBYTES, _DELAY_COPIES = 4 << 20, 24
_NBYTES = 4096


def batches() -> Iterator[Batch]:
    for check in (synchronize, order, device_synchronize):
        yield single(f"streams/{check.__name__}", check)


class StreamDelay:
    """Delays a stream, using only what every device has."""

    def __init__(self, harness: Harness) -> None:
        self._device = harness.device
        nbytes = min(_DELAY_NBYTES, harness.state.default.allocator.max_nbytes or _DELAY_NBYTES)
        self._buffers = [harness.block(harness.state.default, nbytes).buffer for _ in range(2)]
        harness.cleanup.callback(harness.device.synchronize)

    def queue(self, stream: Stream) -> None:
        for _ in range(_DELAY_COPIES):
            self._device.copy(self._buffers[0], self._buffers[1], stream)


def open_stream(harness: Harness) -> Stream:
    if (stream := harness.device.create_stream()) is None:
        raise Skipped("the device has no streams")
    harness.cleanup.callback(stream.close)
    return stream


def synchronize(harness: Harness) -> None:
    stream = open_stream(harness)
    sent, received = _round_trip(harness, stream)
    stream.synchronize()
    require(
        np.array_equal(received, sent),
        "Missing wait: Stream.synchronize() returned before the queued upload and download were "
        "complete, or they ran out of order.",
    )


def device_synchronize(harness: Harness) -> None:
    streams = [open_stream(harness) for _ in range(2)]
    trips = [_round_trip(harness, stream) for stream in streams]
    for stream in streams:
        harness.cleanup.callback(stream.synchronize)
    harness.device.synchronize()
    require(
        all(np.array_equal(received, sent) for sent, received in trips),
        "Missing wait: Device.synchronize() returned before the work on its streams was complete.",
    )


def order(harness: Harness) -> None:
    """A value passes through two buffers, and is overwritten as soon as it has moved on."""
    stream, device = open_stream(harness), harness.device
    first, second = (harness.block(harness.state.default, _NBYTES) for _ in range(2))
    for block in (first, second):
        block.write(np.zeros(block.nbytes, np.uint8))
    sent = [_host_array(harness, random_bytes(first.nbytes, iteration)) for iteration in range(3)]
    received = [_host_array(harness, np.zeros(first.nbytes, np.uint8)) for _ in sent]
    delay = StreamDelay(harness)
    for source, target in zip(sent, received, strict=True):
        delay.queue(stream)
        device.upload(host_buffer(source), first.buffer, stream)
        device.copy(first.buffer, second.buffer, stream)
        device.download(second.buffer, host_buffer(target), stream)
    stream.synchronize()
    require(
        all(map(np.array_equal, sent, received)),
        "Out of order: upload(), copy() and download() on one stream did not take effect in that "
        "order. Does one of them ignore its stream?",
    )


def _round_trip(harness: Harness, stream: Stream) -> tuple[Array, Array]:
    block = harness.block(harness.state.default, _NBYTES)
    sent = _host_array(harness, random_bytes(block.nbytes))
    received = _host_array(harness, np.zeros(block.nbytes, np.uint8))
    StreamDelay(harness).queue(stream)
    harness.device.upload(host_buffer(sent), block.buffer, stream)
    harness.device.download(block.buffer, host_buffer(received), stream)
    return sent, received


def _host_array(harness: Harness, content: Array) -> Array:
    """Prefer host-accessible memory: drivers may not queue a copy to any other host memory."""
    if memory := harness.state.memories.get(MemoryKind.HOST_ACCESSIBLE):
        block = harness.block(memory, content.nbytes)
        if block.host_address:
            view = block.buffer.numpy()[: content.nbytes]
            view[:] = content
            return view
    harness.cleanup.callback(content.view)  # Keeps it alive until the queue has drained.
    return content
