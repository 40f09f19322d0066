"""Chooses the opsets at which a graph is written, and converts it to them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ortcore_providers._errors import InvalidArgument
from ortcore_providers._graph.export import functions, images, ml, numeric, operands, schemas
from ortcore_providers._graph.export.downgrader import Converter
from ortcore_providers._graph.export.schemas import ML, NEWEST, Inexpressible
from ortcore_providers._graph.graph import OPSET, Graph, Node, Value
from ortcore_providers._graph.value_types import MapType, SparseType

__all__ = ["functions", "images", "lower", "ml", "numeric", "operands"]

OLDEST = 7
"""Earlier opsets broadcast differently, and onnxruntime does not support them."""


def lower(graph: Graph, opset: int | None) -> Graph:
    """Return a graph whose nodes follow its `opsets`, and no longer `OPSET`."""
    if opset is None:
        return _lowest(graph, _own_opsets(graph))
    if not isinstance(opset, numbers.Integral) or not OLDEST <= opset <= OPSET:
        raise InvalidArgument(f"opset is {opset!r}, but must be an integer, {OLDEST} to {OPSET}.")
    failures: list[Inexpressible] = []
    lowered = _lowest(graph, {**_own_opsets(graph), "": int(opset)}, failures)
    if failures:
        raise InvalidArgument(
            f"Opset {opset} cannot express {failures[0].node}: {failures[0]}. "
            f"The lowest later opset that can express the graph is {lowered.opsets['']}."
        )
    return lowered


def _own_opsets(graph: Graph) -> dict[str, int]:
    own = graph.opsets or NEWEST
    opsets = {"": max(own.get("", OLDEST), OLDEST)}
    operators = set()
    for node in graph.walk():
        opsets.setdefault(node.domain, own.get(node.domain, 1))
        operators.add(node.operator)
    if ML in opsets:
        opsets[ML] = ml.usable_opset(opsets[ML], operators)
    return opsets


def _lowest(
    graph: Graph, opsets: dict[str, int], failures: list[Inexpressible] | None = None
) -> Graph:
    """Raise `opsets` until they can express the graph. `failures` collects the reasons."""
    while True:
        try:
            return _convert(graph, opsets, graph.opsets.get("", OPSET), is_root=True)
        except Inexpressible as failure:
            domain = ML if failure.node and failure.node.domain == ML else ""
            if opsets[domain] >= NEWEST[domain]:
                raise InvalidArgument(f"No opset can express {failure.node}: {failure}.") from None
            if failures is not None and not domain:
                failures.append(failure)
            opsets = {**opsets, domain: opsets[domain] + 1}


def _convert(
    graph: Graph, opsets: Mapping[str, int], model_opset: int, is_root: bool = False
) -> Graph:
    converter = Converter(graph, opsets, model_opset)
    copies, outputs = _copy_outputs(graph, opsets[""], is_root)
    for node in (*graph.nodes, *copies):
        bodies = {
            name: _convert(value, opsets, model_opset)
            for name, value in node.attributes.items()
            if isinstance(value, Graph)
        }
        try:
            converter.convert(
                replace(node, attributes={**node.attributes, **bodies}) if bodies else node
            )
        except Inexpressible as failure:
            failure.node = node
            raise
    nodes = _without_orphans(converter.nodes, graph, outputs)
    # A body's captures are listed now, as a conversion may stop reading one.
    inputs = graph.inputs + (graph.captures if is_root else ())
    return Graph(nodes, inputs, outputs, graph.name, opsets)


def _copy_outputs(graph: Graph, opset: int, is_root: bool) -> tuple[list[Node], tuple[Value, ...]]:
    """Return an Identity for each output that no node writes or that repeats, and the outputs."""
    copies: list[Node] = []
    outputs: list[Value] = []
    seen: set[Value] = set()
    for value in graph.outputs:
        is_input = is_root or value in graph.inputs
        if is_root and isinstance(value.type, SparseType | MapType):
            is_direct = True  # No version of Identity takes these.
        elif value in seen:
            is_direct = False
        else:
            is_direct = bool(graph.producer(value)) or (is_input and not _can_copy(value, opset))
        seen.add(value)
        outputs.append(value if is_direct else Value(value.name, value.type))
        if not is_direct:
            copies.append(Node("Identity", (value,), (outputs[-1],), name=value.name))
    return copies, tuple(outputs)


def _can_copy(value: Value, opset: int) -> bool:
    identity = schemas.find("", "Identity", opset)
    return identity is not None and str(value.type) in identity.inputs[0].types


def _without_orphans(
    nodes: Sequence[Node], original: Graph, outputs: Sequence[Value]
) -> tuple[Node, ...]:
    """Drop the nodes whose results were read before the conversion, and are not any more."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes) or not any(map(original.consumers, node.writes)):
            needed.update(node.reads)
            kept.append(node)
    return tuple(reversed(kept))
