"""The steps of a run: launches, views and uploads. Each works on a list of slots for tensors."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from ortcore_providers._contract.contexts import RunContext
from ortcore_providers._errors import Fail, InvalidArgument, OrtError, OutOfMemory
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._kernels.schedule import Task
from ortcore_providers._native import Tensor
from ortcore_providers._operators.symbolic import Shape

if TYPE_CHECKING:
    import typing_extensions

    _Geometry = typing_extensions.TypeVar("_Geometry", default=Any)
else:
    _Geometry = TypeVar("_Geometry")


@dataclass(slots=True)
class Call(Generic[_Geometry]):
    """One launch of a kernel. Annotate it as `Call[Window]`, for example, to type its `geometry`.

    | Operators | `geometry` |
    | --- | --- |
    | Conv, ConvTranspose, pools | `Window` |
    | MatMul, Gemm | `MatMulSizes` |
    | ortcore.Attention | `AttentionSizes` |
    | Reductions, global pools | `ReducedAxes` |
    | Softmax, Concat, Gather, LayerNormalization and others with an axis | `Axis` |
    | Transpose | `Permutation` |
    | Slice | `SliceRanges` |
    | Split | `SplitPoints` |
    | Pad | A tuple with an `AxisPadding` for each axis |
    | Tile | `Repeats` |
    | Resize | A tuple with an `AxisSamples` for each axis |
    | Trilu | `Diagonal` |
    | Range | `Progression` |
    | ConstantOfShape | `FillValue` |
    """

    node: Node
    """The node to compute."""
    outputs: Sequence[Any]
    """Tensors on the device, allocated and uninitialised. None where the node omits one."""
    geometry: _Geometry
    """What the operator's shape rule worked out, such as resolved pads or axes."""
    prepared: Any
    """What the kernel's `prepare` returned for this node."""
    cache: dict[Any, Any]
    """Storage for the kernel, shared by this node's runs with equal shapes and host operands."""
    backend: Any
    """The `KernelBackend` whose program this is."""
    context: RunContext
    """The run's context, which has the stream and gives workspace."""

    @property
    def output(self) -> Tensor:
        """The first output."""
        tensor: Tensor = self.outputs[0]
        return tensor

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The node's attributes."""
        return self.node.attributes


@dataclass(frozen=True, slots=True)
class Result:
    """Where to allocate one of a kernel's outputs."""

    slot: int
    element_type: ElementType
    shape: Shape
    output: int | None = None
    output_shape: Shape = ()
    """The shape of the partition's output, which may be a view of this result."""


@dataclass(slots=True)
class Launch:
    """Allocates a node's outputs, and calls its kernel."""

    task: Task
    node: Node
    """The task's node, in the form that the kernel is given."""
    function: Any
    arguments: Sequence[int]
    host_arguments: Sequence[tuple[int, Array]]
    reshaped_arguments: Sequence[tuple[int, Shape]]
    results: Sequence[Result | None]
    geometry: Any
    shapes: Mapping[Value, Shape]
    """Those of the whole plan, for profiles."""
    cache: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, slots: list[Any], context: RunContext, backend: Any) -> None:
        context.check_cancelled()
        task = self.task
        outputs: list[Tensor | None] = []
        for result in self.results:
            if result is None:
                outputs.append(None)
                continue
            if result.output is None:
                tensor = context.empty(result.element_type, result.shape)
            else:
                tensor = context.output(result.output, result.element_type, result.output_shape)
                tensor = tensor.reshape(result.shape)
            slots[result.slot] = tensor
            outputs.append(tensor)

        if self.function is not None:
            arguments = [slots[slot] for slot in self.arguments]
            for position, array in self.host_arguments:
                arguments[position] = array
            for position, shape in self.reshaped_arguments:
                arguments[position] = arguments[position].reshape(shape)
            node, profiler = self.node, context.profiler
            call = Call(node, outputs, self.geometry, task.prepared, self.cache, backend, context)
            start = 0 if profiler is None else time_after_sync(context)
            try:
                self.function(call, *arguments)
            except OrtError:
                raise
            except Exception as error:
                raise kernel_failure(node, error) from error
            if profiler is not None:
                task.record(profiler, start, time_after_sync(context), self.shapes)
        for slot in task.drops:
            slots[slot] = None


@dataclass(frozen=True, slots=True)
class View:
    source: int
    target: int
    shape: Shape
    drops: Sequence[int]

    def __call__(self, slots: list[Any], context: RunContext, backend: Any) -> None:
        slots[self.target] = slots[self.source].reshape(self.shape)
        for slot in self.drops:
            slots[slot] = None


@dataclass(frozen=True, slots=True)
class Upload:
    array: Array
    target: int

    def __call__(self, slots: list[Any], context: RunContext, backend: Any) -> None:
        slots[self.target] = context.upload(self.array)


Step: TypeAlias = Launch | View | Upload


def time_after_sync(context: RunContext) -> int:
    """Wait for the stream, so that a profile times a kernel and not just its launch."""
    if context.stream is not None:
        context.stream.synchronize()
    return time.monotonic_ns()


def kernel_failure(node: Node, error: Exception) -> OrtError:
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{node} ran out of host memory: {error}")
    kind = InvalidArgument if isinstance(error, ValueError | IndexError) else Fail
    return kind(f"{node} failed: {type(error).__name__}: {error}")
