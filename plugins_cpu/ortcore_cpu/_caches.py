"""Names the KV caches that attention steps read and write as float16."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ortcore_providers import ElementType, Node, Value


def float16_caches(node: Node, inputs: Sequence[int], outputs: Sequence[int]) -> set[Value]:
    """Return the float16 tensors at these input positions, each with its output if it has one."""
    others = {value for index, value in enumerate(node.inputs) if index not in inputs}
    results = dict(zip(inputs, outputs, strict=False))
    caches: set[Value | None] = set()
    for index in inputs:
        past = node.input(index)
        if past is not None and past.element_type is ElementType.FLOAT16 and past not in others:
            caches |= {past, dict(enumerate(node.outputs)).get(results.get(index, -1))}
    return {value for value in caches if value is not None}


def past_at(*inputs: int) -> Callable[[Node], Collection[Value]]:
    """Return `stored` for an operator whose outputs from 1 on are these inputs, extended."""
    return lambda node: float16_caches(node, inputs, (1, 2))
