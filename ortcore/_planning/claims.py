"""Offers a graph's nodes to each backend, in the caller's order."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ortcore._loading import expand_function
from ortcore._planning.backends import OpenBackend
from ortcore.errors import EPFail, NotImplemented
from ortcore_providers import Claims, Graph, Node

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

# Function bodies use other functions, but no real one goes deeper than a few levels.
MAX_EXPANSION_DEPTH = 6


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Group:
    """Nodes that must stay in one partition. With no backend, a control-flow node for the core."""

    backend: OpenBackend | None
    nodes: Sequence[Node]


@dataclass(eq=False, repr=False, slots=True)
class Assignment:
    """The group of each node that has been claimed so far."""

    graph: Graph
    """The graph that was offered, with the bodies of expanded functions in place of their nodes."""
    groups: dict[Node, Group] = field(default_factory=dict)

    @property
    def unclaimed(self) -> list[Node]:
        return [node for node in self.graph.nodes if node not in self.groups]


class Assigner:
    """Decides who runs each node of a model, and remembers why the earlier backends did not."""

    def __init__(
        self, backends: Sequence[OpenBackend], last_resort: Callable[[], OpenBackend | str]
    ) -> None:
        """`last_resort` opens the backend for unclaimed nodes, or says why there is none."""
        self._backends = backends
        self._last_resort = last_resort
        self._given_back: set[tuple[OpenBackend, Node]] = set()
        self._bodies: dict[Node, Graph | None] = {}
        self.reasons: defaultdict[Node, dict[str, str]] = defaultdict(dict)
        """For each node, the reason of each backend that declined it."""
        self.functions: dict[Node, Node] = {}
        """For a node of a function's body, the model's node that it is a part of."""

    def give_back(self, backend: OpenBackend, nodes: Sequence[Node], reason: str) -> None:
        """Never offer `nodes` to `backend` again."""
        for node in nodes:
            self._given_back.add((backend, node))
            self.reasons[node][str(backend)] = reason

    def assign(self, graph: Graph) -> Assignment:
        assignment = self._assign(graph, MAX_EXPANSION_DEPTH)
        if unclaimed := assignment.unclaimed:
            last = self._last_resort()
            if isinstance(last, OpenBackend):
                self._offer(last, assignment, unclaimed)
            if unclaimed := assignment.unclaimed:
                raise NotImplemented(
                    self._refusal(unclaimed, last if isinstance(last, str) else "")
                )
        return assignment

    def _assign(self, graph: Graph, depth: int) -> Assignment:
        assignment = Assignment(graph)
        for backend in self._backends:
            self._offer(backend, assignment, assignment.unclaimed)
            for node in assignment.unclaimed:
                # A later backend that took the node whole would take its bodies from this one.
                is_last = backend is self._backends[-1]
                if node.operator in CONTROL_FLOW and (is_last or self._wants_part(backend, node)):
                    assignment.groups[node] = Group(None, [node])
        if depth:
            self._expand_functions(assignment, depth - 1)
        return assignment

    def _wants_part(self, backend: OpenBackend, node: Node) -> bool:
        """Whether `backend` would claim any node in the bodies of `node`."""
        for body in node.subgraphs:
            if self._claim(backend, body, body.nodes).groups:
                return True
            if any(self._wants_part(backend, inner) for inner in body.nodes):
                return True
        return False

    def _expand_functions(self, assignment: Assignment, depth: int) -> None:
        """Replace each unclaimed node with its function body, if all of that is claimed."""
        nodes: list[Node] = []
        for node in assignment.graph.nodes:
            body = None if node in assignment.groups else self._body(node, assignment.graph.opsets)
            inner = None if body is None else self._assign(body, depth)
            if inner is None or inner.unclaimed:
                nodes.append(node)
                continue
            nodes += inner.graph.nodes
            assignment.groups.update(inner.groups)
            self.functions.update(dict.fromkeys(inner.graph.nodes, node))
        if tuple(nodes) != assignment.graph.nodes:
            assignment.graph = dataclasses.replace(assignment.graph, nodes=tuple(nodes))

    def _body(self, node: Node, opsets: Mapping[str, int]) -> Graph | None:
        if node not in self._bodies:
            nodes = expand_function(node, opsets)
            inputs = tuple(value for value in node.reads if value.constant is None)
            body = Graph(tuple(nodes or ()), inputs, node.writes, node.name, opsets)
            self._bodies[node] = None if nodes is None else body
        return self._bodies[node]

    def _offer(
        self, backend: OpenBackend, assignment: Assignment, unclaimed: Sequence[Node]
    ) -> None:
        offered = [node for node in unclaimed if (backend, node) not in self._given_back]
        claims = self._claim(backend, assignment.graph, offered)
        remaining = set(offered)
        for nodes in claims.groups:
            group = Group(backend, tuple(nodes))
            for node in group.nodes:
                if node not in remaining:
                    raise EPFail(
                        f"{backend.name} claimed {node} twice, or without being offered it."
                    )
                remaining.remove(node)
                assignment.groups[node] = group
        for node in remaining:
            self.reasons[node][str(backend)] = str(claims.reasons.get(node) or "it gave no reason")

    def _claim(self, backend: OpenBackend, graph: Graph, nodes: Sequence[Node]) -> Claims:
        if not nodes:
            return Claims([])
        with backend.device.calling("choosing its nodes"):
            claims = backend.backend.claim(graph, nodes)
        if not isinstance(claims, Claims):
            raise EPFail(f"{backend.name} returned {claims!r:.80} from claim(), not Claims.")
        backend.on_host.update(claims.on_host)
        return claims

    def _refusal(self, unclaimed: Sequence[Node], missing_last_resort: str) -> str:
        first = unclaimed[0]
        types = ", ".join(str(value.type) for value in first.inputs if value) or "no inputs"
        lines = [f"No provider takes {first}, with {types}."]
        lines += [f"  {name} declined: {reason}" for name, reason in self.reasons[first].items()]
        if missing_last_resort:
            lines.append(f"  {missing_last_resort}")
        if len(unclaimed) > 1:
            operators = ", ".join(sorted({node.operator for node in unclaimed}))
            lines.append(f"In all, {len(unclaimed)} nodes have no provider: {operators}.")
        return "\n".join(lines)
