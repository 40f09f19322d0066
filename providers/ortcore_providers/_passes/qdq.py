"""Finds QDQ groups: a float operator between DequantizeLinear and QuantizeLinear nodes.

Nothing here changes a graph. Rules, and providers that claim whole groups, build on it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.matching import DEQUANTIZE, QUANTIZE
from ortcore_providers._public_names import publish

_BYTES = (ElementType.INT8, ElementType.UINT8)
# Within these limits, dequantising a byte and quantising it again gives the same byte.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, 2.0**119


class Connections(Protocol):
    """What matching asks about a graph. A `RewriteContext` has both methods."""

    def producer(self, value: Value | None, *operators: str) -> Node | None:
        """Return the node that writes `value`, if it is one of `operators` or none are given."""

    def readers(self, value: Value | None) -> int:
        """Count the nodes that read `value`. Being an output of the graph counts as one."""


@dataclass(frozen=True)
class Quantized:
    """The quantised side of a QuantizeLinear or DequantizeLinear with constant parameters."""

    node: Node
    """The QuantizeLinear that writes `values`, or the DequantizeLinear that reads them."""
    values: Value
    """The quantised tensor."""
    scale: Value
    """A constant, with the element type of the real values."""
    zero: Value | None
    """The constant zero point, or None if it is omitted."""
    axis: int | None
    """The axis along which the parameters vary, which is not negative; None for a single scale."""
    block_size: int
    """How many positions along `axis` share a scale, or 0 if the scale is a vector or a number."""

    @classmethod
    def of(cls, node: Node | None) -> Quantized | None:
        """Describe a node, or return None if it is not such a conversion.

        A single scale must be positive, and neither subnormal nor near overflow. Several must fit
        a known shape.
        """
        if node is None or node.operator not in QUANTIZE + DEQUANTIZE:
            return None
        x, scale, zero, y = *map(node.input, range(3)), node.writes[0]
        if x is None or scale is None or scale.constant is None:
            return None
        values, real = (y, x) if node.operator in QUANTIZE else (x, y)
        precision = node.attributes.get("precision") or scale.element_type
        if not real.element_type == scale.element_type == precision:
            return None
        sizes = scale.constant.shape
        if zero and (zero.constant is None or zero.element_type is not values.element_type):
            return None
        axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
        if sizes in ((), (1,)) and block == 0:
            is_usual = _LEAST_SCALE <= float(scale.constant.numpy().item()) <= _GREATEST_SCALE
            fits = zero is None or zero.shape in ((), (1,))
            return cls(node, values, scale, zero, None, 0) if is_usual and fits else None
        shape = x.shape or ()
        if not -len(shape) <= axis < len(shape) or block < 0 or (zero and zero.shape != sizes):
            return None
        axis %= len(shape)
        if not isinstance(length := shape[axis], int):
            return None
        expected = (*shape[:axis], -(-length // block), *shape[axis + 1 :]) if block else (length,)
        return cls(node, values, scale, zero, axis, block) if sizes == expected else None

    def is_bytes(self, axis: int | None = None) -> bool:
        """Whether float32 is held in 8-bit integers, with one scale or a vector along `axis`."""
        is_float32 = self.scale.element_type is ElementType.FLOAT
        fits = self.axis in (None, axis) and not self.block_size
        return is_float32 and fits and self.values.element_type in _BYTES

    def parameters(self) -> tuple[float, int]:
        """Return the single scale and zero point of an integer tensor, as numbers."""
        scale, zero = (_number(value, 0) for value in (self.scale, self.zero))
        assert scale is not None
        return scale, int(zero or 0)


@dataclass(frozen=True)
class QdqGroup:
    """An operator, with the conversions around it."""

    node: Node
    """The float operator."""
    inputs: tuple[Quantized | None, ...]
    """For each of its inputs, the DequantizeLinear that writes it, which may have other readers."""
    output: Quantized | None = None
    """The QuantizeLinear that alone reads its result, into 8-bit integers with a single scale."""
    activation: Node | None = None
    """A Relu, or a Clip with constant bounds, that lies between `node` and `output`."""
    bounds: tuple[int, int] | None = None
    """The quantised values to which `activation` clips, or None if saturation does as much."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The operator, its activation and its QuantizeLinear, which no other group shares."""
        last = self.output.node if self.output else None
        return tuple(filter(None, (self.node, self.activation, last)))

    @classmethod
    def around(cls, node: Node, graph: Connections) -> QdqGroup:
        """Return the group of an operator and its inputs, whatever reads its result."""
        return cls(node, tuple(Quantized.of(graph.producer(v, *DEQUANTIZE)) for v in node.inputs))

    @classmethod
    def ending_at(cls, quantize: Node, graph: Connections) -> QdqGroup | None:
        """Return the group that ends with a QuantizeLinear, if nothing else reads its result."""
        output = Quantized.of(quantize) if quantize.operator in QUANTIZE else None
        node = _only_writer(quantize.inputs[0], graph)
        if output is None or not output.is_bytes() or node is None:
            return None
        activation = bounds = None
        if (limits := _limits(node)) and (inner := _only_writer(node.inputs[0], graph)):
            activation, node, bounds = node, inner, _quantized_bounds(limits, output)
        return cls(node, cls.around(node, graph).inputs, output, activation, bounds)


def _only_writer(value: Value | None, graph: Connections) -> Node | None:
    """Return the node whose only result is `value`, if that has one reader."""
    node = graph.producer(value)
    return node if node and len(node.writes) == 1 and graph.readers(value) == 1 else None


def _number(value: Value | None, default: float) -> float | None:
    if value is None:
        return default
    constant = value.constant
    return float(constant.numpy().item()) if constant and constant.size == 1 else None


def _limits(node: Node) -> tuple[float, float] | None:
    """Return the range to which a Relu or Clip limits its input."""
    if node.operator != "Clip":
        return (0, np.inf) if node.operator == "Relu" else None
    low, high = _number(node.input(1), -np.inf), _number(node.input(2), np.inf)
    return (low, high) if low is not None and high is not None and low <= high else None


def _quantized_bounds(limits: tuple[float, float], output: Quantized) -> tuple[int, int] | None:
    scale, zero = output.parameters()
    lowest = -128 if output.values.element_type is ElementType.INT8 else 0
    with np.errstate(over="ignore"):
        steps = np.rint(np.array(limits, np.float32) / np.float32(scale))
    low, high = map(int, np.clip(steps + zero, lowest, lowest + 255))
    return None if high - low == 255 else (low, high)


publish("ortcore_providers", [QdqGroup, Quantized])
