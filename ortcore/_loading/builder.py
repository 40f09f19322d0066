"""Builds a graph from normalised nodes, giving each output its type."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore._loading import control_flow, hints, limits
from ortcore._loading.control_flow import Body
from ortcore._loading.inference import Inference, types_from_provider
from ortcore._loading.model import EP_CONTEXT, OUTPUT_TYPES
from ortcore._loading.opsets.schemas import canonical
from ortcore.errors import InvalidGraph
from ortcore_providers import Graph, Node, TensorType, Value, ValueType
from ortcore_providers._for_core import Sizes, trimmed


class Names:
    """Makes names that are unique."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name


@dataclass(eq=False, repr=False)
class Builder:
    """Collects the nodes of one graph or subgraph."""

    inference: Inference
    strict: bool = False
    """Whether shapes that do not fit are an error at load. A body with them may never run."""
    depth: int = 0
    existing: Mapping[str, Value] = field(default_factory=dict)
    """Values to write, by name, in place of new ones."""
    nodes: list[Node] = field(default_factory=list)
    opsets: Mapping[str, int] = field(default_factory=dict)
    """The model's own opsets, which each subgraph records."""

    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        domain: str,
        name: str,
        before: Sequence[Value | None] = (),
    ) -> list[Value | None]:
        """Append a node and return its outputs, one for each name; "" omits one.

        Graph attributes are given as `Body`. `before` are the outputs of the node that this one
        is a copy of, whose shapes still hold.
        """
        schema = canonical(domain, op_type)
        attributes = {**schema.defaults, **attributes} if schema else dict(attributes)
        count = len(trimmed(outputs))
        node = Node(op_type, trimmed(inputs), (None,) * count, attributes, domain, name)
        types: Sequence[ValueType | None]
        shapes: Sequence[Sizes | None] = [None] * count
        if rule := control_flow.RULES.get(node.operator):
            types = rule(self, node, attributes, count)
        elif node.operator == EP_CONTEXT and OUTPUT_TYPES in attributes:
            control_flow.build_as_declared(self, node, attributes)
            types = attributes[OUTPUT_TYPES]
        else:
            control_flow.build_as_declared(self, node, attributes)
            if schema is None and (custom := self.inference.type_rules().get(node.operator)):
                types = types_from_provider(node, custom)
            else:
                if before and schema is None:
                    types = [None if value is None else value.type for value in before]
                else:
                    # Identity takes any type, though its schema leaves out sparse tensors and maps.
                    types = self.inference.types(node, None if op_type == "Identity" else schema)
                shapes = self.inference.shapes(node, strict=self.strict)
        values = [
            self._output(output, types[index], shapes[index], before[index] if before else None)
            if output
            else None
            for index, output in enumerate(outputs)
        ]
        if count:
            node = Node(op_type, node.inputs, tuple(values[:count]), attributes, domain, name)
            self.inference.analysis.follow(node)
            self.nodes.append(node)
        return values

    def build(self, body: Body, types: Sequence[ValueType]) -> Graph:
        """Build a subgraph for inputs of the given types."""
        if self.depth >= limits.MAX_NESTING:
            raise InvalidGraph(f"Subgraphs are nested past the limit of {limits.MAX_NESTING}.")
        inputs = tuple(map(Value, body.inputs, types))
        inner = Builder(self.inference, depth=self.depth + 1, opsets=self.opsets)
        outputs = tuple(body.fill(inner, inputs))
        return Graph(tuple(inner.nodes), inputs, outputs, body.name, self.opsets)

    def rebuild(self, graph: Graph, types: Sequence[ValueType]) -> Graph:
        """Copy a subgraph for inputs whose types say more than its own do."""
        return self.build(_copier(graph, {}), types)

    def copy(
        self, graph: Graph, inputs: Sequence[Value], copies: dict[Value, Value]
    ) -> list[Value]:
        """Append a graph's nodes, reading `inputs`, and return what its outputs have become."""
        copies.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            attributes = {
                key: _copier(value, copies) if isinstance(value, Graph) else value
                for key, value in node.attributes.items()
            }
            reads = [None if value is None else copies.get(value, value) for value in node.inputs]
            names = ["" if value is None else value.name for value in node.outputs]
            new = self.add(
                node.op_type, reads, names, attributes, node.domain, node.name, node.outputs
            )
            copies.update(zip(node.writes, filter(None, new), strict=True))
        return [copies.get(value, value) for value in graph.outputs]

    def _output(
        self, name: str, value_type: ValueType | None, sizes: Sizes | None, before: Value | None
    ) -> Value:
        if name in self.existing:
            return self.existing[name]
        assert value_type is not None, "Only an omitted output has no type."
        if not isinstance(value_type, TensorType):
            return Value(name, hints.without_shape(value_type))
        known = None if before is None else before.shape
        return self.inference.analysis.new_value(name, value_type, sizes, known)


def _copier(graph: Graph, copies: dict[Value, Value]) -> Body:
    return Body(
        graph.name,
        [value.name for value in graph.inputs],
        [value.type for value in graph.inputs],
        lambda builder, inputs: builder.copy(graph, inputs, copies),
    )
