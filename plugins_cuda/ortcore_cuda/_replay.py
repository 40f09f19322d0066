"""`enable_cuda_graph`: each set of shapes and addresses is captured once, and then replayed."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore_cuda._driver import cu, invoke
from ortcore_cuda._recording import Recorder
from ortcore_cuda._stream import Command, CudaGraph, CudaStream
from ortcore_providers import (
    Array,
    Buffer,
    Data,
    ElementType,
    InvalidArgument,
    KernelProgram,
    RunContext,
    Tensor,
)

_MAX_SIGNATURES = 64
# A caller who brings more sets of addresses than this is allocating anew for every run.
_MAX_PLACEMENTS = 4
_NO_CAPTURE = -1


@dataclass
class _Capture:
    graph: CudaGraph
    blocks: Sequence[Buffer]
    uploads: Sequence[Tensor]


@dataclass
class _Signature:
    """What is known of one program at one set of shapes."""

    results: Sequence[tuple[ElementType, tuple[int, ...]] | Array] = ()
    """Each output's type and shape, or its value if it is made on the host."""
    captures: dict[Hashable, _Capture] = field(default_factory=dict)
    """The captured graphs, keyed by the addresses of the inputs and outputs."""
    slots: tuple[list[Tensor], list[Tensor | None]] | None = None
    """Staging buffers for the inputs and outputs, used once there are too many captures."""


class Replayer:
    """A session's graphs. They run one at a time on one stream, and so share their workspace."""

    def __init__(self, stream: CudaStream) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._signatures: OrderedDict[tuple[int, KernelProgram, Hashable], _Signature]
        self._signatures = OrderedDict()

    def run(
        self, program: KernelProgram, inputs: Sequence[Any], context: RunContext
    ) -> Sequence[Data]:
        graph_id = _graph_id(context)
        if graph_id == _NO_CAPTURE or context.profiler is not None:
            return program.launch(inputs, context)
        if (shapes := program.signature(inputs)) is None:
            message = "enable_cuda_graph skips a partition whose shapes depend on its data."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return program.launch(inputs, context)
        with self._lock:
            key = graph_id, program, shapes
            if (signature := self._signatures.get(key)) is None:
                if len(self._signatures) >= _MAX_SIGNATURES:
                    self._drop([next(iter(self._signatures))])
                signature = _Signature()
                outputs = self._capture(signature, program, inputs, (), context)
                self._signatures[key] = signature
            else:
                self._signatures.move_to_end(key)
                outputs = self._replay(signature, program, inputs, context)
        return [
            output if isinstance(result, tuple) else Tensor.from_numpy(result.copy())
            for output, result in zip(outputs, signature.results, strict=True)
        ]

    def release(self, graph_id: int | None = None) -> None:
        """Drop the graphs with one `gpu_graph_id`, or all of them."""
        with self._lock:
            self._drop([key for key in self._signatures if graph_id in (None, key[0])])

    def _drop(self, keys: Sequence[Any]) -> None:
        if keys:
            self._stream.wait()  # Their workspace is about to go back to the arena.
        for key in keys:
            for capture in self._signatures.pop(key).captures.values():
                capture.graph.close()

    def _replay(
        self,
        signature: _Signature,
        program: KernelProgram,
        inputs: Sequence[Tensor],
        context: RunContext,
    ) -> list[Tensor | None]:
        outputs = [
            context.output(index, *result) if isinstance(result, tuple) else None
            for index, result in enumerate(signature.results)
        ]
        if capture := signature.captures.get(_placement(program, inputs, outputs)):
            capture.graph.launch(self._stream.handle)
        elif len(signature.captures) < _MAX_PLACEMENTS:
            self._capture(signature, program, inputs, outputs, context)
        else:
            self._through_slots(signature, program, inputs, outputs, context)
        return outputs

    def _through_slots(
        self,
        signature: _Signature,
        program: KernelProgram,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | None],
        context: RunContext,
    ) -> None:
        def slot(tensor: Tensor) -> Tensor:
            return context.empty(tensor.element_type, tensor.shape)

        on_device = [i for i in range(len(inputs)) if i not in program.host_inputs]
        if signature.slots is None:
            signature.slots = [slot(inputs[i]) for i in on_device], [y and slot(y) for y in outputs]
        sources, targets = list(inputs), signature.slots[1]
        for index, source in zip(on_device, signature.slots[0], strict=True):
            self._stream.submit(_copy(inputs[index], source))
            sources[index] = source
        if capture := signature.captures.get(_placement(program, sources, targets)):
            capture.graph.launch(self._stream.handle)
        else:
            self._capture(signature, program, sources, targets, context)
        for target, output in zip(targets, outputs, strict=True):
            if target is not None and output is not None:
                self._stream.submit(_copy(target, output))

    def _capture(
        self,
        signature: _Signature,
        program: KernelProgram,
        inputs: Sequence[Tensor],
        targets: Sequence[Tensor | None],
        context: RunContext,
    ) -> list[Tensor | None]:
        """Record the launches, run them now, and capture them as a graph for later runs."""
        captures = [c for each in self._signatures.values() for c in each.captures.values()]
        shared = {block.address: block for capture in captures for block in capture.blocks}
        recorder = Recorder(context, self._stream, list(shared.values()), targets)
        results: Sequence[Any] = program.launch(inputs, recorder)
        outputs: list[Tensor | None] = [None] * len(results)
        for index, result in enumerate(results):
            if index not in program.host_outputs:
                outputs[index] = output = recorder.output(index, result.element_type, result.shape)
                if output.address != result.address:  # It is a view of something else.
                    recorder.stream.submit(_copy(result, output))
        # The libraries set themselves up at a kernel's first launch, which no capture allows.
        for command in recorder.stream.commands:
            self._stream.submit(command)
        graph = CudaGraph(self._stream.gpu, recorder.stream.commands)
        capture = _Capture(graph, recorder.blocks, recorder.uploads)
        signature.captures[_placement(program, inputs, outputs)] = capture
        signature.results = [
            result.numpy() if output is None else (result.element_type, result.shape)
            for result, output in zip(results, outputs, strict=True)
        ]
        return outputs


def _graph_id(context: RunContext) -> int:
    given = context.config.get("gpu_graph_id", "0")
    try:
        return int(given)
    except ValueError:
        raise InvalidArgument(f"gpu_graph_id is {given!r}, but must be an integer.") from None


def _placement(
    program: KernelProgram, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None]
) -> Hashable:
    sources = [x.address for index, x in enumerate(inputs) if index not in program.host_inputs]
    return *sources, *[y.address for y in outputs if y is not None]


def _copy(source: Tensor, target: Tensor) -> Command:
    if not source.nbytes:
        return lambda stream: None
    return functools.partial(
        invoke, cu.cuMemcpyAsync, target.address, source.address, source.nbytes
    )
