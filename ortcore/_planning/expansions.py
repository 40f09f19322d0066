"""The simpler nodes that can stand for a node: its lowering, or ONNX's function body."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import ortcore_providers
from ortcore._loading import expand_function
from ortcore_providers import PRIMITIVES, Graph, Node, Value

# With one of these, an expansion does enough work to pay for copying its operands.
_COSTLY = frozenset({"Conv", "ConvTranspose", "Gemm", "Loop", "MatMul", "Scan"})


class Expansions:
    """Expands each node of a model at most once, so that its parts keep their identity."""

    def __init__(self, use_lowerings: bool) -> None:
        self.use_lowerings = use_lowerings
        self.parents: dict[Node, Node] = {}
        """For each node that an expansion made, the node that was expanded."""
        self.lowered: dict[Node, Sequence[Node] | str | None] = {}
        """Each node's lowering, or why it declined, or None if its operator has none."""
        self._bodies: dict[Node, Sequence[Node] | None] = {}

    def lowering(self, node: Node) -> Sequence[Node] | None:
        if node not in self.lowered:
            self.lowered[node] = ortcore_providers.lower(node) if self.use_lowerings else None
        parts = self.lowered[node]
        return None if isinstance(parts, str) else self._adopt(node, parts)

    def function_body(self, node: Node, opsets: Mapping[str, int]) -> Sequence[Node] | None:
        if node not in self._bodies:
            parts, whole = expand_function(node, opsets), node.lowered_from or str(node)
            named = parts and [dataclasses.replace(part, lowered_from=whole) for part in parts]
            self._bodies[node] = self._adopt(node, named)
        return self._bodies[node]

    def preferred(self, node: Node, opsets: Mapping[str, int]) -> Sequence[Node] | None:
        """Return the lowering, or the function body of an operator that has no lowering.

        Where a lowering declines, ONNX's body is no substitute: some lose precision or overflow.
        """
        if node.operator in PRIMITIVES:
            return None
        parts = self.lowering(node)
        return self.function_body(node, opsets) if self.lowered[node] is None else parts

    def origin(self, node: Node) -> Node:
        """Return the model's own node that `node` is, or is a part of."""
        return [node, *self.ancestors(node)][-1]

    def ancestors(self, node: Node) -> Iterator[Node]:
        """Yield the nodes that `node` is a part of, ending with the model's own."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _adopt(self, node: Node, parts: Sequence[Node] | None) -> Sequence[Node] | None:
        # A function's body may hold the node's own subgraphs, whose nodes stay the model's.
        own = {inner for body in node.subgraphs for inner in body.walk()}
        for part in Graph(tuple(parts or ()), (), ()).walk():
            if part not in own:
                self.parents[part] = node
        return parts


def substituted(graph: Graph, parts: Mapping[Node, Sequence[Node]]) -> Graph:
    """Return `graph` with some nodes replaced by their parts."""
    if not parts:
        return graph
    nodes = tuple(part for node in graph.nodes for part in parts.get(node, (node,)))
    return dataclasses.replace(graph, nodes=nodes)


def stranded(
    graph: Graph, taken: Collection[Node], parts: Collection[Node], neutral: Collection[str]
) -> set[Node]:
    """Return the `parts` that would only add a partition and its copies to a provider's `taken`.

    They are cheap, touch no node of the model that the provider took, and do touch another
    provider's. The core runs the `neutral` operators, which leave values where they are.
    """
    found: set[Node] = set()
    seen: set[Node] = set()
    followed: set[Value] = set()
    for start in parts:
        if start in seen:
            continue
        island, foreign = [start], False
        seen.add(start)
        for node in island:
            for value in (*node.reads, *node.writes):
                producer = graph.producer(value)
                if producer is not None and producer not in taken:
                    foreign = foreign or producer.operator not in neutral
                if value.constant is not None or value in followed:
                    continue
                followed.add(value)
                for other in filter(None, (producer, *graph.consumers(value))):
                    if other not in taken:
                        foreign = foreign or other.operator not in neutral
                    elif other not in seen:
                        seen.add(other)
                        island.append(other)
        if foreign and all(node in parts and node.operator not in _COSTLY for node in island):
            found.update(island)
    return found
