"""A node on its way to an older opset, and the table of what changes it.

This mirrors the loader's adapters. A version that only adds types, optional operands, or attributes
whose defaults keep the old meaning needs no conversion, because its schema says enough.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.export import schemas
from ortcore_providers._graph.export.schemas import NEWEST, Inexpressible
from ortcore_providers._graph.graph import Graph, Node, Value
from ortcore_providers._graph.value_types import TensorType

Conversion: TypeAlias = Callable[["Draft"], None]
"""Edits a draft, or calls its `become` or `emit`, or raises `Inexpressible`."""

CONVERSIONS: dict[str, list[tuple[int | None, Conversion]]] = {}
"""By operator: the opset that makes each conversion needless, latest first."""

_Item = TypeVar("_Item")


def conversion(*operators: str, before: int | None = None) -> Callable[[Conversion], Conversion]:
    """Register a conversion for opsets older than `before`, or with None for all of them."""

    def register(function: Conversion) -> Conversion:
        for operator in operators:
            entries = CONVERSIONS.setdefault(operator, [])
            entries.append((before, function))
            entries.sort(key=lambda entry: -(entry[0] or np.inf))
        return function

    return register


@dataclass(eq=False, repr=False, slots=True)
class Converter:
    """Collects the nodes of one graph, converted to `opsets`."""

    graph: Graph
    opsets: Mapping[str, int]
    model_opset: int
    """The default domain's opset in the graph's own model."""
    nodes: list[Node] = field(default_factory=list)

    def convert(self, node: Node) -> None:
        """Append the nodes that do what `node`, of the newest opset, does."""
        opset = self.opsets.get(node.domain, 1)
        newest = schemas.find(node.domain, node.op_type, NEWEST.get(node.domain, 1))
        if conversions := [
            function
            for before, function in CONVERSIONS.get(node.operator, ())
            if before is None or opset < before
        ]:
            attributes = {**(newest.defaults if newest else {}), **node.attributes}
            draft = Draft(self, node, node.op_type, [*node.inputs], [*node.outputs], attributes)
            for function in conversions:
                function(draft)
                if draft.is_replaced:
                    return
            node = draft.finish()
        if newest is not None:
            schema = schemas.find(node.domain, node.op_type, opset)
            if schema is None:
                raise Inexpressible(f"it has no operator {node.op_type}")
            if schema.version != newest.version:
                node = replace(node, attributes=schemas.fitted_attributes(node, schema, newest))
                schemas.check_operands(node, schema, newest)
        self.nodes.append(node)


@dataclass(eq=False, repr=False, slots=True)
class Draft:
    """It starts as a node of the newest opset, with that opset's defaults."""

    converter: Converter
    original: Node
    op_type: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any]
    is_replaced: bool = False

    @property
    def opset(self) -> int:
        return self.converter.opsets[""]

    def predates(self, opset: int) -> bool:
        """Whether the model is older than `opset`, and so uses nothing that came with it."""
        return self.converter.model_opset < opset

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def required(self, index: int) -> Value:
        if (value := self.input(index)) is None:
            raise Inexpressible(f"input {index} is needed")
        return value

    def element_type(self, index: int = 0) -> ElementType:
        if (element_type := self.required(index).element_type) is None:
            raise Inexpressible(f"input {index} must be a tensor")
        return element_type

    def rank(self, index: int = 0) -> int:
        value = self.required(index)
        if value.shape is None:
            raise Inexpressible(f"the rank of {value.name!r} would have to be known")
        return len(value.shape)

    def producer(self, value: Value | None, operator: str) -> Node | None:
        """Return the node that writes `value`, as it was before conversion, if it is that kind."""
        node = self.converter.graph.producer(value)
        return node if node is not None and node.operator == operator else None

    def set_input(self, index: int, value: Value | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def take_constant(self, index: int) -> Array | None:
        """Remove an input, which must be a constant or omitted, and return it flattened."""
        if (value := self.input(index)) is None:
            return None
        if value.constant is None:
            raise Inexpressible(f"{value.name!r} would have to be a constant")
        self.inputs[index] = None
        return value.constant.numpy().ravel()

    def move_to_attribute(self, index: int, name: str) -> None:
        """Turn a constant input, if it is there, into an attribute that is a list."""
        if (array := self.take_constant(index)) is not None:
            self.attributes[name] = tuple(array.tolist())

    def constant(self, data: Any, element_type: ElementType = ElementType.INT64) -> Value:
        return Value.from_numpy(self._name("constant"), np.array(data, element_type.dtype))

    def value(self, element_type: ElementType | None, shape: Any = None) -> Value:
        """Return a new tensor for a node to write."""
        return Value(self._name("value"), TensorType(element_type or self.element_type(), shape))

    def add(
        self, op_type: str, x: Value, *others: Value | None, out: Value | None = None, **given: Any
    ) -> Value:
        """Put a node of the newest opset before this one. Its output is by default of x's type."""
        out = out or self.value(x.element_type)
        name = self._name(op_type)
        self.converter.convert(Node(op_type, (x, *others), (out,), given, name=name))
        return out

    def cast(self, x: Value, to: ElementType) -> Value:
        if x.element_type is to:
            return x
        return self.add("Cast", x, to=int(to), out=self.value(to, x.shape))

    def shape_of(self, x: Value) -> Value:
        return self.add("Shape", x, out=self.value(ElementType.INT64, (None,)))

    def become(self, op_type: str, *inputs: Value | None, **attributes: Any) -> None:
        """Replace this node with one of the newest opset, which has its name and outputs."""
        outputs, name = _trimmed(self.outputs), self.original.name
        self.converter.convert(Node(op_type, inputs, outputs, attributes, name=name))
        self.is_replaced = True

    def emit(self) -> None:
        """Add this node as it stands, as one of the older opset, with no more conversions."""
        self.converter.nodes.append(self.finish())
        self.is_replaced = True

    def finish(self) -> Node:
        inputs, outputs = _trimmed(self.inputs), _trimmed(self.outputs)
        domain, name = self.original.domain, self.original.name
        return Node(self.op_type, inputs, outputs, self.attributes, domain, name)

    def _name(self, role: str) -> str:
        return f"{self.original.name or self.op_type}/{role}"  # The writer makes names unique.


def _trimmed(operands: Iterable[_Item | None]) -> tuple[_Item | None, ...]:
    kept = list(operands)
    while kept and kept[-1] is None:
        kept.pop()
    return tuple(kept)
