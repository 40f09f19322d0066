"""Turns the host's nodes into ortcore's, and remembers which came from which."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ortcore.errors import OrtError
from ortcore_onnxruntime._outbound.core import NodeReader
from ortcore_onnxruntime._outbound.host_graph import HostGraph, HostNode, HostValue
from ortcore_providers import Constant, ElementType, Graph, Node, TensorType, TypeRule, Value

# Smaller constants are sizes, axes and scalars, which every pass reads again.
_RETAINED_NBYTES = 1024


class Conversion:
    """Some of a host graph's nodes, in ortcore's form. What they read from the rest is an input."""

    def __init__(
        self,
        host: HostGraph,
        indices: Iterable[int],
        type_rules: Callable[[], Mapping[str, TypeRule]],
        known: Mapping[str, Value],
    ) -> None:
        """`known` has the values of an earlier conversion, whose types the inputs take."""
        self.values: dict[str, Value] = {}
        """By the host's names for them."""
        self.refusals: dict[int, str] = {}
        """Why each node that could not be converted was left out."""
        self._host = host
        self._known = known
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._origins: dict[str, int] = {}
        nodes = {index: host.nodes[index] for index in indices}
        names = [name for node in nodes.values() for name in (*node.inputs, *node.outputs)]
        self._reader = NodeReader(host.opsets, names, type_rules)
        for index, node in nodes.items():
            if refusal := self._add(index, node):
                self.refusals[index] = refusal

    def graph(self, outputs: Iterable[str]) -> Graph:
        results = tuple(self.values[name] for name in outputs)
        return Graph(tuple(self._nodes), tuple(self._inputs), results, "", self._reader.opsets)

    def origin(self, node: Node) -> int | None:
        """Return the index of the host's node that `node` came from. Simplifying keeps names."""
        return self._origins.get(node.name)

    def _add(self, index: int, node: HostNode) -> str | None:
        if node.provider:
            return f"{node.provider} has taken it"
        if "SequenceMap" in self._host.owners:
            return "onnxruntime inlines SequenceMap, which it cannot do with fused nodes inside"
        if node.op_type in ("If", "Loop", "Scan"):
            return "onnxruntime runs control flow, and offers the nodes of its bodies"
        if unread := [name for name, entry in node.attributes.items() if entry is None]:
            return f"onnxruntime does not show its attribute {unread[0]!r}"
        for name in node.inputs:
            if name and name not in self.values:
                if not self._host.values[name].element_type:
                    return f"{name!r} comes from onnxruntime, and is not a tensor of a known type"
                self.values[name] = value = self._outer_value(name, self._host.values[name])
                if value.constant is None:
                    self._inputs.append(value)
        try:
            nodes = self._reader.read(node, self.values)
        except OrtError as error:
            return str(error)
        self._nodes += nodes
        self._origins.update({each.name: index for each in nodes})
        return None

    def _outer_value(self, name: str, given: HostValue) -> Value:
        if known := self._known.get(name):
            return known if given.read else Value(name, known.type)
        element_type = ElementType(given.element_type)
        if given.read is None:
            return Value(name, TensorType(element_type, self._certain_shape(given)))
        shape = tuple(size for size in given.shape or () if isinstance(size, int))
        if shape == given.shape:
            constant = Constant(element_type, shape, given.read)
        else:  # The file also declares it, with less than its whole shape.
            constant = Constant(element_type, given.read().shape, given.read)
        if constant.nbytes <= _RETAINED_NBYTES:
            constant.retain()
        return Value(name, TensorType(element_type, constant.shape), constant)

    def _certain_shape(self, given: HostValue) -> tuple[int | str | None, ...] | None:
        """onnxruntime checks the sizes of a model's inputs. Of other values, only the rank is kept.

        It lets a tensor of any rank through where a scalar is declared.
        """
        if not given.shape:
            return None
        if given.is_required_input and not self._host.owners:
            return given.shape
        return (None,) * len(given.shape)
