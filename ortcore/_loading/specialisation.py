"""Copies a graph for inputs of exact shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ortcore._loading.builder import Builder
from ortcore._loading.inference import Inference
from ortcore_providers import Graph, SparseType, TensorType, TypeRule, Value


def with_shapes(
    graph: Graph,
    shapes: Sequence[tuple[int, ...] | None],
    type_rules: Callable[[], Mapping[str, TypeRule]],
) -> Graph:
    inputs = tuple(
        Value(value.name, replace(value.type, shape=tuple(shape)))
        if shape is not None and isinstance(value.type, TensorType | SparseType)
        else value
        for value, shape in zip(graph.inputs, shapes, strict=True)
    )
    builder = Builder(Inference(type_rules), opsets=graph.opsets)
    outputs = builder.copy(graph, inputs, {})
    return Graph(tuple(builder.nodes), inputs, tuple(outputs), graph.name, graph.opsets)
