"""Runs one fused node on onnxruntime's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ortcore.errors import InvalidArgument
from ortcore_onnxruntime._outbound import core
from ortcore_providers import ElementType, Tensor, Value

if TYPE_CHECKING:
    from ortcore_onnxruntime._outbound._library import KernelCall

_SETTINGS = core.RunSettings()

# A program may allocate the input of one of these as its output, before it knows the final shape.
# onnxruntime cannot reshape an output afterwards. A kernel table, whose rewrites may add more
# views, says so itself with a `ProvisionalShape`.
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


class FusedKernel:
    """The library calls `run_arrays` if there is one, and `run` if that returns None."""

    def __init__(
        self, compiled: core.CompiledGroup, output_order: Sequence[int], inputs: Sequence[str]
    ) -> None:
        self._names = [str(position) for position in range(len(output_order))]
        self._executor = compiled.executor(output_order, self._names)
        core.on_collection(self, self._executor.close)
        graph = compiled.plan.graph
        self._inputs = {value: inputs.index(value.name) for value in graph.inputs}
        self._outputs = graph.outputs
        self.aliases = {
            self._names.index(name): inputs.index(alias.input)
            for name, alias in core.find_aliases(compiled.plan, self._names).items()
        }
        """For each output that can be computed in an input's memory, that input's position."""
        self._views = {
            value
            for step in compiled.plan.program_steps()
            for node in step.partition.nodes
            if node.operator in _VIEWS
            for value in node.writes
        }
        self._host = compiled.host
        self._device = compiled.backends[0].device

        types = [value.element_type for value in (*graph.inputs, *graph.outputs)]
        are_arrays = all(each is not None and each.bits >= 8 for each in types)
        self.run_arrays = self._executor.run_plain if self._device.is_host and are_arrays else None
        """Takes a dict of arrays, and returns a list of new ones."""
        self.array_inputs = [
            (position, value.name, value.element_type.dtype)
            for value, position in self._inputs.items()
            if value.element_type
        ]

    def run(self, call: KernelCall) -> None:
        inputs = {value.name: _checked(call.input(at), value) for value, at in self._inputs.items()}
        places = [
            self._place(call, position, value, [*inputs.values()])
            for position, value in enumerate(self._outputs)
        ]
        destinations = cast(
            dict[str, core.Destination], dict(zip(self._names, places, strict=True))
        )
        results, _ = self._executor.run(inputs, destinations, _SETTINGS)
        for position, (place, result) in enumerate(zip(places, results, strict=True)):
            assert isinstance(result, Tensor)
            if result.element_type is ElementType.STRING:
                strings = [text.encode(errors="surrogateescape") for text in result.numpy().flat]
                call.write_strings(position, result.shape, strings)
            elif result is not (place.target if isinstance(place, _LazyOutput) else place):
                core.copy_tensor(self._host, result, call.output(position, result.shape))

    def _place(
        self, call: KernelCall, position: int, value: Value, inputs: Sequence[Tensor]
    ) -> core.Destination | _LazyOutput:
        if value.element_type is ElementType.STRING:
            return None
        source = self.aliases.get(position)
        if source is not None and (state := call.bound_over(position, source)) is not None:
            return state
        sizes = tuple(size for size in value.shape or () if isinstance(size, int))
        if sizes == value.shape:
            return call.output(position, sizes)
        if value in self._views:
            return self._device.default
        return _LazyOutput(call, position, self._device, inputs)


class _LazyOutput:
    """An output that onnxruntime allocates once the program knows its shape.

    To the executor it is a memory with an arena, from which both the program's `context.output` and
    the final copy allocate. Both get the same tensor, so a program that uses it copies nothing.
    """

    def __init__(
        self, call: KernelCall, position: int, device: core.DeviceState, inputs: Sequence[Tensor]
    ) -> None:
        self.device = device
        self.target: Tensor | None = None
        """onnxruntime's tensor."""
        self._call = call
        self._position = position
        self._inputs = inputs
        self._given: Tensor | None = None

    @property
    def arena(self) -> _LazyOutput:
        return self

    def empty(self, element_type: ElementType, shape: Sequence[int], lasting: bool) -> Tensor:
        if isinstance(shape, core.ProvisionalShape):
            return self.device.default.arena.empty(element_type, shape, lasting)
        if self.target is None:
            target = self.target = self._call.output(self._position, shape)
            # A user may bind an output over an input, which the program must still be able to read.
            if not any(core.overlap(target.buffer, each.buffer) for each in self._inputs):
                self._given = target
        given = self._given
        if given is None or (given.element_type, given.shape) != (element_type, tuple(shape)):
            given = self._given = self.device.default.arena.empty(element_type, shape, lasting)
        return given


def _checked(tensor: Tensor, value: Value) -> Tensor:
    if not core.conforms(tensor, value.type):
        raise InvalidArgument(
            f"{value.name!r} is {core.describe_data(tensor)}, but by the model's types and shapes "
            f"it should be {core.describe_type(value.type)}."
        )
    return tensor
