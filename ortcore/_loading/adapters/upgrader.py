"""The builder that converts a node to the canonical opset, and the table of adapters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore._loading.builder import Builder, Names
from ortcore.errors import InvalidGraph
from ortcore_providers import ElementType, Node, NodeBuilder, TensorType, Value

Outputs: TypeAlias = Sequence[Value | None]
Adapter: TypeAlias = Callable[["Upgrader"], Outputs | None]
"""Either edits the node, or adds other nodes in its place and returns the new outputs."""

ADAPTERS: dict[str, list[tuple[int | None, Adapter]]] = {}
"""Each operator's adapters in order, with the first version that does not need each one."""

_NOT_INFERRED = TensorType(ElementType.FLOAT)  # Stands in until `Builder` infers an output's type.


def adapter(*operators: str, before: int | None = None) -> Callable[[Adapter], Adapter]:
    """Register an adapter for versions older than `before`, or with None for all of them."""

    def register(function: Adapter) -> Adapter:
        for operator in operators:
            entries = ADAPTERS.setdefault(operator, [])
            entries.append((before, function))
            entries.sort(key=lambda entry: entry[0] or np.inf)
        return function

    return register


class Upgrader(NodeBuilder):
    """Upgrades a node that fits its own version's schema, and has that version's defaults.

    New nodes go to `builder`, which fills in their default attributes and infers their types.
    """

    def __init__(
        self,
        op_type: str,
        domain: str,
        name: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[str],
        attributes: dict[str, Any],
        builder: Builder,
        value_names: Names,
        node_names: Names,
    ) -> None:
        values = tuple([Value(each, _NOT_INFERRED) if each else None for each in outputs])
        node = Node(op_type, tuple(inputs), values, attributes, domain, name)
        super().__init__(node, value_names.unique)
        self.operator = node.operator
        self.builder = builder
        self._node_names = node_names

    @staticmethod
    def is_needed(op_type: str, domain: str, version: int) -> bool:
        """Whether `normalise` could change such a node. Most are added without an upgrader."""
        adapters = ADAPTERS.get(f"{domain}.{op_type}" if domain else op_type, ())
        return version < 6 or any(before is None or version < before for before, _ in adapters)

    def within(self, builder: Builder) -> Upgrader:
        """Return an upgrader that adds its nodes to a subgraph's builder."""
        inner = copy.copy(self)
        inner.builder = builder
        return inner

    def move_to_input(self, attribute: str, index: int, element_type: ElementType) -> None:
        """Turn an attribute, if it is there, into a constant input."""
        if attribute in self.attributes:
            self.set_input(index, self.constant(self.attributes.pop(attribute), element_type))

    def finish(self) -> Outputs:
        """Add the node as the adapters have edited it."""
        return self._append(self.edited())

    def invalid(self, fault: str) -> InvalidGraph:
        return InvalidGraph(f"{self._node} {fault}.")

    def _append(self, node: Node) -> Outputs:
        name = node.name or self._node_names.unique(f"{self._node.name}/{node.op_type}")
        names = [value.name if value else "" for value in node.outputs]
        return self.builder.add(
            node.op_type, node.inputs, names, node.attributes, node.domain, name
        )
