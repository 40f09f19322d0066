"""Operators that stand for a few others. They are taken apart first, so that fusions apply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import decline, operator
from ortcore_cpu._types import FLOATS, Types
from ortcore_providers import (
    Array,
    Constant,
    ElementType,
    Node,
    Rewrite,
    RewriteContext,
    Tensor,
    TensorType,
    TypeRule,
    Value,
    ValueType,
    rewrite,
)


class Unfit(Exception):
    """Says why a node cannot be taken apart."""


class Parts:
    """The nodes that replace one. Give each all the attributes for which ONNX has defaults."""

    def __init__(self, whole: Node, new_value: Callable[[Value], Value]) -> None:
        self.nodes: list[Node] = []
        self._whole = whole
        self._new_value = new_value

    def value(self, element_type: ElementType | None = None) -> Value:
        """Make a value to write, by default with the element type of the node's result."""
        like = self._whole.writes[0]
        return self._new_value(Value(like.name, TensorType(element_type)) if element_type else like)

    def add(
        self,
        name: str,
        *inputs: Value | None,
        into: Sequence[Value | None] = (),
        **attributes: Any,
    ) -> Value:
        """Add a node that writes `into`, or one new value, and return its first output."""
        domain, _, op_type = name.rpartition(".")
        outputs = _trimmed(into) or (self.value(),)
        node = Node(op_type, _trimmed(inputs), outputs, attributes, domain, self._whole.name)
        self.nodes.append(node)
        return node.writes[0]

    def constant(self, array: Any, element_type: ElementType | None = None) -> Value:
        like = self.value(element_type)
        assert like.element_type is not None
        return Value.from_numpy(like.name, np.array(array, like.element_type.dtype))

    def derived(
        self, source: Value, shape: Sequence[int], derive: Callable[[Array], Array]
    ) -> Value:
        """Make a constant from another, which is not read until this one is."""
        whole = source.constant
        assert whole is not None
        constant = Constant(
            whole.element_type,
            shape,
            lambda: Tensor.from_numpy(np.ascontiguousarray(derive(whole.numpy()))),
        )
        return Value(self.value().name, TensorType(whole.element_type, constant.shape), constant)


def _trimmed(values: Sequence[Value | None]) -> tuple[Value | None, ...]:
    count = max((index + 1 for index, value in enumerate(values) if value), default=0)
    return tuple(values[:count])


Expansion: TypeAlias = Callable[[Node, Parts], None]


_REWRITES: list[Rewrite] = []


def rewrites() -> list[Rewrite]:
    return list(_REWRITES)


def composite(
    *names: str, type_rule: TypeRule, types: Types = FLOATS
) -> Callable[[Expansion], Expansion]:
    """Register `expand(node, parts)`, which adds the nodes that do its work, or raises `Unfit`."""

    def register(expand: Expansion) -> Expansion:
        def nodes(node: Node, new_value: Callable[[Value], Value] = _untyped) -> list[Node]:
            if not node.outputs or node.outputs[0] is None:
                raise Unfit("its first output is omitted")
            parts = Parts(node, new_value)
            expand(node, parts)
            return parts.nodes

        def guard(node: Node) -> str | None:
            try:
                return next(filter(None, map(decline, nodes(node))), None)
            except Unfit as reason:
                return str(reason)

        @operator(*names, types=types, guard=guard, widen=True, type_rule=type_rule)
        def lower(node: Node, emit: Emitter) -> None:
            for part in nodes(node):
                emit.lower(part)

        @rewrite(*names)
        def take_apart(node: Node, context: RewriteContext) -> list[Node] | None:
            # Narrower types stay whole, and are taken apart once they have been widened.
            if node.writes[0].element_type is not ElementType.FLOAT:
                return None
            return nodes(node, context.new_value)

        _REWRITES.append(take_apart)
        return expand

    return register


def _untyped(like: Value) -> Value:
    return Value(like.name, TensorType(like.element_type or ElementType.FLOAT))


Dimension: TypeAlias = int | str | None
Inputs: TypeAlias = Sequence[ValueType | None]
Attributes: TypeAlias = Mapping[str, Any]


def tensors(inputs: Inputs, *required: int) -> list[TensorType]:
    """For a type rule: return the types of some inputs, which must be there and be tensors."""
    found = []
    for index in required:
        given = inputs[index] if index < len(inputs) else None
        if not isinstance(given, TensorType):
            raise ValueError(f"input {index} must be a tensor, but is {given or 'omitted'}")
        found.append(given)
    return found


def size(tensor: TensorType, axis: int) -> Dimension:
    """For a type rule: return what is known of one of a tensor's sizes."""
    shape = tensor.shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def like_first(*required: int) -> TypeRule:
    """Make the rule for an operator whose result has the type of its first input."""
    return lambda inputs, attributes: tensors(inputs, 0, *required)[:1]
