"""All that this side of the bridge needs from ortcore's private modules. No other imports them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ortcore import SessionManager
from ortcore._api.session.options import Request
from ortcore._api.session.selection import resolve
from ortcore._api.warning import warn
from ortcore._discovery.registry import Registry
from ortcore._execution.context import Destination, RunSettings
from ortcore._execution.executor import Executor
from ortcore._execution.results import conforms, describe_data, describe_type
from ortcore._lifetimes import on_collection
from ortcore._loading import Model, ModelMetadata
from ortcore._loading.builder import Builder, Names
from ortcore._loading.functions import Functions
from ortcore._loading.inference import Inference
from ortcore._loading.parsing.graphs import Parser, canonical_domain
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore._loading.parsing.tensors import Tensors
from ortcore._loading.reader import Reader, Scope
from ortcore._memory.copies import copy_buffer
from ortcore._memory.device import DeviceState, Memory
from ortcore._memory.pending_work import PendingWork
from ortcore._memory.weights import PLACING_WEIGHTS, WeightPlacer
from ortcore._planning.aliases import find_aliases
from ortcore._planning.backends import OpenBackend
from ortcore._planning.claims import MAX_EXPANSION_DEPTH, Assigner, Assignment, Group
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.compiling import CompileSettings
from ortcore._planning.partitions import partition
from ortcore._planning.plan import Plan
from ortcore._planning.planner import Planner
from ortcore._simplify import simplify
from ortcore_onnxruntime._outbound.host_graph import HostNode
from ortcore_providers import Constant, Graph, Node, Tensor, TypeRule, Value
from ortcore_providers._for_core import ProvisionalShape, overlap

__all__ = [
    "Destination",
    "DeviceState",
    "Executor",
    "Memory",
    "ProvisionalShape",
    "Registry",
    "RunSettings",
    "conforms",
    "describe_data",
    "describe_type",
    "find_aliases",
    "on_collection",
    "overlap",
    "warn",
]

_NO_METADATA = ModelMetadata("", "", "", "", "", "", 0, {})


def default_registry() -> Registry:
    return SessionManager.default()._registry


def copy_tensor(host: DeviceState, source: Tensor, target: Tensor) -> None:
    """Copy between any two memories, and wait for it."""
    with PendingWork(host) as work:
        copy_buffer(source.buffer, target.buffer, work)


def merge_groups(graph: Graph, taken: Sequence[Sequence[Node]]) -> list[Graph]:
    """Merge groups of nodes into few partitions that no path leaves and returns to."""
    ours = cast(OpenBackend, "The provider")  # The partitioner only compares and prints it.
    assignment = Assignment(graph, {node: Group(None, [node]) for node in graph.nodes})
    for nodes in taken:
        assignment.groups.update(dict.fromkeys(nodes, Group(ours, nodes)))
    return [part.graph for part in partition(assignment) if part.backend is ours]


class NodeReader:
    """The loader, one node at a time: it checks, converts to our opset and infers types."""

    def __init__(
        self,
        opsets: Mapping[str, int],
        names: Sequence[str],
        type_rules: Callable[[], Mapping[str, TypeRule]],
    ) -> None:
        """`names` are those of the values that the nodes read and write."""
        self.opsets = {canonical_domain(domain): version for domain, version in opsets.items()}
        self._scope = Scope(self.opsets, reserved={name: name for name in names})
        self._builder = Builder(Inference(type_rules), opsets=self.opsets)
        self._reader = Reader(Functions((), Parser(Tensors())), Names(names))

    def read(self, node: HostNode, values: dict[str, Value]) -> list[Node]:
        """Return what `node` becomes. Its inputs are in `values`, and its outputs are added."""
        attributes = {name: attribute(*entry) for name, entry in node.attributes.items() if entry}
        domain = canonical_domain(node.domain)
        raw = RawNode(
            node.op_type, domain, "", node.name, node.inputs, node.outputs, attributes, []
        )
        self._scope.values = {name: values[name] for name in node.inputs if name}
        self._builder.nodes = []
        outputs = self._reader.read_node(raw, self._scope, self._builder)
        values.update({n: v for n, v in zip(node.outputs, outputs, strict=False) if n and v})
        return self._builder.nodes


def attribute(kind: str, value: Any) -> Attribute:
    if isinstance(tensor := value, Tensor):
        value = Constant(tensor.element_type, tensor.shape, lambda: tensor)
    return Attribute(kind, value)


class Refused(Exception):
    """The provider declines some nodes of a group."""

    def __init__(self, reasons: Mapping[Node, str]) -> None:
        self.reasons = reasons


class _SoleAssigner(Assigner):
    """Offers nodes to one backend, with nothing to fall back on."""

    def __init__(self, backend: OpenBackend) -> None:
        super().__init__([backend], str)

    def offer(self, graph: Graph) -> tuple[Assignment, dict[Node, str]]:
        assignment = self._assign(graph, MAX_EXPANSION_DEPTH)
        return assignment, {
            node: "; ".join(self.reasons[node].values()) for node in assignment.unclaimed
        }

    def assign(self, graph: Graph) -> Assignment:
        assignment, reasons = self.offer(graph)
        if reasons:
            raise Refused(reasons)
        return assignment


class OpenDevice:
    """One backend, which all of a host session's groups share. It closes with the last of them."""

    def __init__(
        self, registry: Registry, provider: str, options: Mapping[str, str], description: str
    ) -> None:
        self.session = CompiledSession(registry, description, pool_host=True)
        self.backend = self.session.open(resolve(registry, Request(provider, options)))

    def claim(self, graph: Graph) -> tuple[list[list[Node]], dict[Node, str]]:
        """Return the groups of nodes that the provider takes, and its reasons for the others."""
        assigner = _SoleAssigner(self.backend)
        assignment, reasons = assigner.offer(graph)
        groups = dict.fromkeys(assignment.groups.values())
        return [list(map(assigner.expansions.origin, group.nodes)) for group in groups], reasons

    def compile(self, graph: Graph, threads: int, config: Mapping[str, str]) -> CompiledGroup:
        """Simplify and plan a graph, and place its weights, or raise `Refused`."""
        graph = simplify(Model(graph, (), {}, _NO_METADATA, lambda: None)).graph
        inputs = tuple(v for v in graph.inputs if graph.consumers(v) or graph.is_output(v))
        settings, host = CompileSettings(threads, True, config), self.session.host
        with PLACING_WEIGHTS, WeightPlacer(host) as placer:
            planner = Planner(_SoleAssigner(self.backend), settings, host, placer)
            return CompiledGroup(self, planner.plan(dataclasses.replace(graph, inputs=inputs), {}))


