"""The immutable view of a model that providers see.

Default-domain nodes always follow `OPSET`, whatever the file's version, and attributes with a
default are filled in. There are no `Constant` nodes: a constant is a `Value` that has `.constant`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.value_types import Dimension, SparseType, TensorType, ValueType

OPSET = 29
"""The version of ONNX's default domain that every `Node` follows, whatever the model imports."""
ML_OPSET = 5

_Result = TypeVar("_Result")


class cached_property(Generic[_Result]):
    """A cached property without a lock.

    On Python 3.11, `functools.cached_property` takes one, which is slow and which a forked child
    may find held.
    """

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        # Going through `__dict__` would make one, which slows every later use of the instance.
        object.__setattr__(instance, self._compute.__name__, value := self._compute(instance))
        return value


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An edge of the graph. Values compare by identity; a model's names are also unique."""

    name: str
    """The value's name in the model."""
    type: ValueType
    """Its type, in which the element type is certain and the shape is a hint."""
    constant: Constant | None = None
    """Its content if that is known at load time, as a weight's is."""

    @classmethod
    def from_numpy(cls, name: str, array: Array) -> Value:
        """Make a constant value from an array, which must not change afterwards."""
        constant = Constant.from_numpy(array)
        return cls(name, TensorType(constant.element_type, constant.shape), constant)

    @property
    def element_type(self) -> ElementType | None:
        """The element type of a dense tensor; None for anything else."""
        return self.type.element_type if isinstance(self.type, TensorType) else None

    @property
    def shape(self) -> tuple[Dimension, ...] | None:
        """What is known of a tensor's shape. Programs still check the sizes that they are given."""
        return self.type.shape if isinstance(self.type, TensorType | SparseType) else None


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator in a graph. Nodes compare by identity."""

    op_type: str
    """The operator's name within its domain, such as "Conv"."""
    inputs: tuple[Value | None, ...]
    """The inputs. An omitted one is None, or is left off if it comes last."""
    outputs: tuple[Value | None, ...]
    """The outputs. An omitted one is None, or is left off if it comes last."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes by name, with their defaults filled in.

    Each is an int, float, str, `Constant`, `Graph` or `ValueType`, or a tuple of one of those. A
    tree ensemble's long lists are other read-only sequences, to save memory.

    A Loop or Scan may have `item_shape_N`, which ONNX lacks. It is the shape of the items of scan
    output N when no iteration runs. Without it, their type gives that shape, with 0 for an unknown
    size.
    """
    domain: str = ""
    """The operator's domain, which is "" for ONNX's default one."""
    name: str = ""
    """The node's name, for messages and profiles."""
    origins: tuple[Node, ...] = field(default=(), repr=False)
    """The nodes that `apply_rewrites` replaced with this one; empty for one of the model's own."""
    lowered_from: str = field(default="", repr=False)
    """Names the model's node whose lowering or function body this is a part of, for messages."""

    def input(self, index: int) -> Value | None:
        """Return an input, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    @cached_property
    def operator(self) -> str:
        """The operator's full name: `Add`, or `com.microsoft.Attention`."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @cached_property
    def subgraphs(self) -> tuple[Graph, ...]:
        """The graphs among its attributes, such as a Loop's body."""
        return tuple([value for value in self.attributes.values() if isinstance(value, Graph)])

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        """Every value that must exist before this node runs: its inputs, then its captures.

        Each is listed once, so a position here need not be that of the input.
        """
        values = dict.fromkeys(filter(None, self.inputs))
        for graph in self.subgraphs:
            values.update(dict.fromkeys(graph.captures))
        return tuple(values)

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        """The outputs that are not omitted."""
        return tuple(filter(None, self.outputs))

    def __str__(self) -> str:
        whole = next(filter(None, (node.lowered_from for node in (self, *self.origins))), "")
        return f"{self.operator} node {self.name!r}" + (whole and f" (lowered from {whole})")


@dataclass(frozen=True, eq=False)
class Graph:
    """A model, a control-flow body or a partition. It is immutable.

    Constants are never among `inputs`. A partition's outputs are distinct and written by its own
    nodes. Those of a model or a body may also repeat, or be inputs, captures or constants.
    """

    nodes: tuple[Node, ...]
    """The nodes, in topological order."""
    inputs: tuple[Value, ...]
    """The values that are given at each run."""
    outputs: tuple[Value, ...]
    """The values that a run returns."""
    name: str = ""
    """The graph's name."""
    opsets: Mapping[str, int] = field(default_factory=dict)
    """The opsets that its model imports, by domain. `to_onnx` converts the nodes back to these."""

    def producer(self, value: Value | None) -> Node | None:
        """Return the node of this graph that writes `value`, if there is one."""
        return None if value is None else self._producers.get(value)

    def consumers(self, value: Value) -> Sequence[Node]:
        """Return the nodes of this graph that read `value`, directly or in a body, once each."""
        return self._consumers.get(value, ())

    def is_output(self, value: Value) -> bool:
        """Return whether `value` is one of this graph's outputs."""
        return value in self._outputs

    def walk(self) -> Iterator[Node]:
        """Yield every node, each followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.subgraphs:
                yield from body.walk()

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values of enclosing graphs that this body reads, other than constants."""
        local = {*self.inputs, *self._producers}
        used = dict.fromkeys([*self._consumers, *self.outputs])
        return tuple(value for value in used if value.constant is None and value not in local)

    @cached_property
    def _producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.writes}

    @cached_property
    def _consumers(self) -> dict[Value, list[Node]]:
        consumers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.reads:
                consumers.setdefault(value, []).append(node)
        return consumers

    @cached_property
    def _outputs(self) -> frozenset[Value]:
        return frozenset(self.outputs)


def without_dead_nodes(graph: Graph) -> Graph:
    """Drop the nodes that no output needs. Bodies are left as they are."""
    needed, live = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.writes):
            needed.update(node.reads)
            live.append(node)
    return graph if len(live) == len(graph.nodes) else replace(graph, nodes=tuple(reversed(live)))
