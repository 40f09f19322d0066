"""Cuts some nodes out of a graph, as a graph of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ortcore_providers import Graph, Node, Value


def subgraph(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """Return `nodes` as a graph, whose outputs are the values that the rest of `graph` needs."""
    inside = set(nodes)
    return graph_of(
        graph, nodes, lambda v: graph.is_output(v) or not inside.issuperset(graph.consumers(v))
    )


def graph_of(graph: Graph, nodes: Sequence[Node], is_output: Callable[[Value], bool]) -> Graph:
    written = dict.fromkeys(value for node in nodes for value in node.writes)
    reads = dict.fromkeys(value for node in nodes for value in node.reads)
    inputs = tuple(value for value in reads if value.constant is None and value not in written)
    return Graph(tuple(nodes), inputs, tuple(filter(is_output, written)), graph.name, graph.opsets)
