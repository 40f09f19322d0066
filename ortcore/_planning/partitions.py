"""Merges claimed groups into as few partitions as it can, in topological order."""

from __future__ import annotations

import heapq
from collections.abc import Container, Mapping
from typing import NamedTuple

from ortcore._loading.model import is_saved_program
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import Assignment, Group
from ortcore._planning.subgraphs import graph_of, subgraph
from ortcore.errors import EPFail
from ortcore_providers import Graph, Node, import_atomically
from ortcore_providers._for_core import RANDOM_OPERATORS


class Partition(NamedTuple):
    backend: OpenBackend | None
    """None for one control-flow node that the core runs."""
    graph: Graph


def partition(assignment: Assignment) -> list[Partition]:
    """Merge greedily: keep one backend while it has a ready group, then switch to the earliest.

    The result is a sequence, so it has no cycle. The first backend matters, so each is tried.
    """
    graph = assignment.graph
    groups = list(dict.fromkeys(assignment.groups[node] for node in graph.nodes))
    backends = list(dict.fromkeys(group.backend for group in groups))
    has_saved = any(map(is_saved_program, graph.nodes))
    if len(backends) == 1 and backends[0] is not None and not has_saved:
        return [Partition(backends[0], subgraph(graph, list(graph.nodes)))]
    order = {node: index for index, node in enumerate(graph.nodes)}
    for group in groups:
        _check_duplicates(group, order)
    successors = _successors(assignment, groups)
    runs = min((_schedule(groups, successors, first) for first in backends), key=len, default=[])
    return _cut(assignment, runs, order)


def _check_duplicates(group: Group, known: Container[Node]) -> None:
    for node in group.duplicates:
        if node not in known or node.subgraphs or node.operator in RANDOM_OPERATORS:
            raise EPFail(
                f"{group.backend} asked for a duplicate of {node}, which must be a node of the "
                "graph that has no bodies and is not random."
            )


def _successors(assignment: Assignment, groups: list[Group]) -> list[set[int]]:
    """Return for each group, by position, the groups that read what it writes."""
    position = {group: index for index, group in enumerate(groups)}
    successors: list[set[int]] = [set() for _ in groups]
    for index, group in enumerate(groups):
        inside = {*group.nodes, *group.duplicates}
        producers = {assignment.graph.producer(value) for node in inside for value in node.reads}
        for producer in filter(None, producers - inside):
            successors[position[assignment.groups[producer]]].add(index)
    return successors


def _schedule(
    groups: list[Group], successors: list[set[int]], backend: OpenBackend | None
) -> list[list[Group]]:
    """Return the groups of each partition."""
    waiting = [0] * len(groups)
    for indices in successors:
        for index in indices:
            waiting[index] += 1
    ready: dict[OpenBackend | None, list[int]] = {group.backend: [] for group in groups}
    for index, group in enumerate(groups):
        if not waiting[index]:
            ready[group.backend].append(index)

    runs: list[list[Group]] = []
    while any(ready.values()):
        if not ready[backend]:
            backend = groups[min(heap[0] for heap in ready.values() if heap)].backend
        index = heapq.heappop(ready[backend])
        is_new = backend is None or not runs or runs[-1][0].backend is not backend
        if is_new or any(is_saved_program(g.nodes[0]) for g in (groups[index], runs[-1][0])):
            runs.append([])
        runs[-1].append(groups[index])
        for successor in successors[index]:
            waiting[successor] -= 1
            if not waiting[successor]:
                heapq.heappush(ready[groups[successor].backend], successor)

    if any(waiting):
        raise _cycle_error(groups, successors)
    return runs


def _cycle_error(groups: list[Group], successors: list[set[int]]) -> EPFail:
    """Name the groups of one cycle, and none of those that only wait for it."""
    cycle: list[Group] = []
    try:
        import_atomically("graphlib").TopologicalSorter(dict(enumerate(successors))).prepare()
    except ValueError as error:
        cycle = [groups[index] for index in error.args[1][:0:-1]]
    start = next(index for index, group in enumerate(cycle) if len(group.nodes) > 1)
    cycle = cycle[start:] + cycle[:start]
    lines = [
        f"\n  {group.backend or 'The core'}: {', '.join(map(str, group.nodes))}" for group in cycle
    ]
    return EPFail(
        f"{cycle[0].backend} claimed {cycle[0].nodes[0]} in a group that a path through other "
        "nodes leaves and returns to, so the group cannot run as one. Each of these groups feeds "
        f"the next, and the last feeds the first:{''.join(lines)}"
    )


def _cut(
    assignment: Assignment, runs: list[list[Group]], order: Mapping[Node, int]
) -> list[Partition]:
    """Make a graph of each run of groups, starting from the last.

    A duplicated node's result leaves only the partition that claimed it, and the node is dropped
    from there if nothing reads it.
    """
    graph, duplicated = assignment.graph, assignment.duplicated
    needed, partitions = set(graph.outputs), []
    for run in reversed(runs):
        own = {node for group in run for node in group.nodes}
        members = own.union(*(group.duplicates for group in run))
        outputs = {value for node in own for value in node.writes} & needed
        read, nodes = set(outputs), []
        for node in sorted(members, key=order.__getitem__, reverse=True):
            if node not in duplicated or not read.isdisjoint(node.writes):
                nodes.append(node)
                read.update(node.reads)
        if nodes:
            part = graph_of(graph, nodes[::-1], outputs.__contains__)
            needed.update(part.inputs)
            partitions.append(Partition(run[0].backend, part))
    return partitions[::-1]
