"""Runs a compiled model on ortcore's own buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ortcore_openvino._runtime import import_openvino, short_message
from ortcore_openvino._safe_nodes import Check, check_fault
from ortcore_providers import (
    Buffer,
    ElementType,
    Fail,
    InvalidArgument,
    Program,
    RunContext,
    Tensor,
)

openvino = import_openvino()

_MAX_SHAPES = 1024


class Interface(NamedTuple):
    """All that a program needs beside OpenVINO's compiled model, in a form that JSON can hold."""

    output_types: Sequence[int]
    output_count: int
    """Outputs past this count exist for `checks` alone."""
    as_floats: Sequence[int]
    """The positions of the integer inputs that OpenVINO takes as float32."""
    checks: Sequence[tuple[str, Sequence[Any], Check]]
    """Each has a node's name and its operands: constants, or positions in inputs and outputs."""
    weight_nbytes: int


class OpenVINOProgram(Program):
    """OpenVINO writes in place when the outputs' shapes are fixed, bound or remembered.

    Otherwise the shapes are known only after the run, and the outputs are then copied.
    """

    def __init__(self, compiled: Any, interface: Interface) -> None:
        self.compiled, self.interface = compiled, interface
        self.private_weight_bytes = interface.weight_nbytes
        self._output_count = interface.output_count
        self._types = [ElementType(number) for number in interface.output_types]
        self._checks = [
            (node, [x if isinstance(x, int) else np.array(x["constant"]) for x in operands], check)
            for node, operands, check in interface.checks
        ]
        self._shapes: dict[Any, list[tuple[int, ...]]] = {}
        self._idle_requests: list[Any] = []

    def run(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Tensor]:
        inputs = list(inputs)
        for index in self.interface.as_floats:
            inputs[index] = Tensor.from_numpy(inputs[index].numpy().astype(np.float32))
        key = tuple([tensor.shape for tensor in inputs])
        outputs = None
        if shapes := self._shapes.get(key) or self._declared_shapes(context):
            # This fails if the shapes prove to be others.
            with contextlib.suppress(Fail):
                outputs = self._infer(inputs, self._allocate(shapes, context), context)
        if outputs is None:
            outputs = self._infer(inputs, None, context)
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            self._shapes[key] = [tensor.shape for tensor in outputs]
        tensors = inputs + outputs
        for node, operands, check in self._checks:
            arrays = [tensors[x].numpy() if isinstance(x, int) else x for x in operands]
            if fault := check_fault(check, arrays):
                raise InvalidArgument(f"{node} {fault}.")
        return outputs[: self._output_count]

    def close(self) -> None:
        self._idle_requests.clear()
        self.compiled = None

    def _declared_shapes(self, context: RunContext) -> list[tuple[int, ...]] | None:
        shapes = []
        for port, bound in zip_longest(self.compiled.outputs, context.bound_outputs):
            if bound is None and port.partial_shape.is_dynamic:
                return None
            shapes.append(tuple(port.shape) if bound is None else bound.shape)
        return shapes

    def _allocate(self, shapes: Sequence[Sequence[int]], context: RunContext) -> list[Tensor]:
        return [
            context.output(i, kind, shape) if i < self._output_count else context.empty(kind, shape)
            for i, (kind, shape) in enumerate(zip(self._types, shapes, strict=True))
        ]

    def _infer(
        self, inputs: list[Tensor], outputs: list[Tensor] | None, context: RunContext
    ) -> list[Tensor]:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self.compiled.create_infer_request()
        try:
            for index, port in enumerate(self.compiled.outputs):
                request.set_output_tensor(
                    index, _borrowed_tensor(outputs[index]) if outputs else _owned_tensor(port)
                )
            # Inputs go last: an output that merely repeats one shares its place in the request.
            for index, tensor in enumerate(inputs):
                request.set_input_tensor(index, _borrowed_tensor(tensor))
            request.infer(share_outputs=True)
        except RuntimeError as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
            raise Fail(
                f"OpenVINO failed on inputs of shape {shapes}: {short_message(error)}"
            ) from None
        results = request.output_tensors
        found = [tuple(result.shape) for result in results]
        if outputs is None:
            outputs = self._allocate(found, context)
        elif found != [tensor.shape for tensor in outputs]:
            raise Fail("The outputs have other shapes than expected.")
        for tensor, result in zip(outputs, results, strict=True):
            if tensor.size and (data := result.data).ctypes.data != tensor.buffer.host_address:
                tensor.numpy()[...] = data
        self._idle_requests.append(request)
        return outputs


def _borrowed_tensor(tensor: Tensor) -> Any:
    """Share memory without keeping it alive, since a request holds its tensors until the next run.

    OpenVINO insists on a writable array even for an input, which it only reads.
    """
    alias = Buffer.borrow(tensor.nbytes, host_address=tensor.buffer.host_address)
    array = Tensor(alias, tensor.element_type, tensor.shape).numpy()
    return openvino.Tensor(array, shared_memory=True)


def _owned_tensor(port: Any) -> Any:
    """Return a tensor that OpenVINO allocates, and resizes as it needs."""
    return openvino.Tensor(port.element_type, port.partial_shape.get_min_shape())
