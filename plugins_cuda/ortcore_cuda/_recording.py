"""A run context that records a program's launches instead of running them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortcore_cuda._stream import Command, CudaStream
from ortcore_providers import Array, Buffer, ElementType, RunContext, Stream, Tensor, finalizer


class RecordingStream(Stream):
    """Takes the place of a `CudaStream`, and collects the commands that kernels submit."""

    def __init__(self, live: CudaStream) -> None:
        self.live = live
        self.status_address = live.status_address
        self.commands: list[Command] = []

    def submit(self, command: Command) -> None:
        self.commands.append(command)

    def synchronize(self) -> None:
        self.live.synchronize()


class _Lease:
    """Returns a block to the idle list when the last tensor over it is dropped."""

    _block: Buffer | None = None

    def __init__(self, block: Buffer, idle: list[Buffer]) -> None:
        self._idle, self._block = idle, block

    @finalizer
    def __del__(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            self._idle.append(block)


class Recorder:
    """Wraps a `RunContext`. Its workspace keeps its addresses while `blocks` and `uploads` live."""

    def __init__(
        self,
        context: RunContext,
        stream: CudaStream,
        blocks: Sequence[Buffer],
        outputs: Sequence[Tensor | None],
    ) -> None:
        """`blocks` is other graphs' workspace, free to share since they never run at once.

        `outputs` is where to write each output, or empty to leave that to `context`.
        """
        self.stream = RecordingStream(stream)
        self.blocks: list[Buffer] = []
        self.uploads: list[Tensor] = []
        self.outputs = {index: tensor for index, tensor in enumerate(outputs) if tensor is not None}
        self._context = context
        self._idle = list(blocks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def output(self, index: int, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        if index not in self.outputs:
            self.outputs[index] = self._context.output(index, element_type, shape)
        return self.outputs[index]

    def empty(self, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        nbytes = element_type.dtype.itemsize * math.prod(shape)
        if not nbytes:
            return self._context.empty(element_type, shape)
        if fitting := [block for block in self._idle if block.nbytes >= nbytes]:
            block = min(fitting, key=lambda each: each.nbytes)
            self._idle.remove(block)
        else:
            block = self._context.empty(element_type, shape).buffer
        if block not in self.blocks:
            self.blocks.append(block)
        lease = _Lease(block, self._idle)
        view = Buffer.borrow(nbytes, address=block.address, memory=block.memory, owner=lease)
        return Tensor(view, element_type, shape)

    def upload(self, array: Array) -> Tensor:
        """Copy now, once: what a program uploads is the same in every run with its signature."""
        self.uploads.append(self._context.upload(array))
        return self.uploads[-1]
