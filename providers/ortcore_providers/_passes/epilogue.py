"""Fuses the addition and the activation that follow a node into that node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.driver import Rewrite, RewriteContext, rewrite
from ortcore_providers._passes.matching import operand_orders


@dataclass(frozen=True)
class Epilogue:
    """Says what a provider's kernel can absorb, in `y = activation(kernel(x) + bias + residual)`.

    A node absorbs what follows it only if it has one output, with one reader, and its attribute
    `activation` is absent or empty. Apply `rewrites()` after `STANDARD_REWRITES`, which look for
    plain Add nodes, and make Gelu and Swish.
    """

    operators: Collection[str]
    """The kernel's operators, named as in `Node.operator`."""
    activations: Collection[str]
    """The activation operators that it may absorb."""
    activation_attributes: Callable[[Node], Mapping[str, Any] | None]
    """Given such a node, returns the attributes that make the kernel apply it, `activation` among
    them, or None if the kernel cannot."""
    addend_input: Callable[[Node, Value, RewriteContext], int | None] | None = None
    """Given the kernel's node and a value that is added to its result, returns which input could
    take that value, or None. The value is absorbed only if that input is still omitted."""
    accepts: Callable[[Node], bool] | None = None
    """Says whether a node of `operators` can have an epilogue at all. By default every one can."""

    def producer(self, value: Value | None, context: RewriteContext) -> Node | None:
        """Return the node that writes `value`, if it can still absorb what follows it."""
        node = context.private_producer(value, *self.operators)
        if node is None or len(node.outputs) != 1 or node.attributes.get("activation"):
            return None
        return node if self.accepts is None or self.accepts(node) else None

    def rewrites(self) -> list[Rewrite]:
        """Return the rules that do the fusion."""
        rules = [rewrite(*self.activations)(self._absorb_activation)]
        return [rewrite("Add", "Sum")(self._absorb_addend), *rules] if self.addend_input else rules

    def _absorb_addend(self, add: Node, context: RewriteContext) -> Node | None:
        for result, addend in operand_orders(add):
            node = self.producer(result, context)
            if node is None or addend is result or self.addend_input is None:
                continue
            index = self.addend_input(node, addend, context)
            if index is not None and node.input(index) is None:
                inputs = (*map(node.input, range(index)), addend, *node.inputs[index + 1 :])
                return replace(node, inputs=inputs, outputs=add.outputs)
        return None

    def _absorb_activation(self, activation: Node, context: RewriteContext) -> Node | None:
        node = self.producer(activation.inputs[0], context)
        if node is None or (added := self.activation_attributes(activation)) is None:
            return None
        return replace(node, outputs=activation.outputs, attributes={**node.attributes, **added})
