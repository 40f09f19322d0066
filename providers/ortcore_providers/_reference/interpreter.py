"""Runs a graph one node at a time on arrays, lists of them, dicts and None.

A node is run by the first of these that has it: our overrides, the host operators, onnx.reference.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._errors import Fail, InvalidArgument, OrtError, OutOfMemory
from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export import to_onnx
from ortcore_providers._graph.graph import OPSET, Graph, Node, Value
from ortcore_providers._graph.value_types import (
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)
from ortcore_providers._imports import import_atomically
from ortcore_providers._native import Tensor
from ortcore_providers._operators import host
from ortcore_providers._passes.half_precision import MOVEMENT, widen_halves
from ortcore_providers._reference import randomness
from ortcore_providers._reference.operands import in_standard_form
from ortcore_providers._reference.overrides import find_override, unsupported

# These do no arithmetic, or their results depend on the type that their operands are stored in.
_NOT_WIDENED = MOVEMENT | {
    *("BitCast", "Cast", "CastLike", "ConstantOfShape", "EyeLike", "IsInf", "QuantizeLinear"),
    *("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    "SequenceEmpty",
}

_Kernel: TypeAlias = Callable[[list[Any]], Sequence[Any]]


def decline(node: Node) -> str | None:
    """Say why `node` cannot be run here, or return None if it can."""
    if node.operator in ("If", "Loop", "Scan"):
        return "control flow is left to the core"
    if node.operator == "SequenceMap":
        reasons = ((inner, decline(inner)) for inner in node.attributes["body"].nodes)
        return next((f"in its body, {inner}: {why}" for inner, why in reasons if why), None)
    if node.operator != "Identity" and any(isinstance(v.type, SparseType) for v in node.reads):
        return "onnx.reference has no sparse tensors"
    if reason := unsupported(node):
        return reason
    try:
        _kernel(node)
    except NotImplementedError:
        return f"onnx.reference does not implement {node.operator}"
    except Exception as error:
        return f"onnx.reference cannot prepare it: {_cause(error)}"
    return None


def prepare(graph: Graph, weight: Callable[[Value], Tensor]) -> Interpreter:
    """Return an interpreter that keeps float16 and bfloat16 in float32 between operators."""
    stored: dict[Value, Value] = {}

    def widen(value: Value) -> Value:
        assert value.constant is not None
        shape = value.constant.shape
        wide = DerivedConstant(ElementType.FLOAT, shape, np.asarray, [value]).named(value.name)
        stored[wide] = value
        return wide

    return Interpreter(widen_halves(graph, _computes, widen), lambda v: weight(stored.get(v, v)))


def _computes(node: Node) -> bool:
    if node.operator == "Resize" or node.operator.startswith("Scatter"):
        how = node.attributes.get("mode") or node.attributes["reduction"]
        return how not in ("nearest", "none")
    return node.operator not in _NOT_WIDENED and not node.subgraphs


class Interpreter:
    """A prepared graph, none of whose nodes is declined. Several threads may run it at once."""

    def __init__(self, graph: Graph, weight: Callable[[Value], Tensor]) -> None:
        self._graph = graph
        used = [*graph.outputs, *(value for node in graph.nodes for value in node.reads)]
        self._weights = {value: weight(value) for value in dict.fromkeys(used) if value.constant}
        self._kernels = [
            Interpreter(node.attributes["body"], weight)
            if node.operator == "SequenceMap"
            else _kernel(node)
            for node in graph.nodes
        ]
        last_use = {value: node for node in graph.nodes for value in node.writes + node.reads}
        self._last_uses: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
        for value, node in last_use.items():
            if not graph.is_output(value):
                self._last_uses[node].append(value)

    def run(
        self,
        inputs: Sequence[Any],
        check_cancelled: Callable[[], None] = lambda: None,
        record: Callable[[Node, int], None] = lambda node, start_ns: None,
    ) -> list[Any]:
        """Return the outputs, given the inputs and then the captures. Results may be views."""
        graph = self._graph
        values = dict(zip(graph.inputs + graph.captures, inputs, strict=True))

        def read(value: Value | None) -> Any:
            if value is None:
                return None
            if value.constant is None:
                return values[value]
            # A weight is held as the model stores it, and widened only while a node reads it.
            return (
                self._weights[value].numpy().astype(value.constant.element_type.dtype, copy=False)
            )

        for node, kernel in zip(graph.nodes, self._kernels, strict=True):
            check_cancelled()
            start_ns = time.monotonic_ns()
            operands = [read(value) for value in node.inputs]
            if isinstance(kernel, Interpreter):
                captures = [read(value) for value in kernel._graph.captures]
                kernel = functools.partial(kernel._map, captures, check_cancelled)
            values.update(_call(node, kernel, operands))
            for value in self._last_uses[node]:
                values.pop(value, None)
            record(node.origins[0] if node.origins else node, start_ns)
        return [read(value) for value in graph.outputs]

    def _map(
        self, captures: list[Any], check_cancelled: Callable[[], None], operands: list[Any]
    ) -> list[Any]:
        columns = [x if isinstance(x, list) else [x] * len(operands[0]) for x in operands]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ValueError(f"its sequences have different lengths, {sorted(lengths)}")
        rows = [self.run([*row, *captures], check_cancelled) for row in zip(*columns, strict=True)]
        return [[row[index] for row in rows] for index in range(len(self._graph.outputs))]


def _kernel(node: Node) -> _Kernel:
    if random := randomness.kernel_for(node):
        return random
    if override := find_override(node):
        return lambda operands: _as_tuple(override(node, *operands))
    if host.can_evaluate(node):
        return functools.partial(host.evaluate, node)
    if node.operator == "CastLike":  # onnx.reference's CastLike lacks round_mode.
        attributes = {**node.attributes, "to": node.writes[0].element_type}
        cast = _OnnxKernel(Node("Cast", node.inputs[:1], node.outputs, attributes))
        return lambda operands: cast(operands[:1])
    return _OnnxKernel(node)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class _OnnxKernel:
    """One node in onnx.reference, whose operators may keep state and write to their operands."""

    def __init__(self, node: Node) -> None:
        inputs = tuple(v and Value(f"x{i}", v.type) for i, v in enumerate(node.inputs))
        # Name every output, since it would pass an unnamed one to every omitted input.
        unused = node.writes[0].type
        outputs = tuple(Value(f"y{i}", v.type if v else unused) for i, v in enumerate(node.outputs))
        alone = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        self._model = to_onnx(Graph((alone,), tuple(filter(None, inputs)), outputs), OPSET)
        if self._model.graph.initializer or any(body.captures for body in node.subgraphs):
            raise ValueError("its body reads values from outside")
        self._node = node
        self._names = [value and value.name for value in inputs]
        self._idle = [self._new_evaluator()]

    def _new_evaluator(self) -> Any:
        import_atomically("onnx.reference.ops.aionnxml")  # With its parents, which run the rest.
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self._model)

    def __call__(self, operands: list[Any]) -> Sequence[Any]:
        operands = in_standard_form(self._node, operands)
        feed = {name: _copy(x) for name, x in zip(self._names, operands, strict=True) if name}
        try:
            evaluator = self._idle.pop()
        except IndexError:
            evaluator = self._new_evaluator()
        results: Sequence[Any] = evaluator.run(None, feed)
        self._idle.append(evaluator)
        return results


def _copy(operand: Any) -> Any:
    if isinstance(operand, list):
        return [_copy(item) for item in operand]
    return operand.copy() if isinstance(operand, np.ndarray | dict) else operand


def _call(node: Node, kernel: _Kernel, operands: list[Any]) -> dict[Value, Any]:
    try:
        with np.errstate(all="ignore"):
            host.check_operands(node, operands)  # NumPy would broadcast many wrong shapes.
            results = kernel(operands)
            return {v: _conform(results[i], v.type) for i, v in enumerate(node.outputs) if v}
    except OrtError:
        raise
    except Exception as error:
        kind: type[OrtError] = InvalidArgument
        if isinstance(error, MemoryError):
            kind = OutOfMemory
        elif isinstance(error, NotImplementedError | ImportError):
            kind = Fail
        shapes = ", ".join(map(_describe, operands))
        raise kind(f"{node} failed on inputs of shape {shapes}: {_cause(error)}") from error


def _conform(result: Any, declared: ValueType) -> Any:
    """Give a result its declared element type, which NumPy's promotion rules often widen."""
    match declared:
        case TensorType(element_type) if not element_type.bits:
            array = np.asarray(result, object)
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
            return np.array(texts, object).reshape(array.shape)
        case TensorType(element_type):
            return np.asarray(result).astype(element_type.dtype, copy=False)
        case SequenceType(element):
            return [_conform(item, element) for item in result]
        case OptionalType(element) if result is not None:
            return _conform(result, element)
    return result


def _describe(operand: Any) -> str:
    if isinstance(operand, np.ndarray):
        return str(list(operand.shape))
    if isinstance(operand, list | dict):
        return f"{'sequence' if isinstance(operand, list) else 'map'} of {len(operand)}"
    return "none"


def _cause(error: BaseException) -> str:
    """Return the first line of the first error, which onnx.reference wraps in longer ones."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:300] or type(error).__name__
