"""Finds a model's local functions, and limits how far inlining them may enlarge it."""

from __future__ import annotations

from collections.abc import Iterable

from ortcore._loading import limits
from ortcore._loading.opsets.schemas import canonical
from ortcore._loading.parsing.graphs import Parser, canonical_domain
from ortcore._loading.parsing.messages import FunctionProto
from ortcore._loading.parsing.records import Function, RawGraph, RawNode, Reference
from ortcore.errors import InvalidGraph


class Functions:
    """Parses each function when it is first called, so that an unused one cannot fail a load."""

    def __init__(self, protos: Iterable[FunctionProto], parser: Parser) -> None:
        self._protos = {(canonical_domain(p.domain), p.name, p.overload): p for p in protos}
        self._parser = parser
        self._parsed: dict[object, Function] = {}
        self._sizes: dict[Function, tuple[int, int] | None] = {}

    def called_by(self, node: RawNode) -> Function | None:
        key = (node.domain, node.op_type, node.overload)
        if key not in self._protos:
            return None
        if node.domain == "" and canonical("", node.op_type) and not node.overload:
            return None
        if key not in self._parsed:
            self._parsed[key] = self._parser.function(self._protos[key])
        return self._parsed[key]

    def check_expansion(self, graph: RawGraph) -> None:
        """Refuse recursion and runaway growth before any function is inlined."""
        if self._protos and self._graph_size(graph, 0)[0] > limits.MAX_NODES:
            raise InvalidGraph(
                "Expanding the model's functions would give more nodes than the limit of "
                f"{limits.MAX_NODES:,}."
            )

    def _graph_size(self, graph: RawGraph, depth: int) -> tuple[int, int]:
        """Count the nodes after inlining, and the uses of graphs that a caller passes in."""
        if depth > limits.MAX_NESTING:
            raise too_deep()
        nodes, uses = len(graph.initializers) + len(graph.inputs) // limits.ENTRIES_PER_NODE, 0
        for node in graph.nodes:
            function = self.called_by(node)
            inlined, repeats = self._function_size(function, depth) if function else (0, 1)
            entries = len(node.inputs) + len(node.outputs) + len(node.attributes)
            for kind, value in node.attributes.values():
                if isinstance(value, RawGraph):
                    inner_nodes, inner_uses = self._graph_size(value, depth + 1)
                    nodes += repeats * inner_nodes
                    uses += repeats * inner_uses
                elif isinstance(value, Reference) and kind in ("UNDEFINED", "GRAPH"):
                    uses += repeats
            nodes += 1 + inlined + entries // limits.ENTRIES_PER_NODE
        return nodes, uses

    def _function_size(self, function: Function, depth: int) -> tuple[int, int]:
        if function not in self._sizes:
            self._sizes[function] = None
            nodes, uses = self._graph_size(function.body, depth + 1)
            for _, default in function.defaults.values():
                if isinstance(default, RawGraph):
                    nodes += uses * self._graph_size(default, depth + 1)[0]
            self._sizes[function] = nodes, uses
        size = self._sizes[function]
        if size is None:
            raise InvalidGraph(f"Function {function.body.name!r} is recursive: it calls itself.")
        return size


def too_deep() -> InvalidGraph:
    return InvalidGraph(
        f"The model's subgraphs and functions are nested past the limit of {limits.MAX_NESTING}."
    )
