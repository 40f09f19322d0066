"""Copies a graph for inputs of exact shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ortcore._loading.builder import Builder
from ortcore._loading.inference import Inference
from ortcore_providers import Constant, Graph, SparseType, TensorType, TypeRule, Value
from ortcore_providers._for_core import Dimension


def with_shapes(
    graph: Graph,
    shapes: Sequence[tuple[Dimension, ...] | Constant | None],
    type_rules: Callable[[], Mapping[str, TypeRule]],
) -> Graph:
    given = [_narrowed(value, shape) for value, shape in zip(graph.inputs, shapes, strict=True)]
    inputs = tuple(value for value in given if value.constant is None)
    builder = Builder(Inference(type_rules), opsets=graph.opsets)
    outputs = builder.copy(graph, given, {})
    return Graph(tuple(builder.nodes), inputs, tuple(outputs), graph.name, graph.opsets)


def _narrowed(value: Value, known: tuple[Dimension, ...] | Constant | None) -> Value:
    if isinstance(known, Constant):
        return Value(value.name, TensorType(known.element_type, known.shape), known)
    if known is not None and isinstance(value.type, TensorType | SparseType):
        return Value(value.name, replace(value.type, shape=tuple(known)))
    return value
