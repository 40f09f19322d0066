"""Finds the first part of a model that a provider gets wrong, and minimises that part."""

from __future__ import annotations

import bisect
import copy
import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ortcore._tools.diff.trials import Outcome, Trials
from ortcore_providers import Graph, Node
from ortcore_providers._for_core import RANDOM_OPERATORS, without_dead_nodes

# Two runs' rounding errors differ by chance, so one explains another that is this much larger.
ROUNDING_SPREAD = 10
# A real fused group is smaller than this. A longer part is not worth trying without each node.
_MAX_SINGLE_DROPS = 64


class Verdict(enum.StrEnum):
    WRONG_KERNEL = "wrong kernel"
    WRONG_GROUP = "wrong group"
    """Each node is right alone, but together they are not: a fusion, or memory that they share."""
    STALE_STATE = "stale state"
    """A new session gets the part right, but one that has run before does not."""
    ROUNDING = "rounding"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    part: Graph
    """The smallest part found that shows it, when given the trusted inputs."""
    outcome: Outcome

    @property
    def is_fault(self) -> bool:
        return self.verdict is not Verdict.ROUNDING


class Search:
    """Compares nodes one at a time, and then in ranges, to find a wrong kernel or fusion."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        live = without_dead_nodes(trials.graph).nodes
        self.nodes = [
            node
            for node in live
            if not any(
                inner.operator in RANDOM_OPERATORS for inner in Graph((node,), (), ()).walk()
            )
        ]
        """The nodes to compare.

        Random nodes are left out, as are those with a number that the suspect cannot hold. Their
        readers get the trusted result.
        """
        self.has_random_nodes = len(self.nodes) < len(live)
        self.nodes = list(filter(trials.can_hold, self.nodes))

    def run(self, advance: Callable[[], None]) -> Finding | None:
        """Return the first fault; failing that, the first departure that rounding explains.

        `advance` is called as each node is tried alone.
        """
        finding = self._search(advance)
        if finding and finding.is_fault and self._trials.earlier is not None:
            fresh = copy.copy(self._trials)
            fresh.earlier = None
            if not fresh.try_suspect(finding.part).departs:
                return replace(finding, verdict=Verdict.STALE_STATE)
        return finding

    def _search(self, advance: Callable[[], None]) -> Finding | None:
        kernel = self._first_wrong_kernel(advance)
        end = len(self.nodes) if kernel is None else self.nodes.index(kernel.part.nodes[0])
        rounding, start = None, 0
        while (stop := self._first_departure(start, end)) is not None:
            part, outcome = self._shrink(self.nodes[start:stop])
            if not self._is_rounding(part, outcome):
                return Finding(Verdict.WRONG_GROUP, part, outcome)
            rounding, start = rounding or Finding(Verdict.ROUNDING, part, outcome), stop
        return kernel or rounding

    def _first_wrong_kernel(self, advance: Callable[[], None]) -> Finding | None:
        for node in self.nodes:
            part = self._trials.part([node])
            outcome = self._trials.try_suspect(part)
            advance()
            if outcome.departs and not self._is_rounding(part, outcome):
                return Finding(Verdict.WRONG_KERNEL, part, outcome)
        return None

    def _is_rounding(self, part: Graph, outcome: Outcome) -> bool:
        excess = outcome.distance.excess
        if len(part.nodes) == 1 and math.isinf(excess):
            return False
        return self._trials.rounding(part) * ROUNDING_SPREAD >= excess

    def _departs(self, nodes: Sequence[Node]) -> bool:
        return bool(nodes) and self._trials.try_suspect(self._trials.part(nodes)).departs

    def _first_departure(self, start: int, end: int) -> int | None:
        """Return the end of the shortest range of nodes from `start` that differs, if any does.

        A range outputs only what later nodes read, so the provider can still fuse inside it.
        """
        if not self._departs(self.nodes[start:end]):
            return None
        stops = range(start + 1, end)
        shorter = bisect.bisect(
            stops, False, key=lambda stop: self._departs(self.nodes[start:stop])
        )
        return start + 1 + shorter

    def _shrink(self, nodes: list[Node]) -> tuple[Graph, Outcome]:
        trials = self._trials
        best = trials.part(nodes)
        outcome = trials.try_suspect(best)
        value = outcome.value

        def keeps_departing(kept: Sequence[Node]) -> bool:
            nonlocal best, outcome
            part = trials.part(without_dead_nodes(trials.part(kept, [value])).nodes, [value])
            if not part.nodes or not (tried := trials.try_suspect(part)).departs:
                return False
            best, outcome = part, tried
            return True

        # Drop nodes from the front, in ever smaller strides.
        keeps_departing(nodes)
        stride = len(best.nodes) // 2
        while stride:
            if not keeps_departing(best.nodes[stride:]):
                stride //= 2
        for node in best.nodes[:_MAX_SINGLE_DROPS]:
            if node in best.nodes:
                keeps_departing([each for each in best.nodes if each is not node])
        return best, outcome
