"""Finds the groups of claimed nodes that onnxruntime can fuse.

If a path leaves one group and returns to it, onnxruntime drops all the groups that it was offered.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ortcore_onnxruntime._outbound.core import merge_groups
from ortcore_onnxruntime._outbound.host_graph import HostGraph
from ortcore_providers import ElementType, Graph, Node, TensorType, Value

_ANY_TYPE = TensorType(ElementType.FLOAT)


class HostGroup(NamedTuple):
    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    """They include the constants."""
    outputs: tuple[str, ...]


class Grouper:
    """Gives the core's partitioner the host's graph, with nothing but its edges."""

    def __init__(self, host: HostGraph, together: Iterable[Collection[int]]) -> None:
        """Each entry of `together` has nodes that the provider claimed as one."""
        values = {name: Value(name, _ANY_TYPE) for name in host.values}

        def edges(names: Iterable[str]) -> tuple[Value, ...]:
            return tuple(values[name] for name in names if name)

        nodes = tuple(
            Node(
                each.op_type,
                edges(each.inputs + each.captures),
                edges(each.outputs),
                name=each.name,
            )
            for each in host.nodes
        )
        self._graph = Graph(nodes, (), edges(host.outputs))
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._units = [frozenset([index]) for index in range(len(nodes))]
        for indices in together:
            unit = frozenset[int]().union(*{self._units[index] for index in indices})
            for index in unit:
                self._units[index] = unit

    def groups(self, refused: Collection[int]) -> list[HostGroup]:
        """Group all the nodes but the refused. A group whose results nothing reads is left out."""
        units = [
            {index for index in unit if index not in refused} for unit in dict.fromkeys(self._units)
        ]
        taken = [[self._graph.nodes[index] for index in sorted(unit)] for unit in units if unit]
        return [
            HostGroup(
                tuple(self._indices[node] for node in part.nodes),
                tuple(value.name for value in part.inputs),
                tuple(value.name for value in part.outputs),
            )
            for part in merge_groups(self._graph, taken)
            if part.outputs
        ]