class CompiledGroup:
    """One group's plan. It has the members of `CompiledSession` that an `Executor` uses."""

    overridable: frozenset[Value] = frozenset()

    def __init__(self, device: OpenDevice, plan: Plan) -> None:
        self.plan = plan
        self.host = device.session.host
        self.backends = [device.backend]
        self._session = device.session

    def executor(self, order: Sequence[int], names: Sequence[str]) -> Executor:
        """Return an executor whose outputs are the plan's at `order`, under the given names."""
        plan = self.plan
        graph = dataclasses.replace(plan.graph, outputs=tuple(plan.graph.outputs[i] for i in order))
        outputs = tuple(plan.outputs[index] for index in order)
        self.plan = dataclasses.replace(plan, graph=graph, outputs=outputs)
        return Executor(cast(CompiledSession, self), names)

    def discard(self) -> None:
        """Close the group's programs."""
        for step in self.plan.program_steps():
            with step.backend.device.calling("closing a program"):
                step.backend.close_program(step.program)

    def close(self) -> None:
        """Close the backend too, unless another group has programs. At exit, one may be running."""
        own = {step.program for step in self.plan.program_steps()}
        if own.issuperset(self.backends[0].programs) or self.backends[0].device.fault:
            self._session.close()
        else:
            self.discard()
