"""The reference provider's device, backend and program."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_providers._contract.contexts import CompileContext, RunContext
from ortcore_providers._contract.roles import Backend, Declined, Device, Program, Provider
from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._imports import import_atomically
from ortcore_providers._native import Tensor


class ReferenceProvider(Provider):
    name = "ReferenceExecutionProvider"
    contract_version = 1
    vendor = "ortcore"

    def devices(self) -> Sequence[Device]:
        return [ReferenceDevice()]


class ReferenceDevice(Device):
    name = "onnx.reference"
    emulated = True

    def open(self, options: Any) -> Backend:
        return ReferenceBackend()


class ReferenceBackend(Backend):
    def decline(self, node: Node) -> str | None:
        import_atomically("ortcore_providers._reference.interpreter")
        from ortcore_providers._reference.interpreter import decline

        return decline(node)

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        return ReferenceProgram(partition, context)


class ReferenceProgram(Program):
    def __init__(self, partition: Graph, context: CompileContext) -> None:
        import_atomically("ortcore_providers._reference.interpreter")
        from ortcore_providers._reference.interpreter import prepare

        self._interpreter = prepare(partition, context.weight)
        self._steps = [
            StepDescription(node.op_type, [node], node.reads, node.writes, "numpy")
            for node in partition.nodes
        ]

    def describe_steps(self) -> Sequence[StepDescription]:
        return self._steps

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        profiler = context.profiler

        def record(node: Node, start_ns: int) -> None:
            if profiler is not None:
                profiler.record(node.op_type, [node], start_ns, time.monotonic_ns())

        results = self._interpreter.run(_to_numpy(list(inputs)), context.check_cancelled, record)
        return [_output(index, result, context) for index, result in enumerate(results)]


def _to_numpy(data: Data) -> Any:
    if isinstance(data, Tensor):
        return data.numpy()
    return [_to_numpy(item) for item in data] if isinstance(data, list) else data


def _to_data(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return Tensor.from_numpy(result.copy())
    return [_to_data(item) for item in result] if isinstance(result, list) else result


def _output(index: int, result: Any, context: RunContext) -> Any:
    # Strings and packed elements cannot be written through a view.
    if not isinstance(result, np.ndarray) or ElementType.of(result.dtype).bits < 8:
        return _to_data(result)
    tensor = context.output(index, ElementType.of(result.dtype), result.shape)
    tensor.numpy()[...] = result
    return tensor
