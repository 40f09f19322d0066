"""Claims QDQ groups whole, and finds them again in a partition."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ortcore_providers._contract.roles import Claims, Declined
from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Graph, Node, Value
from ortcore_providers._passes.matching import DEQUANTIZE, QUANTIZE
from ortcore_providers._passes.qdq import QdqGroup, Quantized

_NO_GROUP = "it is not in a QDQ group"


def claim_qdq_groups(
    graph: Graph,
    nodes: Sequence[Node],
    decline_group: Callable[[QdqGroup], Declined | None],
    decline_node: Callable[[Node], Declined | None] | None = None,
) -> Claims:
    """Implement `Backend.claim` for a device that runs whole QDQ groups.

    Each partition gets the DequantizeLinear nodes of its groups, even those that also feed another
    partition or an output of the model. So only quantised tensors cross its edge, and weights,
    scales and zero points are constants in it.

    Args:
        graph: As given to `claim`.
        nodes: As given to `claim`.
        decline_group: Returns why the device cannot run a group, or None if it can.
        decline_node: The same for a node outside those groups. By default all are declined.
    """
    offered = set(nodes)
    groups: list[list[Node]] = []
    duplicates: dict[Node, list[Node]] = {}
    reasons: dict[Node, Declined] = {}
    first_readers: dict[Node, list[Node]] = {}
    for group in _whole_groups(graph):
        if not offered.issuperset(group.nodes):
            continue
        if (reason := decline_group(group)) is not None:
            reasons.update(dict.fromkeys([*_conversions(group, graph), *group.nodes], reason))
            continue
        groups.append(list(group.nodes))
        duplicates[group.node] = _conversions(group, graph)
        for node in duplicates[group.node]:
            first_readers.setdefault(node, groups[-1])

    # No other provider is needed for a conversion that only these groups read.
    private = _only_read_by(graph, duplicates)
    for node in reversed(nodes):
        if node in private:
            first_readers[node].insert(0, node)

    claimed = {node for members in groups for node in members}
    declined = {}
    for node in nodes:
        if node in claimed:
            continue
        if (reason := decline_node(node) if decline_node else _NO_GROUP) is None:
            groups.append([node])
        elif node in first_readers:
            declined[node] = "its groups have a duplicate of it, and it has other readers"
        else:
            declined[node] = reasons.get(node, reason)
    return Claims(groups, declined, duplicates=duplicates)


def group_qdq_nodes(
    partition: Graph, decline_group: Callable[[QdqGroup], Declined | None]
) -> list[QdqGroup | Node]:
    """Return what a partition has to run, in order: its QDQ groups, and any nodes outside them.

    Call it in `compile`, with the `decline_group` that `claim_qdq_groups` was given. A
    DequantizeLinear is listed by itself only if something other than a group needs its result.
    """
    groups = {g.node: g for g in _whole_groups(partition) if decline_group(g) is None}
    conversions = {node: _conversions(group, partition) for node, group in groups.items()}
    absorbed = _only_read_by(partition, conversions)
    absorbed.update(node for group in groups.values() for node in group.nodes[1:])
    return [groups.get(node, node) for node in partition.nodes if node not in absorbed]


@dataclasses.dataclass(frozen=True)
class _Connections:
    graph: Graph

    def producer(self, value: Value | None, *operators: str) -> Node | None:
        node = self.graph.producer(value)
        return node if node is None or not operators or node.operator in operators else None

    def readers(self, value: Value | None) -> int:
        return len(self.graph.consumers(value)) + self.graph.is_output(value) if value else 0


def _whole_groups(graph: Graph) -> list[QdqGroup]:
    """Return the groups whose float operands are all dequantised or constant, in order."""
    connections, found = _Connections(graph), {}
    for last in graph.nodes:
        group = QdqGroup.ending_at(last, connections) if last.operator in QUANTIZE else None
        if group and group.activation and group.node.operator in DEQUANTIZE:
            # The activation is all that lies between the conversions, so it is the operator.
            alone = QdqGroup.around(group.activation, connections)
            group = dataclasses.replace(alone, output=group.output)
        if group is None or group.node.subgraphs or not any(group.inputs):
            continue
        pairs = zip(group.node.inputs, group.inputs, strict=True)
        if all(x or not value or value.constant or not _is_float(value) for value, x in pairs):
            inputs = tuple(x and _with_constant_values(x, graph) for x in group.inputs)
            found[group.node] = dataclasses.replace(group, inputs=inputs)
    return [found[node] for node in graph.nodes if node in found]


def _is_float(value: Value) -> bool:
    return "float" in str(value.type) or "double" in str(value.type)


def _with_constant_values(x: Quantized, graph: Graph) -> Quantized:
    """Quantise a weight that the model stores in floats, as quantisation-aware training does."""
    source = Quantized.of(_Connections(graph).producer(x.values, *QUANTIZE))
    weight = source and source.node.inputs[0]
    if not source or not weight or not weight.constant or not source.is_bytes(source.axis):
        return x
    element_type, shape = source.values.element_type, weight.constant.shape
    assert element_type is not None
    limits = np.iinfo(element_type.dtype)
    per_axis = [-1 if axis == source.axis else 1 for axis in range(len(shape))]

    def quantize(real: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = np.rint(real / scale.reshape(per_axis))
        steps = steps if zero is None else steps + zero.reshape(per_axis)
        return np.asarray(np.clip(steps, limits.min, limits.max))

    sources = [value for value in (weight, source.scale, source.zero) if value]
    constant = DerivedConstant(element_type, shape, quantize, sources)
    return dataclasses.replace(x, values=constant.named(x.values.name))


def _conversions(group: QdqGroup, graph: Graph) -> list[Node]:
    """Return a group's DequantizeLinear nodes, and the QuantizeLinear of any float weight."""
    nodes: list[Node | None] = []
    for x in filter(None, group.inputs):
        nodes += [graph.producer(x.node.inputs[0]) if x.values.constant else None, x.node]
    return list(dict.fromkeys(filter(None, nodes)))


def _only_read_by(graph: Graph, conversions: dict[Node, list[Node]]) -> set[Node]:
    """Return the conversions that nothing needs but the operators which they are listed for."""
    candidates = {node for nodes in conversions.values() for node in nodes}
    private: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in candidates and not graph.is_output(node.writes[0]):
            readers = graph.consumers(node.writes[0])
            if all(each in private or node in conversions.get(each, ()) for each in readers):
                private.add(node)
    return private
