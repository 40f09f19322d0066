"""Applies the operators' rules along a graph, to prove what its shapes are.

A model's dimension names prove nothing, so each unknown size gets a symbol where it first appears
and is followed from there. What is found holds for every run that does not fail.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._graph.value_types import Dimension, TensorType
from ortcore_providers._operators.contents import FOLLOWERS, Contents
from ortcore_providers._operators.index import OPERATORS, find
from ortcore_providers._operators.rule import INCONCLUSIVE
from ortcore_providers._operators.symbolic import UNKNOWN, ShapeError, Size, Sizes, Symbol, static

_MAX_RANK = 64  # NumPy's own limit.
_MAX_ELEMENTS = 2 * _MAX_RANK  # Of a vector whose contents are followed: the pads of any tensor.
_LIMITS = {ElementType.INT64: 2**63, ElementType.INT32: 2**31, ElementType.BOOL: 2}
_Hint: TypeAlias = Sequence[Dimension] | None


class ShapeAnalysis:
    """Works out the shapes in a graph, and the contents of the small tensors that carry sizes.

    A size is a number or a symbol, and two symbols are equal only if the sizes are in every run.
    For an existing graph, `visit` each node in order. To build a graph, make each node's outputs
    with `output_shapes` and `new_value`, and then `follow` the node.

    Args:
        trusted: The values in whose types the numbers are believed, or None for all values. Ranks
            are always believed.
    """

    def __init__(self, trusted: Container[Value] | None = None) -> None:
        self._trusted = trusted
        self._shapes: dict[Value, Sizes | None] = {}
        self._contents: dict[Value | None, Contents] = {}
        self._unvisited: list[Node] = []

    def shape(self, value: Value | None) -> Sizes | None:
        """Return a tensor's sizes, or None if its rank is unknown."""
        if value is None:
            return None
        if value.constant is not None:
            return value.constant.shape
        if self._unvisited:
            self._catch_up()
        if value not in self._shapes:
            self._record(value, None)
        return self._shapes[value]

    def contents(self, value: Value | None) -> tuple[Size | None, ...] | None:
        """Return the elements of a scalar or short vector of integers, with None where unknown."""
        if self._unvisited:
            self._catch_up()
        if value in self._contents:
            return self._contents[value]
        if value is None or (length := self._length(value)) is None:
            return None
        if value.constant is None:
            return (None,) * length
        self._contents[value] = tuple(value.constant.numpy().ravel().tolist())
        return self._contents[value]

    def integers(self, value: Value | None) -> tuple[int, ...] | None:
        """Return the elements of a scalar or short vector of integers, if all are known."""
        return static(self.contents(value))

    def visit(self, node: Node) -> None:
        """Take note of a node. The work is put off until a question is asked."""
        self._unvisited.append(node)

    def output_shapes(self, node: Node) -> list[Sizes | None]:
        """Return the sizes of each of a node's outputs, or None where the rank is unknown.

        Only the number of `node.outputs` matters, so they may be None.

        Raises:
            ValueError: The shapes of its inputs are certain to fail on every provider.
        """
        shapes: list[Sizes | None] = [None] * len(node.outputs)
        if (operator := find(node.operator)) is None:
            return shapes
        known, operands = self._shapes, []
        for index, value in enumerate(node.inputs):
            if value is not None and (index in operator.resolved or index in operator.host):
                operands.append(self._array(value))
            else:
                operands.append(value and (known.get(value) or self._operand(value)))
        try:
            found, _ = operator.rule(node, *operands)
        except ShapeError:
            raise
        except INCONCLUSIVE:
            return shapes
        for index, shape in enumerate(found[: len(shapes)]):
            if shape is not UNKNOWN and len(shape) <= _MAX_RANK:
                shapes[index] = _certain(shape)
        return shapes

    def new_value(
        self, name: str, value_type: TensorType, sizes: Sizes | None, hint: _Hint = None
    ) -> Value:
        """Make a tensor whose type shows `sizes`, with what `value_type` and `hint` add to them."""
        if value_type.shape is not None or hint is not None:
            sizes = _combined(_combined(sizes, value_type.shape), hint)
        shown = tuple([size if isinstance(size, int) else size.name for size in sizes or ()])
        value = Value(name, TensorType(value_type.element_type, None if sizes is None else shown))
        self._shapes[value] = sizes
        return value

    def follow(self, node: Node) -> None:
        """Work out the contents of a node's output, if it is shape arithmetic."""
        follower, output = FOLLOWERS.get(node.operator), node.outputs[0]
        if follower is None and node.operator not in ("Shape", "Size"):
            return
        if output is None or (length := self._length(output)) is None:
            return
        try:
            if follower is not None:
                found = follower(node, length, *map(self.contents, node.inputs))
            else:
                _, found = OPERATORS[node.operator].rule(node, self._operand(node.reads[0]))
        except INCONCLUSIVE:
            return
        if found is not None and len(found) == length and output.element_type is not None:
            limit = _LIMITS[output.element_type]
            self._contents[output] = tuple([_stored(element, limit) for element in found])

    def _catch_up(self) -> None:
        nodes, self._unvisited = self._unvisited, []
        for node in nodes:
            if not node.writes or node.subgraphs:
                continue
            # A rule can add nothing to a shape that is believed, and is all numbers.
            if self._trusted is not None or static(node.writes[0].shape) is None or node.writes[1:]:
                try:
                    shapes = self.output_shapes(node)
                except ShapeError:
                    continue  # It is reported when the node runs.
                for value, shape in zip(node.outputs, shapes, strict=True):
                    if value is not None and shape is not None:
                        self._record(value, shape)
            self.follow(node)

    def _record(self, value: Value, found: Sizes | None) -> None:
        hint = value.shape
        if hint is not None and self._trusted is not None and value not in self._trusted:
            hint = (None,) * len(hint)
        self._shapes[value] = _combined(found, hint)

    def _length(self, value: Value) -> int | None:
        """Return the number of elements of a value whose contents can be followed."""
        shape = self.shape(value) if value.element_type in _LIMITS else None
        length = None if shape is None or len(shape) > 1 else shape[0] if shape else 1
        return length if isinstance(length, int) and 0 <= length <= _MAX_ELEMENTS else None

    def _operand(self, value: Value) -> Any:
        shape = self.shape(value)
        return UNKNOWN if shape is None else shape

    def _array(self, value: Value) -> Any:
        """Return the array that a rule is given for an input, with symbols for unknown elements."""
        if value.constant is not None:
            return value.constant.numpy() if value.constant.size <= _MAX_ELEMENTS else UNKNOWN
        shape = static(self.shape(value))
        if shape is None or math.prod([size or 1 for size in shape]) > _MAX_ELEMENTS:
            return UNKNOWN
        contents = self.contents(value) or (None,) * math.prod(shape)
        return np.array([Symbol() if e is None else e for e in contents], object).reshape(shape)


def _certain(shape: Sizes) -> Sizes:
    """Put symbols in place of sizes that are disputed, or that no tensor can have."""
    for size in shape:
        if not isinstance(size, Symbol) and not (type(size) is int and 0 <= size < 2**63):
            return tuple([_certain((s,))[0] for s in shape]) if len(shape) > 1 else (Symbol(),)
    return shape


def _stored(element: Size | None, limit: int) -> Size | None:
    """Return an element as a tensor holds it, or None if it would overflow."""
    if isinstance(element, int):
        return int(element) if -limit <= element < limit else None
    return element


def _combined(found: Sizes | None, hint: _Hint) -> Sizes | None:
    """Combine two true accounts of one shape: a rule's, and that of a value's type."""
    if hint is None or len(hint) > _MAX_RANK:
        return found
    if found is None or len(found) != len(hint):
        return tuple([size if isinstance(size, int) else Symbol(size) for size in hint])
    pairs = zip(found, hint, strict=True)
    return tuple([b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs])
