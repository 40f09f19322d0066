"""Builds a graph from normalised nodes, giving each output its type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore._loading import control_flow, hints, limits
from ortcore._loading.inference import Inference, Inferred, merge
from ortcore._loading.opsets.schemas import canonical
from ortcore._loading.propagation import propagate
from ortcore.errors import InvalidGraph
from ortcore_providers import Graph, Node, TensorType, Value, ValueType


class Names:
    """Hands out names, none twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Body:
    """A subgraph that is built once the types of its inputs are known."""

    name: str
    inputs: Sequence[str]
    declared: Sequence[ValueType | None]
    fill: Callable[[Builder, Sequence[Value]], Sequence[Value]]
    """Given the inputs, adds the nodes and returns the outputs."""
    output_shapes: Sequence[tuple[int, ...] | None] = ()


@dataclass(eq=False, repr=False, slots=True)
class Builder:
    inference: Inference
    strict: bool = False
    """Whether shapes that do not fit are an error now. In a body they may never be met."""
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
        operator = canonical(domain, op_type)
        attributes = {**operator.defaults, **attributes} if operator else dict(attributes)
        node = Node(op_type, trimmed(inputs), (), attributes, domain, name)
        count = len(trimmed(outputs))
        inferred: Sequence[Inferred]
        if rule := control_flow.RULES.get(node.operator):
            inferred = [(entry, None) for entry in rule(self, node, attributes, count)]
        elif node.operator == "Identity":  # Of any type, where ONNX leaves out sparse and maps.
            inferred = [(node.reads[0].type, self.inference.facts.sizes(node.reads[0]))]
        elif operator:
            inferred = self.inference.standard(node, operator, count or 1, strict=self.strict)
        else:
            control_flow.build_as_declared(self, node, attributes)
            if custom := self.inference.type_rules().get(node.operator):
                inferred = self.inference.custom(node, custom, count)
            else:
                inferred = [(None if value is None else value.type, None) for value in before]
        values = [
            self._output(node, output, inferred[index], before[index] if before else None)
            if output
            else None
            for index, output in enumerate(outputs)
        ]
        if count:
            node = Node(op_type, node.inputs, tuple(values[:count]), attributes, domain, name)
            propagate(node, self.inference.facts)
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

    def _output(self, node: Node, name: str, inferred: Inferred, before: Value | None) -> Value:
        value_type, sizes = inferred
        facts = self.inference.facts
        if name in self.existing:
            return self.existing[name]
        if value_type is None:
            raise InvalidGraph(f"The type of {name!r}, an output of {node}, cannot be inferred.")
        if not isinstance(value_type, TensorType):
            return Value(name, hints.without_shape(value_type))
        if before is not None:
            sizes = sizes or facts.sizes(Value(name, value_type))
            sizes = merge(facts.sizes(Value(name, before.type)), sizes)
        if sizes is None:
            return Value(name, value_type)
        shape = tuple([size if isinstance(size, int) else size.name for size in sizes])
        value = Value(name, TensorType(value_type.element_type, shape))
        facts.known_sizes[value] = sizes
        return value


def trimmed(entries: Sequence[Any]) -> tuple[Any, ...]:
    """Return inputs or outputs without the omitted ones at the end."""
    count = len(entries)
    while count and not entries[count - 1]:
        count -= 1
    return tuple(entries[:count])


def _copier(graph: Graph, copies: dict[Value, Value]) -> Body:
    return Body(
        graph.name,
        [value.name for value in graph.inputs],
        [value.type for value in graph.inputs],
        lambda builder, inputs: builder.copy(graph, inputs, copies),
    )
