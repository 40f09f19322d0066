"""Puts a graph's nodes in an order that can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ortcore._loading.parsing.records import RawNode
from ortcore.errors import InvalidGraph


def in_order(
    nodes: list[RawNode], inputs: Sequence[str], initializers: Iterable[str], outputs: Sequence[str]
) -> tuple[list[RawNode], list[str]]:
    """Return the nodes, moved no more than they must be, and the names that nothing defines."""
    producers = _producers(nodes, inputs, initializers)
    free: dict[str, None] = {}
    ordered: dict[RawNode, None] = {}
    waiting: dict[RawNode, Iterator[str]] = {}  # A stack: each node waits for the next.
    for node in nodes:
        if node in ordered:
            continue
        waiting[node] = _reads(node)
        while waiting:
            reader, reads = waiting.popitem()
            for name in reads:
                if name not in producers:
                    free[name] = None
                elif (producer := producers[name]) is not None and producer not in ordered:
                    waiting[reader] = reads
                    if producer in waiting:
                        raise InvalidGraph(
                            f"The graph has a cycle: {reader} reads {name!r}, which depends on "
                            "that node's own output."
                        )
                    waiting[producer] = _reads(producer)
                    break
            else:
                ordered[reader] = None
    free.update((name, None) for name in outputs if name not in producers)
    free.pop("", None)
    return list(ordered), list(free)


def _producers(
    nodes: list[RawNode], inputs: Sequence[str], initializers: Iterable[str]
) -> dict[str, RawNode | None]:
    producers: dict[str, RawNode | None] = {}
    for name in inputs:
        if name in producers or not name:
            raise InvalidGraph(f"A graph's input has the name {name!r}: empty, or used twice.")
        producers[name] = None
    producers.update(dict.fromkeys(initializers))
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers:
                raise InvalidGraph(
                    f"{node} writes {name!r}, which is already defined by "
                    f"{producers[name] or 'an input or initializer'}. Names must be unique."
                )
            producers[name] = node
    return producers


def _reads(node: RawNode) -> Iterator[str]:
    if not node.graphs:
        return iter(node.inputs)
    return iter(node.inputs + [name for graph in node.graphs for name in graph.free])
