"""Offers a graph's nodes to each backend, in the caller's order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ortcore._discovery.registry import CPU, REFERENCE
from ortcore._planning.backends import OpenBackend
from ortcore._planning.expansions import Expansions, stranded, substituted
from ortcore._planning.float16_range import RangeAnalysis, lowering_may_overflow
from ortcore._planning.subgraphs import subgraph
from ortcore.errors import EPFail, NotImplemented
from ortcore_providers import Claims, Graph, Node

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

# Expansions use operators that are expanded in turn, but none goes deeper than a few levels.
MAX_EXPANSION_DEPTH = 8
# Withdrawing one expansion can cost a provider another. This many rounds keep planning linear.
_MAX_WITHDRAWALS = 4

_STRANDED = "its lowering would only add a partition and copies"
_MAY_OVERFLOW = "its lowering may overflow float16's range"


@dataclass(eq=False, repr=False)
class Group:
    """Nodes that must stay in one partition. With no backend, a control-flow node for the core."""

    backend: OpenBackend | None
    nodes: Sequence[Node]
    duplicates: Sequence[Node] = ()
    """Nodes that its partition computes too, whichever group they are in."""


@dataclass(eq=False, repr=False)
class Assignment:
    """The group of each node that has been claimed so far."""

    graph: Graph
    """The graph that was offered, with the parts of each expanded node in its place."""
    groups: dict[Node, Group] = field(default_factory=dict)

    @property
    def unclaimed(self) -> list[Node]:
        return [node for node in self.graph.nodes if node not in self.groups]

    @property
    def duplicated(self) -> set[Node]:
        return {node for group in self.groups.values() for node in group.duplicates}

    @property
    def expandable(self) -> list[Node]:
        """The unclaimed nodes, other than those that a group needs as they are."""
        duplicated = self.duplicated
        return [node for node in self.unclaimed if node not in duplicated]


class Assigner:
    """Decides who runs each node of a model, and remembers why the earlier backends did not."""

    def __init__(
        self,
        backends: Sequence[OpenBackend],
        last_resort: Callable[[], OpenBackend | str],
        expansions: Expansions | None = None,
    ) -> None:
        """`last_resort` opens the backend for unclaimed nodes, or says why there is none."""
        self._backends = backends
        self._last_resort = last_resort
        self._given_back: set[tuple[OpenBackend, Node]] = set()
        self.range = RangeAnalysis()
        self.expansions = expansions or Expansions(use_lowerings=True)
        self.obstacles: dict[tuple[OpenBackend, Node], Sequence[Node]] = {}
        """For an expansion that a backend did not take whole, the parts that stood in the way."""
        self.reasons: defaultdict[Node, dict[str, str]] = defaultdict(dict)
        """For each node, the reason of each backend that declined it."""
        self.why_not_lowered: defaultdict[Node, dict[str, str]] = defaultdict(dict)
        """For such a node, why its lowering was not used, if there were no `obstacles`."""

    def give_back(self, backend: OpenBackend, nodes: Sequence[Node], reason: str) -> None:
        """Never offer `nodes` to `backend` again; or only the expansions among them, if any."""
        parts = [node for node in nodes if node in self.expansions.parents]
        for node in parts or nodes:
            self._given_back.add((backend, node))
            self.reasons[node][str(backend)] = reason

    def assign(self, graph: Graph) -> Assignment:
        assignment = self._assign(graph, MAX_EXPANSION_DEPTH)
        if assignment.unclaimed and self._backends:
            self._offer_apart(self._backends[-1], assignment, assignment.graph.nodes)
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
            self._offer_with_expansions(backend, assignment)
            for node in assignment.unclaimed:
                # A later backend that took the node whole would take its bodies from this one.
                is_last = backend is self._backends[-1]
                if node.operator in CONTROL_FLOW and (is_last or self._wants_part(backend, node)):
                    assignment.groups[node] = Group(None, [node])
        if depth:
            self._share_expansions(assignment, depth - 1)
        return assignment

    def _wants_part(self, backend: OpenBackend, node: Node) -> bool:
        """Whether `backend` would claim any node in the bodies of `node`."""
        for body in node.subgraphs:
            trial = Assignment(body)
            self._offer_with_expansions(backend, trial)
            if trial.groups or any(self._wants_part(backend, inner) for inner in body.nodes):
                return True
        return False

    def _offer_with_expansions(self, backend: OpenBackend, assignment: Assignment) -> None:
        """Offer the unclaimed nodes, and then the parts of those that `backend` declines.

        Parts are offered in their place in the graph, since a claim may depend on its neighbours.
        An expansion stays only if the backend takes all of it.
        """
        graph, earlier = assignment.graph, dict(assignment.groups)
        self._offer(backend, assignment, assignment.unclaimed)
        if not self._takes_expansions(backend):
            return

        def offer(parts: Mapping[Node, Sequence[Node]]) -> Assignment:
            trial = Assignment(substituted(graph, parts), dict(earlier))
            self._offer(backend, trial, trial.unclaimed)
            for nodes in parts.values():
                if any(node.subgraphs for node in nodes):
                    self._offer_apart(backend, trial, nodes)
            return trial

        expanded: dict[Node, Sequence[Node]] = {}
        owners: dict[Node, Node] = {}
        trial = assignment
        for _ in range(MAX_EXPANSION_DEPTH):
            if not (found := self._parts_of_declined(backend, trial)):
                break
            for node, parts in found.items():
                owner = owners.get(node, node)
                owners.update(dict.fromkeys(parts, owner))
                expanded.setdefault(owner, [owner])
            expanded = {
                owner: [part for node in nodes for part in found.get(node, (node,))]
                for owner, nodes in expanded.items()
            }
            trial = offer(expanded)

        for _ in range(_MAX_WITHDRAWALS):
            if not (failures := self._to_withdraw(backend, trial, expanded)):
                assignment.graph, assignment.groups = trial.graph, trial.groups
                for part in trial.unclaimed:
                    if part in owners:  # Control flow, whose bodies the backend takes.
                        assignment.groups[part] = Group(None, [part])
                return
            expanded = {node: parts for node, parts in expanded.items() if node not in failures}
            trial = offer(expanded)
        self._offer(backend, Assignment(graph), [n for n in graph.nodes if n not in earlier])

    def _takes_expansions(self, backend: OpenBackend) -> bool:
        is_fallback = backend.name in (CPU, REFERENCE)
        return self.expansions.use_lowerings and backend.backend.lowerings and not is_fallback

    def _parts_of_declined(
        self, backend: OpenBackend, assignment: Assignment
    ) -> dict[Node, Sequence[Node]]:
        found = {}
        for node in assignment.expandable:
            if node.subgraphs or (backend, node) in self._given_back:
                continue
            with backend.device.calling("choosing its nodes"):
                if backend.backend.decline(node) is None:
                    continue  # It can run the node, but left it with its neighbours.
            if backend.checks_range and lowering_may_overflow(node):
                self.why_not_lowered[node][str(backend)] = _MAY_OVERFLOW
            elif parts := self.expansions.preferred(node, assignment.graph.opsets):
                found[node] = parts
            elif isinstance(reason := self.expansions.lowered.get(node), str):
                self.why_not_lowered[node][str(backend)] = f"it is not lowered, since {reason}"
        return found

    def _to_withdraw(
        self, backend: OpenBackend, trial: Assignment, expanded: Mapping[Node, Sequence[Node]]
    ) -> set[Node]:
        """Return the nodes whose expansions `backend` does not take whole, or gains nothing by."""
        for node, parts in expanded.items():
            self.obstacles[backend, node] = self._obstacles_among(backend, trial, parts)
        if not expanded or any(self.obstacles[backend, node] for node in expanded):
            return {node for node in expanded if self.obstacles[backend, node]}
        every_part = {part for parts in expanded.values() for part in parts}
        taken = every_part | {n for n, group in trial.groups.items() if group.backend is backend}
        useless = stranded(trial.graph, taken, every_part, CONTROL_FLOW)
        found = {node for node, parts in expanded.items() if useless.issuperset(parts)}
        for node in found:
            self.why_not_lowered[node][str(backend)] = _STRANDED
        return found

    def _obstacles_among(
        self, backend: OpenBackend, trial: Assignment, nodes: Sequence[Node]
    ) -> list[Node]:
        """Return the nodes that `backend` did not take, with control flow's bodies in its place."""
        left: list[Node] = []
        for node in nodes:
            if node in trial.groups:
                continue
            if node.operator in CONTROL_FLOW and (backend, node) not in self.obstacles:
                inside: list[Node] = []
                for body in map(Assignment, node.subgraphs):
                    self._offer_with_expansions(backend, body)
                    self._offer_apart(backend, body, body.graph.nodes)
                    inside += self._obstacles_among(backend, body, body.graph.nodes)
                self.obstacles[backend, node] = inside
            found = self.obstacles.get((backend, node))
            left += found or ([] if node.operator in CONTROL_FLOW else [node])
        return self.refused(backend, left)

    def refused(self, backend: OpenBackend, declined: Sequence[Node]) -> list[Node]:
        """Leave out the nodes that `backend` declined only for the sake of their neighbours."""
        with backend.device.calling("choosing its nodes"):
            own_reasons = [backend.backend.decline(node) for node in declined]
        pairs = zip(declined, own_reasons, strict=True)
        refused = [node for node, why in pairs if why == self.reasons[node].get(str(backend), "")]
        return refused or list(declined)

    def _offer_apart(
        self, backend: OpenBackend, assignment: Assignment, nodes: Sequence[Node]
    ) -> None:
        """Offer `nodes` as a graph of their own, without control flow.

        A backend leaves views and shape arithmetic with the nodes around them. Where those are
        control flow, which the core runs, it would leave them to nobody.
        """
        plain = [node for node in nodes if node.operator not in CONTROL_FLOW]
        groups = assignment.groups
        if len(plain) == len(nodes) or all(node in groups for node in plain):
            return
        own = [node for node in plain if node not in groups or groups[node].backend is backend]
        apart = Assignment(subgraph(assignment.graph, own))
        self._offer(backend, apart, own)
        for node in apart.groups:  # Its groups could reach around the control flow.
            groups.setdefault(node, Group(backend, [node]))

    def _share_expansions(self, assignment: Assignment, depth: int) -> None:
        """Replace each unclaimed node with its parts, if the backends take those between them."""
        graph, expanded = assignment.graph, {}
        for node in assignment.expandable:
            inner = self._assign_parts(node, self.expansions.lowering(node), graph, depth)
            if inner is None:
                body = self.expansions.function_body(node, graph.opsets)
                inner = self._assign_parts(node, body, graph, depth)
            if inner is not None:
                expanded[node] = inner.graph.nodes
                assignment.groups.update(inner.groups)
        assignment.graph = substituted(graph, expanded)

    def _assign_parts(
        self, node: Node, parts: Sequence[Node] | None, graph: Graph, depth: int
    ) -> Assignment | None:
        if parts is None:
            return None
        inputs = tuple(value for value in node.reads if value.constant is None)
        inner = self._assign(
            Graph(tuple(parts), inputs, node.writes, node.name, graph.opsets), depth
        )
        return None if inner.unclaimed else inner

    def _offer(
        self, backend: OpenBackend, assignment: Assignment, unclaimed: Sequence[Node]
    ) -> None:
        if backend.checks_range:
            for node, reason in self.range.refusals(assignment.graph).items():
                self.give_back(backend, [node], reason)
            for node in unclaimed:  # The parts of a node that nobody takes go to every backend.
                if any(map(lowering_may_overflow, self.expansions.ancestors(node))):
                    self.give_back(backend, [node], "it may overflow float16's range")
        offered = [node for node in unclaimed if (backend, node) not in self._given_back]
        claims = self._claim(backend, assignment.graph, offered)
        remaining = set(offered)
        for nodes in claims.groups:
            duplicates = [each for node in nodes for each in claims.duplicates.get(node, ())]
            group = Group(backend, tuple(nodes), duplicates)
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
            claims = backend.claim(graph, nodes)
        if not isinstance(claims, Claims):
            raise EPFail(f"{backend.name} returned {claims!r:.80} from claim(), not Claims.")
        backend.on_host.update(claims.on_host)
        return claims

    def _refusal(self, unclaimed: Sequence[Node], missing_last_resort: str) -> str:
        first = unclaimed[0]
        types = ", ".join(str(value.type) for value in first.inputs if value) or "no inputs"
        lines = [f"No provider takes {first}, with {types}."]
        for name, reason in self.reasons[first].items():
            lowering = self.why_not_lowered[first].get(name) or self._needs(name, first)
            lines.append(f"  {name} declined: {reason}" + (f", and {lowering}" if lowering else ""))
        if missing_last_resort:
            lines.append(f"  {missing_last_resort}")
        if len(unclaimed) > 1:
            operators = ", ".join(sorted({node.operator for node in unclaimed}))
            lines.append(f"In all, {len(unclaimed)} nodes have no provider: {operators}.")
        return "\n".join(lines)

    def _needs(self, name: str, node: Node) -> str | None:
        """Name the first part of a node's expansion that a backend declined, with its reason."""
        for backend in self._backends:
            if str(backend) == name and (parts := self.obstacles.get((backend, node))):
                return (
                    f"its lowering needs {parts[0].operator} ({self.reasons[parts[0]].get(name)})"
                )
        return None
