"""The builder that converts a node to an older opset, and the table of conversions.

This mirrors the loader's adapters. A version that only adds types, optional operands, or attributes
whose defaults keep the old meaning needs no conversion: the schema check is enough.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._graph.builder import NodeBuilder, Operand, Outputs
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.export import schemas
from ortcore_providers._graph.export.schemas import NEWEST, Inexpressible
from ortcore_providers._graph.graph import Graph, Node, Value

Conversion: TypeAlias = Callable[["Downgrader"], None]
"""Edits the node, or calls the builder's `become` or `emit`, or raises `Inexpressible`."""

CONVERSIONS: dict[str, list[tuple[int | None, Conversion]]] = {}
"""Each operator's conversions, latest first, with the first opset that does not need each one."""


def conversion(*operators: str, before: int | None = None) -> Callable[[Conversion], Conversion]:
    """Register a conversion for opsets older than `before`, or with None for all of them."""

    def register(function: Conversion) -> Conversion:
        for operator in operators:
            entries = CONVERSIONS.setdefault(operator, [])
            entries.append((before, function))
            entries.sort(key=lambda entry: -(entry[0] or np.inf))
        return function

    return register


@dataclass(eq=False, repr=False, slots=True)
class Converter:
    """Collects the nodes of one graph, converted to `opsets`."""

    graph: Graph
    opsets: Mapping[str, int]
    model_opset: int
    """The default domain's opset in the graph's own model."""
    nodes: list[Node] = field(default_factory=list)

    def convert(self, node: Node) -> None:
        """Append the nodes that do what `node`, of the newest opset, does."""
        opset = self.opsets.get(node.domain, 1)
        newest = schemas.find(node.domain, node.op_type, NEWEST.get(node.domain, 1))
        if conversions := [
            function
            for before, function in CONVERSIONS.get(node.operator, ())
            if before is None or opset < before
        ]:
            attributes = {**(newest.defaults if newest else {}), **node.attributes}
            downgrader = Downgrader(self, replace(node, attributes=attributes))
            for function in conversions:
                function(downgrader)
                if downgrader.is_replaced:
                    return
            node = downgrader.edited()
        if newest is not None:
            schema = schemas.find(node.domain, node.op_type, opset)
            if schema is None:
                raise Inexpressible(f"it has no operator {node.op_type}")
            if schema.version != newest.version:
                node = replace(node, attributes=schemas.fitted_attributes(node, schema, newest))
                schemas.check_operands(node, schema, newest)
        self.nodes.append(node)


class Downgrader(NodeBuilder):
    """Converts a node of the newest opset, which has that opset's defaults.

    The nodes that it adds are of the newest opset too, and are converted in turn.
    """

    def __init__(self, converter: Converter, node: Node) -> None:
        super().__init__(node)  # The writer makes names unique.
        self.converter = converter
        self.is_replaced = False

    @property
    def opset(self) -> int:
        return self.converter.opsets[""]

    def predates(self, opset: int) -> bool:
        """Whether the model is older than `opset`, and so uses nothing that came with it."""
        return self.converter.model_opset < opset

    def rank(self, index: int = 0) -> int:
        value = self.required(index)
        if value.shape is None:
            raise Inexpressible(f"the rank of {value.name!r} would have to be known")
        return len(value.shape)

    def producer(self, value: Value | None, operator: str) -> Node | None:
        """Return the node that writes `value`, as it was before conversion, if it is that kind."""
        node = self.converter.graph.producer(value)
        return node if node is not None and node.operator == operator else None

    def take_constant(self, index: int) -> Array | None:
        """Remove an input, which must be a constant or omitted, and return it flattened."""
        if (value := self.input(index)) is None:
            return None
        if value.constant is None:
            raise Inexpressible(f"{value.name!r} would have to be a constant")
        self.inputs[index] = None
        return value.constant.numpy().ravel()

    def move_to_attribute(self, index: int, name: str) -> None:
        """Turn a constant input, if it is there, into an attribute that is a list."""
        if (array := self.take_constant(index)) is not None:
            self.attributes[name] = tuple(array.tolist())

    def become(self, operator: str, /, *inputs: Operand, **attributes: Any) -> Outputs:
        self.is_replaced = True
        return super().become(operator, *inputs, **attributes)

    def emit(self) -> None:
        """Add the edited node as one of the older opset, with no more conversions."""
        self.converter.nodes.append(self.edited())
        self.is_replaced = True

    def invalid(self, fault: str) -> Inexpressible:
        return Inexpressible(f"it {fault}")

    def _append(self, node: Node) -> Outputs:
        self.converter.convert(replace(node, name=node.name or self.new_name(node.op_type)))
        return node.outputs
