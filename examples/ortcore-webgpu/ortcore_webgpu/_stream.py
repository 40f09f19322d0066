"""A stream that collects commands until it is waited for, so that a run is one submit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import wgpu

from ortcore_providers import Array, Buffer, Fail, MemoryKind, Stream
from ortcore_webgpu._memory import Block, Gpu, block_of

_USAGE = wgpu.BufferUsage
_READ = "READ_NOSYNC"  # Plain READ makes an empty submit of its own first.


class WebGpuStream(Stream):
    """Hold the GPU's lock to queue anything."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._encoder: Any = None
        self._pass: Any = None
        self._blocks: set[Block] = set()
        self._reads: list[tuple[Any, slice, Callable[[Array], None]]] = []
        self._errors: list[Exception] = []

    def dispatch(
        self, pipeline: Any, bind_group: Any, grid: tuple[int, int], blocks: Iterable[Block]
    ) -> None:
        if self._pass is None:
            self._pass = self._encoding().begin_compute_pass()
        self._blocks.update(blocks)
        self._pass.set_pipeline(pipeline)
        self._pass.set_bind_group(0, bind_group)
        self._pass.dispatch_workgroups(*grid)

    def write(self, target: Buffer, data: Array) -> None:
        """Queue a write of `data`, which is bytes and may change as soon as this returns."""
        block = block_of(target, self._gpu, write=True)
        start, nbytes, part = _whole_words(target)
        if target.offset % 8 == 0 and block.filling and block not in self._blocks:
            block.buffer.write_mapped(data, target.offset)
        elif target.offset % 8 == 0 and block.kind is MemoryKind.HOST_ACCESSIBLE:
            self.synchronize()
            block.with_mapping("WRITE", lambda mapped: mapped.write_mapped(data, target.offset))
        elif nbytes == target.nbytes:
            self._write_words(block, start, data)
        else:
            words = np.empty(nbytes, np.uint8)
            self._read_words(block, start, nbytes, slice(None), _into(words))
            self.synchronize()
            words[part] = data
            self._write_words(block, start, words)
            self.synchronize()  # Before another thread changes the bytes on either side.

    def read(self, source: Buffer, receive: Callable[[Array], None]) -> None:
        """Call `receive` with the bytes, by the next `synchronize`. It must not keep them."""
        block = block_of(source, self._gpu)
        if block.kind is MemoryKind.HOST_ACCESSIBLE:
            self.synchronize()
            part = slice(source.offset, source.offset + source.nbytes)
            block.with_mapping(_READ, lambda mapped: receive(_bytes(mapped)[part]))
        else:
            self._read_words(block, *_whole_words(source), receive)

    def copy(self, source: Buffer, target: Buffer) -> None:
        origin, destination = block_of(source, self._gpu), block_of(target, self._gpu, write=True)
        if origin is destination or (source.offset | target.offset | source.nbytes) % 4:
            data = np.empty(source.nbytes, np.uint8)
            self.read(source, _into(data))
            self.synchronize()
            self.write(target, data)
        else:
            self._encoding(origin, destination).copy_buffer_to_buffer(
                origin.buffer, source.offset, destination.buffer, target.offset, source.nbytes
            )

    def synchronize(self) -> None:
        self.drain()
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def drain(self) -> None:
        """Run the queued work. Any thread may call this, so errors are kept for `synchronize`."""
        with self._gpu.lock:
            if self._encoder is None:
                return
            encoder, blocks, reads = self._encoding(), self._blocks, self._reads
            self._encoder, self._blocks, self._reads = None, set(), []
            try:
                for block in blocks:
                    if block.freed:
                        raise Fail("A WebGPU buffer was freed while work on it was queued.")
                    block.unmap()
                self._gpu.device.queue.submit([encoder.finish()])
                self._gpu.device.queue.on_submitted_work_done_sync()
                for staging, part, receive in reads:
                    staging.map_sync(_READ)
                    receive(_bytes(staging)[part])
                    staging.destroy()
            except Exception as error:
                self._errors.append(error.with_traceback(None))

    def _encoding(self, *blocks: Block) -> Any:
        """Return the encoder, outside any compute pass, for commands on `blocks`."""
        if self._pass is not None:
            self._pass, finished = None, self._pass
            finished.end()
        if self._encoder is None:
            self._encoder = self._gpu.device.create_command_encoder()
        self._blocks.update(blocks)
        return self._encoder

    def _write_words(self, block: Block, start: int, data: Array) -> None:
        # `queue.write_buffer` would overtake the commands so far, which may still use the block.
        staging = self._gpu.device.create_buffer_with_data(data=data, usage=_USAGE.COPY_SRC)
        self._encoding(block).copy_buffer_to_buffer(staging, 0, block.buffer, start, data.nbytes)

    def _read_words(
        self, block: Block, start: int, nbytes: int, part: slice, receive: Callable[[Array], None]
    ) -> None:
        usage = _USAGE.COPY_DST | _USAGE.MAP_READ
        staging = self._gpu.device.create_buffer(size=nbytes, usage=usage)
        self._encoding(block).copy_buffer_to_buffer(block.buffer, start, staging, 0, nbytes)
        self._reads.append((staging, part, receive))


def _whole_words(buffer: Buffer) -> tuple[int, int, slice]:
    """WebGPU copies 4-byte words. Return their start and size, and the buffer's part of them."""
    lead = buffer.offset % 4
    return (
        buffer.offset - lead,
        (lead + buffer.nbytes + 3) // 4 * 4,
        slice(lead, lead + buffer.nbytes),
    )


def _bytes(mapped: Any) -> Array:
    return np.frombuffer(mapped.read_mapped(copy=False), np.uint8)


def _into(target: Array) -> Callable[[Array], None]:
    return functools.partial(np.copyto, target)
