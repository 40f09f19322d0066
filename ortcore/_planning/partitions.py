"""Merges claimed groups into as few partitions as it can, in topological order."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from ortcore._loading.model import is_saved_program
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import Assignment, Group
from ortcore.errors import EPFail
from ortcore_providers import Graph, Node


class Partition(NamedTuple):
    backend: OpenBackend | None
    """None for one control-flow node that the core runs."""
    graph: Graph


def partition(assignment: Assignment) -> list[Partition]:
    """Merge greedily: keep one backend while it has a ready group, then switch to the earliest.

    The result is a sequence, so it has no cycle. The first backend matters, so each is tried.
    """
    graph = assignment.graph
    order = {node: index for index, node in enumerate(graph.nodes)}
    groups = list(dict.fromkeys(assignment.groups[node] for node in graph.nodes))
    backends = list(dict.fromkeys(group.backend for group in groups))
    if (
        len(backends) == 1
        and backends[0] is not None
        and not any(map(is_saved_program, graph.nodes))
    ):
        return [Partition(backends[0], subgraph(graph, list(graph.nodes)))]
    successors = _successors(assignment, groups)
    runs = min((_schedule(groups, successors, first) for first in backends), key=len, default=[])
    return [
        Partition(backend, subgraph(graph, sorted(nodes, key=order.__getitem__)))
        for backend, nodes in runs
    ]


def _successors(assignment: Assignment, groups: list[Group]) -> list[set[int]]:
    """Return for each group, by position, the groups that read what it writes."""
    position = {group: index for index, group in enumerate(groups)}
    return [
        {
            position[assignment.groups[reader]]
            for node in group.nodes
            for value in node.writes
            for reader in assignment.graph.consumers(value)
        }
        - {index}
        for index, group in enumerate(groups)
    ]


def _schedule(
    groups: list[Group], successors: list[set[int]], backend: OpenBackend | None
) -> list[tuple[OpenBackend | None, list[Node]]]:
    waiting = [0] * len(groups)
    for indices in successors:
        for index in indices:
            waiting[index] += 1
    ready: dict[OpenBackend | None, list[int]] = {group.backend: [] for group in groups}
    for index, group in enumerate(groups):
        if not waiting[index]:
            ready[group.backend].append(index)

    runs: list[tuple[OpenBackend | None, list[Node]]] = []
    while any(ready.values()):
        if not ready[backend]:
            backend = groups[min(heap[0] for heap in ready.values() if heap)].backend
        index = heapq.heappop(ready[backend])
        is_new = backend is None or not runs or runs[-1][0] is not backend
        if is_new or is_saved_program(groups[index].nodes[0]) or is_saved_program(runs[-1][1][0]):
            runs.append((backend, []))
        runs[-1][1].extend(groups[index].nodes)
        for successor in successors[index]:
            waiting[successor] -= 1
            if not waiting[successor]:
                heapq.heappush(ready[groups[successor].backend], successor)

    for group, count in zip(groups, waiting, strict=True):
        if count and len(group.nodes) > 1:
            raise EPFail(
                f"{group.backend} claimed {group.nodes[0]} in a group that a path through other "
                "nodes leaves and returns to, so the group cannot run as one."
            )
    return runs


def subgraph(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """Return `nodes` as a graph, whose outputs are the values that the rest of `graph` needs."""
    inside = set(nodes)
    inputs = dict.fromkeys(
        value
        for node in nodes
        for value in node.reads
        if value.constant is None and graph.producer(value) not in inside
    )
    outputs = [
        value
        for node in nodes
        for value in node.writes
        if graph.is_output(value) or not inside.issuperset(graph.consumers(value))
    ]
    return Graph(tuple(nodes), tuple(inputs), tuple(outputs), graph.name, graph.opsets)
