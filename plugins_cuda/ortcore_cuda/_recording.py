"""A run context that notes a program's launches instead of making them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from ortcore_cuda._stream import Command, CudaStream
from ortcore_providers import Array, Buffer, ElementType, RunContext, Stream, Tensor


class Tape(Stream):
    """Stands where kernels expect a `CudaStream`."""

    def __init__(self, live: CudaStream) -> None:
        self.live = live
        self.status_address = live.status_address
        self.commands: list[Command] = []

    def submit(self, command: Command) -> None:
        self.commands.append(command)

    def synchronize(self) -> None:
        self.live.synchronize()


class _Lease:
    """Hands a block back when the last tensor over it is dropped."""

    def __init__(self, block: Buffer, idle: list[Buffer]) -> None:
        weakref.finalize(self, idle.append, block)


class Recorder:
    """Gives out workspace whose addresses stay valid for as long as `blocks` and `uploads` do."""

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
        self.stream = Tape(stream)
        self.config = context.config
        self.profiler = None
        self.bound_outputs = context.bound_outputs
        self.arena = context.arena
        self.cancellation = context.cancellation
        self.check_cancelled = context.check_cancelled
        self.download = context.download
        self.blocks: list[Buffer] = []
        self.uploads: list[Tensor] = []
        self.outputs = {index: tensor for index, tensor in enumerate(outputs) if tensor is not None}
        self._context = context
        self._idle = list(blocks)

    def output(self, index: int, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        if index not in self.outputs:
            self.outputs[index] = self._context.output(index, element_type, shape)
        return self.outputs[index]

    def empty(self, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        nbytes = element_type.dtype.itemsize
        for size in shape:
            nbytes *= size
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
