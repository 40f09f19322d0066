"""A model as its file has it: values are names, and nothing is typed or normalised yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ortcore_providers import Constant, ValueType


class Attribute(NamedTuple):
    kind: str
    """The name of an `onnx.AttributeProto` type, such as "INTS"."""
    value: Any
    """As in `Node.attributes`, but a graph is a `RawGraph`; or a `Reference`."""


class Reference:
    """Stands for an attribute of the enclosing function."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(eq=False, repr=False)
class RawNode:
    """An omitted input or output has the name ""."""

    op_type: str
    domain: str
    overload: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Attribute]
    graphs: list[RawGraph]

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def __str__(self) -> str:
        if self.name or not self.outputs:
            return f"{self.operator} node {self.name!r}"
        return f"{self.operator} node with output {self.outputs[0]!r}"


@dataclass(eq=False, repr=False)
class RawGraph:
    """The main graph, a subgraph or a function's body, with its nodes in an order that can run."""

    name: str
    inputs: list[str]
    input_types: list[ValueType | None]
    initializers: dict[str, Constant]
    nodes: list[RawNode]
    outputs: list[str]
    free: list[str]
    """The names that it reads but does not define."""
    output_shapes: Sequence[tuple[int, ...] | None] = ()
    """As declared, and so not to be trusted. An unknown size is 0."""


@dataclass(eq=False, repr=False)
class Function:
    """A function that the model defines."""

    body: RawGraph
    defaults: dict[str, Attribute]
    opsets: dict[str, int]
