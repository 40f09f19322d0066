"""Reports which provider runs which nodes, in onnxruntime's form and in the log."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from ortcore._api.session.logs import Log
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.plan import ControlStep, Plan, ProgramStep
from ortcore_providers import Node
from ortcore_providers._for_core import publish

CORE = "core"


@dataclass(frozen=True, slots=True)
class OrtEpAssignedNode:
    """A node of an `OrtEpAssignedSubgraph`."""

    name: str
    """The node's name."""
    domain: str
    """Its operator's domain, which is empty for ONNX's own."""
    op_type: str
    """Its operator."""


@dataclass(frozen=True, slots=True)
class OrtEpAssignedSubgraph:
    """One partition, from `InferenceSession.get_provider_graph_assignment_info`."""

    ep_name: str
    """Its provider, or "core" for an If, Loop or Scan that no provider took."""
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        """Return its nodes, including those in their bodies."""
        return list(self._nodes)


def assigned_subgraphs(root: Plan) -> list[OrtEpAssignedSubgraph]:
    subgraphs = []
    for plan in root.walk():
        for step in plan.steps:
            if isinstance(step, ProgramStep):
                subgraphs.append(_subgraph(step.backend.name, step.partition.walk()))
            elif isinstance(step, ControlStep):
                subgraphs.append(_subgraph(CORE, [step.node]))
    return subgraphs


def log_assignment(log: Log, compiled: CompiledSession, subject: str, elapsed_ns: int) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for subgraph in assigned_subgraphs(compiled.plan):
        counts[subgraph.ep_name] += len(subgraph.get_nodes())
    shares = ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"
    log.write(logging.INFO, f"Created {subject} in {elapsed_ns / 1e6:.1f} ms. Nodes: {shares}.")
    for step in compiled.plan.program_steps():
        log.write(logging.DEBUG, f"{step.backend} runs {step}.")
        for node in step.partition.nodes if log.verbosity > 0 else ():
            reasons = compiled.reasons.get(node, {})
            declines = "".join(f"; {name} declined: {why}" for name, why in reasons.items())
            log.write(logging.DEBUG, f"{node} is on {step.backend}{declines}.")


def _subgraph(ep_name: str, nodes: Iterable[Node]) -> OrtEpAssignedSubgraph:
    described = tuple(OrtEpAssignedNode(node.name, node.domain, node.op_type) for node in nodes)
    return OrtEpAssignedSubgraph(ep_name, described)


publish("ortcore", [OrtEpAssignedNode, OrtEpAssignedSubgraph])
