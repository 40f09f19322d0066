"""Running a partition in an onnxruntime session."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_onnxruntime._inbound.export import Started
from ortcore_onnxruntime._inbound.runtime import SILENT, call, native
from ortcore_providers import (
    Buffer,
    Data,
    ElementType,
    Graph,
    MapType,
    OptionalType,
    OrtError,
    Program,
    RunContext,
    SequenceType,
    SparseType,
    Tensor,
    TensorType,
    Value,
    ValueType,
)

Shapes: TypeAlias = list[tuple[int, ...]]

_COMPLEX = (ElementType.COMPLEX64, ElementType.COMPLEX128)

# The sessions of the programs that have not been closed. A forked child closes none, and so never
# destroys one, which would wait for threads that the child does not have.
_sessions: dict[Program, Any] = {}


def is_transferable(inputs: Iterable[Value], outputs: Iterable[Value]) -> bool:
    """Whether one of the two kinds of program can pass all these values."""
    types = [value.type for value in (*inputs, *outputs)]
    return all(map(_is_bindable, types)) or all(map(_is_convertible, types))


def create_program(started: Started, partition: Graph, on_cpu: bool) -> Program:
    values = (*partition.inputs, *partition.outputs)
    if all(_is_bindable(value.type) for value in values):
        return _BoundProgram(started, partition, on_cpu)
    return _ConvertingProgram(started, partition)


def _is_bindable(value_type: ValueType) -> bool:
    excluded = (ElementType.STRING, *_COMPLEX)
    return isinstance(value_type, TensorType) and value_type.element_type not in excluded


def _is_convertible(value_type: ValueType) -> bool:
    """Whether onnxruntime converts the type to and from NumPy's own arrays."""
    match value_type:
        case TensorType(element_type):
            return element_type < ElementType.COMPLEX64
        case SequenceType(element) | OptionalType(element) | MapType(_, element):
            return _is_convertible(element)
        case SparseType():
            return False


class _SessionProgram(Program):
    def __init__(self, started: Started, partition: Graph) -> None:
        _sessions[self] = started.session
        self._inputs, self._outputs = started.inputs, started.outputs
        weights = {v.constant for node in partition.walk() for v in node.reads if v.constant}
        self.private_weight_bytes = sum(weight.nbytes for weight in weights)

    def close(self) -> None:
        _sessions.pop(self, None)

    def _run_options(self, context: RunContext) -> Any:
        options = native().RunOptions()
        options.log_severity_level = SILENT
        for key, value in context.config.items():
            if not key.startswith("memory."):  # Those name ortcore's arenas.
                options.add_run_config_entry(key, value)
        return options


class _BoundProgram(_SessionProgram):
    """Binds numeric tensors by address, so that onnxruntime reads and writes ortcore's buffers.

    An output can be bound only if its shape is known before the run. That is so if the graph fixes
    it, or if the caller has bound it. On the CPU, the last run's shapes are tried too if the input
    shapes are the same. Elsewhere a wrong guess could pass: a copy from a device checks only sizes.
    """

    def __init__(self, started: Started, partition: Graph, on_cpu: bool) -> None:
        super().__init__(started, partition)
        device = native().OrtDevice
        self._host = device(device.cpu(), device.default_memory(), 0)
        self._types = [ElementType.of(value.element_type) for value in partition.outputs]
        self._fixed_shapes = [_fixed_shape(value) for value in partition.outputs]
        self._last_shapes: tuple[Shapes, Shapes] | None = None
        self._may_guess = on_cpu

    def run(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Tensor]:
        context.check_cancelled()
        input_shapes = [tensor.shape for tensor in inputs]
        expected = self._expected_shapes(input_shapes, context)
        try:
            outputs = call("run it", self._run, inputs, expected, context)
        except OrtError:
            if expected == self._fixed_shapes:
                raise
            # onnxruntime refuses a bound output of the wrong shape, so let it allocate instead.
            outputs = call("run it", self._run, inputs, self._fixed_shapes, context)
            if not any(context.bound_outputs):
                self._may_guess = False  # The outputs' shapes depend on the inputs' values.
        self._last_shapes = input_shapes, [tensor.shape for tensor in outputs]
        return outputs

    def _expected_shapes(
        self, input_shapes: Shapes, context: RunContext
    ) -> list[tuple[int, ...] | None]:
        shapes, last = list(self._fixed_shapes), self._last_shapes
        if last is not None and last[0] == input_shapes and self._may_guess:
            shapes = list(last[1])
        for index, bound in enumerate(context.bound_outputs):
            if bound is not None and self._fixed_shapes[index] is None:
                shapes[index] = bound.shape
        return shapes

    def _run(
        self, inputs: Sequence[Tensor], shapes: Sequence[Sequence[int] | None], context: RunContext
    ) -> list[Tensor]:
        session = _sessions[self]
        binding = native().SessionIOBinding(session)
        for name, tensor in zip(self._inputs, inputs, strict=True):
            binding.bind_input(name, *self._describe(tensor))
        bound: dict[int, Tensor] = {}
        for index, (name, shape) in enumerate(zip(self._outputs, shapes, strict=True)):
            if shape is None or 0 in shape:  # An empty tensor has no address to bind.
                binding.bind_output(name, self._host)
            else:
                bound[index] = context.output(index, self._types[index], shape)
                binding.bind_output(name, *self._describe(bound[index]))
        session.run_with_iobinding(binding, self._run_options(context))
        values = binding.get_outputs()
        return [
            bound[index] if index in bound else _borrow(values[index])
            for index in range(len(shapes))
        ]

    def _describe(self, tensor: Tensor) -> tuple[object, ...]:
        return self._host, int(tensor.element_type), tensor.shape, tensor.buffer.host_address


def _fixed_shape(value: Value) -> tuple[int, ...] | None:
    sizes = tuple(size for size in value.shape or () if isinstance(size, int))
    return sizes if sizes == value.shape else None


def _borrow(value: Any) -> Tensor:
    """View a native `OrtValue` in host memory."""
    # `value` keeps its session alive. The copy in this vector holds only the memory.
    owner = native().OrtValueVector()
    owner.push_back(value)
    nbytes = value.tensor_size_in_bytes()
    address = value.data_ptr() if nbytes else 0
    buffer = Buffer.borrow(nbytes, address=address, host_address=address, owner=owner)
    return Tensor(buffer, value.element_type(), value.shape())


class _ConvertingProgram(_SessionProgram):
    """Passes Python objects, since strings, sequences, maps and optionals cannot be bound."""

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        context.check_cancelled()
        feed = dict(zip(self._inputs, map(_to_python, inputs), strict=True))
        options = self._run_options(context)
        results = call("run it", lambda: _sessions[self].run(self._outputs, feed, options))
        return [_to_data(result) for result in results]


def _to_python(data: Data) -> Any:
    if isinstance(data, Tensor):
        return data.numpy()
    return [_to_python(item) for item in data] if isinstance(data, list) else data


def _to_data(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return Tensor.from_numpy(result)
    return [_to_data(item) for item in result] if isinstance(result, list) else result
