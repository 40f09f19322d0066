"""A graph as onnxruntime, the host, presents it. The C++ library makes these records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ortcore_providers import Tensor


class HostValue(NamedTuple):
    element_type: int = 0
    """ONNX's number for it; 0 unless the value is a dense tensor of a type that we know."""
    shape: tuple[int | str | None, ...] | None = None
    """It may come from the model's file, and so be stale."""
    is_required_input: bool = False
    read: Callable[[], Tensor] | None = None
    """Copies a constant's value. It works only while the graph is being claimed."""


class HostNode(NamedTuple):
    """An omitted input or output has the name ""."""

    name: str
    domain: str
    op_type: str
    inputs: list[str]
    captures: list[str]
    """What its subgraphs read from outside."""
    outputs: list[str]
    attributes: Mapping[str, tuple[str, Any] | None]
    """The name of each one's `AttributeProto` type and its value; None if it cannot be read."""
    provider: str
    """The provider that has already taken it, if any."""

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name or next(filter(None, self.outputs), '')!r}"


class HostGraph(NamedTuple):
    """A model's main graph or a body of its control flow, after the host's basic optimisations."""

    nodes: Sequence[HostNode]
    """In an order that can run. The other modules refer to a node by its index here."""
    values: Mapping[str, HostValue]
    outputs: Sequence[str]
    opsets: Mapping[str, int]
    owners: Sequence[str]
    """For a body, the operators of the nodes that it lies in. For the main graph, nothing."""
