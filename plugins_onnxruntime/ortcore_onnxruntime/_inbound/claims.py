"""Finding out which nodes one of onnxruntime's providers takes.

onnxruntime has no call for that question, so it is given trial models. Small ones of one node show
whether it can run a node at all. One of all the remaining nodes then shows where it puts each.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ortcore_onnxruntime._inbound.export import start
from ortcore_onnxruntime._inbound.program import is_transferable
from ortcore_onnxruntime._inbound.runtime import CPU, Target, call
from ortcore_providers import Constant, Declined, Graph, Node, OrtError, Value

_MAX_INLINE_ELEMENTS = 64  # Enough for axes, shapes and bounds, which some opsets need constant.
_TAG = re.compile(r"<(\d+)>")


class Prober:
    """Asks onnxruntime about nodes, and remembers the answers for one session."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._faults: dict[Hashable, Declined | None] = {}
        self._placements: dict[tuple[Node, ...], dict[Node, Declined]] = {}

    def refusals(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, Declined]:
        """Return a reason for each of `nodes` that the provider does not take."""
        reasons = {node: fault for node in nodes if (fault := self._fault(graph, node))}
        runnable = tuple(node for node in nodes if node not in reasons)
        if self._target.provider == CPU or not runnable:
            return reasons
        if runnable not in self._placements:
            self._placements[runnable] = self._left_to_cpu(graph, runnable)
        return reasons | self._placements[runnable]

    def _fault(self, graph: Graph, node: Node) -> Declined | None:
        if (kind := _kind(node)) not in self._faults:
            self._faults[kind] = self._try_alone(graph, node)
        return self._faults[kind]

    def _try_alone(self, graph: Graph, node: Node) -> Declined | None:
        if not is_transferable([value for value in node.reads if not value.constant], node.writes):
            types = ", ".join(dict.fromkeys(str(value.type) for value in node.reads + node.writes))
            return f"onnxruntime's Python API cannot pass its types: {types}"
        trial = _alone(graph, node)
        # The CPU is tried first because other providers may take seconds to compile a model.
        on_cpu = Target(operator_libraries=self._target.operator_libraries)
        fault = _start_fault(on_cpu, trial)
        if fault and self._target.provider != CPU:
            fault = _start_fault(self._target, trial)
        # The trial's node stands for all of its kind, so its own name would mislead.
        return fault and fault.replace(" with name ''", "")

    def _left_to_cpu(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, Declined]:
        """Return a reason for each node that onnxruntime runs, even in part, on its CPU instead."""
        try:
            assignment = call("load the model", _assignment, self._target, _tagged(graph, nodes))
        except OrtError as error:
            return dict.fromkeys(nodes, str(error))
        on_provider: set[int] = set()
        on_cpu: set[int | None] = set()
        for provider, name in assignment:
            tag = _TAG.search(name)
            if provider == CPU:
                on_cpu.add(int(tag[1]) if tag else None)
            elif tag:
                on_provider.add(int(tag[1]))
        # A node that is not listed was removed, or expanded into nodes that have lost its tag.
        return {
            node: f"{self._target} leaves it to the CPU"
            for index, node in enumerate(nodes)
            if index in on_cpu or (index not in on_provider and (None in on_cpu or not on_provider))
        }


def _start_fault(target: Target, graph: Graph) -> Declined | None:
    try:
        call("run it", lambda: start(target, graph, target.settings(optimize=False)))
    except OrtError as error:
        return str(error)
    return None


def _assignment(target: Target, graph: Graph) -> list[tuple[str, str]]:
    """Return the provider and the name of each node in a session of `graph`."""
    settings = target.settings(optimize=False)
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = start(target, graph, settings).session
    return [
        (part.ep_name, node.name)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]


def _kind(node: Node) -> Hashable:
    """Return a key that is equal for nodes that onnxruntime treats alike."""
    attributes = tuple(node.attributes.items())
    if not all(isinstance(value, Hashable) for _, value in attributes):
        return node
    operands = tuple(
        value and (str(value.type), value.shape and len(value.shape), _is_inline(value.constant))
        for value in (*node.inputs, None, *node.outputs)
    )
    return node.operator, attributes, operands


def _is_inline(constant: Constant | None) -> bool:
    return constant is not None and constant.size <= _MAX_INLINE_ELEMENTS


def _alone(graph: Graph, node: Node) -> Graph:
    """Return a graph of one node, with inputs in place of its weights."""
    inputs = tuple(
        Value(value.name, value.type)
        if value and value.constant and not _is_inline(value.constant)
        else value
        for value in node.inputs
    )
    node = replace(node, inputs=inputs, name="")
    reads = tuple(value for value in node.reads if value.constant is None)
    return Graph((node,), reads, node.writes, opsets=graph.opsets)


def _tagged(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """Return a graph of `nodes`, each named for its position, with their real weights.

    They stay connected, since a provider may take a pattern whose nodes it would not take alone.
    """
    inside = set(nodes)
    reads = dict.fromkeys(value for node in nodes for value in node.reads)
    inputs = [v for v in reads if v.constant is None and graph.producer(v) not in inside]
    outputs = [
        value
        for node in nodes
        for value in node.writes
        if graph.is_output(value) or not inside.issuperset(graph.consumers(value))
    ]
    renamed = [_renamed(node, f"<{index}>") for index, node in enumerate(nodes)]
    return Graph(
        tuple(renamed), tuple(inputs), tuple(outputs or nodes[-1].writes), "", graph.opsets
    )


def _renamed(node: Node, name: str) -> Node:
    bodies = {
        key: replace(body, nodes=tuple(_renamed(inner, name) for inner in body.nodes))
        for key, body in node.attributes.items()
        if isinstance(body, Graph)
    }
    return replace(node, name=name, attributes={**node.attributes, **bodies})
