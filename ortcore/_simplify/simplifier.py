"""Folds, inlines and merges nodes in one forward pass, then removes unused nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from ortcore._loading.model import COMPILED_MARK, Model
from ortcore._simplify.folding import ConstantFolder
from ortcore._simplify.sizes import SizeFolder
from ortcore.errors import OutOfMemory
from ortcore_providers import Constant, Graph, Node, Value
from ortcore_providers._for_core import RANDOM_OPERATORS, without_dead_nodes

# Two of these with the same inputs are still two nodes: they draw random numbers, or a provider
# fuses each with its own neighbour.
_NEVER_MERGED = RANDOM_OPERATORS | {"QuantizeLinear", "DequantizeLinear"}
_MAX_COMPARED_SIZE = 64  # Elements. Larger constants are equal only if they are the same one.


def simplify(model: Model) -> Model:
    """Return a model that gives the same results from the same inputs, in linear time."""
    if COMPILED_MARK in model.metadata.custom_metadata_map:
        # Its programs need their inputs and outputs just as they are.
        return model._replace(graph=_without_output_copies(model.graph))
    try:
        return model._replace(graph=_Simplifier(model).simplify(model.graph))
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("There is not enough memory to fold the model's constants.") from None


def _without_output_copies(graph: Graph) -> Graph:
    """Drop the Identity nodes that a file needs to repeat an output. No program runs them."""

    def source(value: Value) -> Value:
        node = graph.producer(value)
        return node.reads[0] if node and node.operator == "Identity" else value

    def with_bodies(node: Node) -> Node:
        attributes = {
            name: _without_output_copies(each) if isinstance(each, Graph) else each
            for name, each in node.attributes.items()
        }
        return dataclasses.replace(node, attributes=attributes) if node.subgraphs else node

    nodes, outputs = tuple(map(with_bodies, graph.nodes)), tuple(map(source, graph.outputs))
    return without_dead_nodes(dataclasses.replace(graph, nodes=nodes, outputs=outputs))


class _Simplifier:
    def __init__(self, model: Model) -> None:
        self._replacements: dict[Value, Value] = {}
        self._keys: dict[Constant, Hashable] = {}
        self._folder = ConstantFolder(model.densified)
        self._sizes = SizeFolder(model.graph.inputs)

    def simplify(self, graph: Graph) -> Graph:
        kept: dict[Hashable, Node] = {}
        outputs = self._add_graph(graph, kept)
        nodes = tuple(kept.values())
        return without_dead_nodes(dataclasses.replace(graph, nodes=nodes, outputs=outputs))

    def _add_graph(self, graph: Graph, kept: dict[Hashable, Node]) -> tuple[Value, ...]:
        """Add what remains of a graph's nodes to `kept`, and return its outputs."""
        for node in without_dead_nodes(graph).nodes:
            inputs = tuple(value and self._replacements.get(value, value) for value in node.inputs)
            if inputs != node.inputs:
                node = dataclasses.replace(node, inputs=inputs)
            if node.operator == "CastLike":
                node = _as_cast(node)
            results = self._replacements_for(node, graph, kept)
            if results is None:
                node = self._with_simple_bodies(node)
                results = kept.setdefault(self._key(node), node).outputs
            for old, new in zip(node.outputs, results, strict=False):
                if old is not None and new is not None:
                    self._replacements[old] = new
        return tuple(self._replacements.get(value, value) for value in graph.outputs)

    def _replacements_for(
        self, node: Node, graph: Graph, kept: dict[Hashable, Node]
    ) -> Sequence[Value | None] | None:
        """Return values that can stand for a node's outputs, if the node is not needed."""
        if _passes_through(node, graph):
            return node.inputs[:1]
        if node.operator == "If" and (condition := _flag(node.inputs[0])) is not None:
            branch = node.attributes["then_branch" if condition else "else_branch"]
            return self._add_graph(branch, kept)
        return self._folder.fold(node) or self._sizes.fold(node)

    def _with_simple_bodies(self, node: Node) -> Node:
        if not node.subgraphs:
            return node
        attributes = {
            name: self.simplify(value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        return dataclasses.replace(node, attributes=attributes)

    def _key(self, node: Node) -> Hashable:
        """Return something that is equal for nodes that give the same results."""
        if node.domain or node.subgraphs or node.op_type in _NEVER_MERGED:
            return node
        return (
            node.op_type,
            tuple([self._content(v.constant) if v and v.constant else v for v in node.inputs]),
            tuple([value is None for value in node.outputs]),
            frozenset((name, self._content(value)) for name, value in node.attributes.items()),
        )

    def _content(self, item: Any) -> Any:
        if isinstance(item, float):
            return item.hex()  # 0.0 == -0.0, but they give different results.
        if isinstance(item, tuple):
            return tuple(map(self._content, item))
        if not isinstance(item, Constant):
            return item
        if item.size > _MAX_COMPARED_SIZE or not item.element_type.bits:
            return item
        if item not in self._keys:
            self._keys[item] = (item.element_type, item.shape, item.numpy().tobytes())
        return self._keys[item]


def _as_cast(node: Node) -> Node:
    """CastLike needs only the type of its second input, and so need not wait for its value."""
    attributes = {**node.attributes, "to": int(node.writes[0].element_type or 0)}
    return dataclasses.replace(node, op_type="Cast", inputs=node.inputs[:1], attributes=attributes)


def _flag(value: Value | None) -> bool | None:
    """Return the truth of a one-element constant."""
    if value is None or value.constant is None or value.constant.size != 1:
        return None
    return bool(value.constant.numpy().item())


def _passes_through(node: Node, graph: Graph) -> bool:
    """Whether all that is used of a node is its first input, unchanged."""
    match node.operator:
        case "Identity":
            return True
        case "Cast":
            # To 8 bits, `saturate` may change an infinity even where the type stays.
            element_type = node.writes[0].element_type
            same = element_type is not None and element_type is node.reads[0].element_type
            return same and not str(element_type).startswith("float8")
        case "Dropout":
            masks = (value for value in node.outputs[1:] if value is not None)
            if any(graph.consumers(mask) or graph.is_output(mask) for mask in masks):
                return False
            return node.input(2) is None or _flag(node.input(2)) is False
    return False
