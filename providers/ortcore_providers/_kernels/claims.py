"""Chooses the nodes that a kernel table claims.

Views and shape arithmetic are called incidental here. They are claimed only where that adds no copy
or partition.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._kernels.placement import Kernels, derived_nodes, is_shape_query


def choose(graph: Graph, nodes: Sequence[Node], kernels: Kernels, host: set[Node]) -> set[Node]:
    """Return the nodes to claim: those with a kernel, and the incidental ones that go with them."""
    incidental = host | derived_nodes(nodes) | {n for n in kernels if kernels[n] is None}
    claimed = set(kernels) - incidental
    if len(claimed) + len(incidental) == len(graph.nodes):
        return claimed | incidental

    order = {node: index for index, node in enumerate(nodes)}
    candidates = [node for node in nodes if node in incidental]
    downstream = _downstream(graph, candidates, claimed)

    def follows_producer(node: Node) -> bool:
        on_device = graph.producer(node.reads[0]) if node.reads else None
        is_view = node in kernels and kernels[node] is None
        return (is_view or is_shape_query(node)) and on_device in claimed and on_device not in host

    def follows_consumers(node: Node) -> bool:
        readers = [reader for value in node.writes for reader in graph.consumers(value)]
        if not readers:
            return node in downstream
        readers = [reader for reader in readers if reader in order]
        if is_shape_query(node):
            # Do not copy a tensor to this device only to read its shape.
            (x,) = node.reads
            if graph.producer(x) in order and not any(
                reader in claimed and not is_shape_query(reader) for reader in graph.consumers(x)
            ):
                return False
        if node not in host and kernels[node] is None:
            readers = [reader for reader in readers if not is_shape_query(reader)] or readers
            return bool(readers) and claimed.issuperset(readers)
        return bool(readers) and min(readers, key=order.__getitem__) in claimed

    count = None
    while count != len(claimed):
        count = len(claimed)
        for node in candidates:
            if node not in claimed and follows_producer(node):
                claimed.add(node)
        for node in reversed(candidates):
            if node not in claimed and follows_consumers(node):
                claimed.add(node)
    return claimed


def _downstream(graph: Graph, candidates: Sequence[Node], claimed: Collection[Node]) -> set[Node]:
    """Return the candidates that descend from claimed nodes, and from nobody else's."""
    result = set(claimed)
    for node in candidates:
        producers = {graph.producer(value) for value in node.reads} - {None}
        if producers and producers <= result:
            result.add(node)
    return result


def group(
    graph: Graph, nodes: Sequence[Node], incidental: Collection[Node]
) -> list[tuple[Node, ...]]:
    """Put each incidental node in its consumers' group, if they are all in one group.

    Only a group's last node is then read from outside, so no path leaves it and returns.
    """
    last: dict[Node, Node] = {}
    for node in reversed(nodes):
        ends = {last.get(reader) for value in node.writes for reader in graph.consumers(value)}
        end = ends.pop() if node in incidental and len(ends) == 1 else None
        last[node] = end or node
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        groups.setdefault(last[node], []).append(node)
    return [tuple(members) for members in groups.values()]
