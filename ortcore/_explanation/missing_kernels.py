"""Finds the kernels that would keep most of a model on a provider, by planning it with each."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ortcore._discovery.registry import CPU, REFERENCE
from ortcore._explanation.tables import Table
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import CONTROL_FLOW, Assigner
from ortcore._planning.expansions import Expansions
from ortcore._planning.partitions import partition
from ortcore_providers import Graph, Node
from ortcore_providers._for_core import supposing, without_dead_nodes

_MAX_TRIALS = 24  # Each plans the whole model, so only the kernels that most nodes lack are tried.

_Kernels: TypeAlias = frozenset[tuple[str, str]]
"""Pairs of an operator and the element type that it would be run on."""


@dataclass(frozen=True, slots=True)
class MissingKernels:
    """What a provider would gain from one kernel, or from the few that complete a lowering."""

    kernels: tuple[str, ...]
    """Each operator with its element types, such as "Exp (float16, float32)"."""
    lowers: tuple[str, ...]
    """The operators that would then run on the provider as their lowerings."""
    partitions_removed: int
    copies_removed: int
    nodes_gained: int
    """How many more of the model's own nodes the provider would run."""


class _Outcome(NamedTuple):
    partitions: int
    copies: int
    elsewhere: frozenset[Node]
    """The model's nodes that the first provider does not run."""


def missing_kernels(graph: Graph, backends: Sequence[OpenBackend]) -> list[MissingKernels]:
    """Rank what the first of a session's `backends` lacks. Nothing is compiled."""
    if len(backends) < 2 or backends[0].name in (CPU, REFERENCE):
        return []
    expansions = Expansions(use_lowerings=True)
    today = _Trial(backends, expansions, frozenset())
    before = today.plan(graph)
    found = []
    for kernels in today.candidates(n for n in graph.walk() if n in before.elsewhere):
        after = _Trial(backends, expansions, kernels).plan(graph)
        if gained := before.elsewhere - after.elsewhere:
            lowered = {
                node.operator
                for node in gained
                if _kernel_for(node) not in kernels and today.needs(node)
            }
            found.append(
                MissingKernels(
                    _named(kernels),
                    tuple(sorted(lowered)),
                    before.partitions - after.partitions,
                    before.copies - after.copies,
                    len(gained),
                )
            )
    return sorted(found, key=_rank)


def missing_kernel_table(found: Sequence[MissingKernels]) -> Table:
    rows = [
        [
            ", ".join(each.kernels),
            ", ".join(each.lowers),
            *map(str, (-each.partitions_removed, -each.copies_removed, each.nodes_gained)),
        ]
        for each in found
    ]
    return Table("Missing kernels", ["Add", "Which lowers", "Partitions", "Copies", "Nodes"], rows)


def _rank(each: MissingKernels) -> tuple[int, ...]:
    return -each.partitions_removed, -each.copies_removed, -each.nodes_gained, len(each.kernels)


def _kernel_for(node: Node) -> tuple[str, str]:
    data = node.input(1 if node.operator == "Where" else 0) or node.writes[0]
    kind = str(data.element_type or data.type)
    if node.operator == "Cast":
        kind += f" to {node.writes[0].element_type}"
    return node.operator, kind


def _named(kernels: _Kernels) -> tuple[str, ...]:
    types: dict[str, list[str]] = {}
    for operator, kind in sorted(kernels):
        types.setdefault(operator, []).append(kind)
    return tuple(f"{operator} ({', '.join(kinds)})" for operator, kinds in types.items())


class _Trial:
    """Plans a model as if the first backend also had some kernels."""

    def __init__(
        self, backends: Sequence[OpenBackend], expansions: Expansions, kernels: _Kernels
    ) -> None:
        # Planning writes to `on_host`, which the session's own backends still need.
        copies = [copy.copy(backend) for backend in backends]
        for backend in copies:
            backend.on_host = {}
        self._first = copies[0]
        self._first.backend = supposing(self._first.backend, lambda n: _kernel_for(n) in kernels)
        others = [backend for backend in copies if backend.name != REFERENCE]
        self._assigner = Assigner(others, lambda: copies[-1], expansions)

    def plan(self, graph: Graph) -> _Outcome:
        parts = partition(self._assigner.assign(without_dead_nodes(graph)))
        origin = self._assigner.expansions.origin
        homes = dict.fromkeys(graph.inputs, "host")
        count, copies, copied, elsewhere = len(parts), 0, set(), set[Node]()
        for backend, part in parts:
            if backend is None:
                for inner in map(self.plan, part.nodes[0].subgraphs):
                    count, copies = count + inner.partitions, copies + inner.copies
                    elsewhere |= inner.elsewhere
                continue
            if backend is not self._first:
                elsewhere.update(map(origin, part.walk()))
            home = "host" if backend.device.is_host else str(backend)
            copied |= {(value, home) for value in part.inputs if homes.get(value, home) != home}
            homes |= {v: "host" if backend.on_host.get(v.name) else home for v in part.outputs}
        copied |= {(v, "host") for v in graph.outputs if homes.get(v, "host") != "host"}
        return _Outcome(count, copies + len(copied), frozenset(elsewhere))

    def needs(self, node: Node) -> _Kernels:
        """Return the kernels for lack of which the node's lowering was withdrawn."""
        return frozenset(map(_kernel_for, self._assigner.obstacles.get((self._first, node), ())))

    def candidates(self, elsewhere: Iterable[Node]) -> list[_Kernels]:
        """Return each declined operator, what each lowering lacks, and all that they lack."""
        nodes = [node for node in elsewhere if node.operator not in CONTROL_FLOW]
        nodes = self._assigner.refused(self._first, nodes)
        by_operator: dict[str, _Kernels] = {}
        for node in nodes:
            known = by_operator.get(node.operator, frozenset())
            by_operator[node.operator] = known | {_kernel_for(node)}
        counts = Counter(by_operator[node.operator] for node in nodes)
        counts.update(filter(None, map(self.needs, nodes)))
        everything = frozenset[tuple[str, str]]().union(
            *(self.needs(node) or {_kernel_for(node)} for node in nodes)
        )
        commonest = [kernels for kernels, _ in counts.most_common(_MAX_TRIALS)]
        return list(dict.fromkeys(filter(None, [*commonest, everything])))
