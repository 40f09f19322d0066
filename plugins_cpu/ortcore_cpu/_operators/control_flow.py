"""If, Loop and Scan. The table takes one only if it takes every node of its bodies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import MOVABLE
from ortcore_providers import Node, Value


@operator("If")
def branch(node: Node, emit: Emitter) -> None:
    bodies = {name: emit.body(node.attributes[name]) for name in ("then_branch", "else_branch")}
    emit.step("If", node.inputs, node.outputs, bodies)
    for body in bodies.values():
        for result, source in zip(node.outputs, body.outputs, strict=False):
            emit.shares(result, source)


def _scan_items(node: Node) -> Sequence[Value]:
    """The body's outputs that are stacked, as opposed to carried between iterations."""
    body = node.attributes["body"]
    # A Loop's body takes the iteration number, which it does not return.
    not_carried = 1 if node.op_type == "Loop" else node.attributes["num_scan_inputs"]
    items: Sequence[Value] = body.outputs[len(body.inputs) - not_carried :]
    return items


def _can_stack(node: Node) -> str | None:
    scanned = node.inputs[-node.attributes["num_scan_inputs"] :] if node.op_type == "Scan" else ()
    for value in (*scanned, *_scan_items(node)):
        if value is not None and value.element_type not in MOVABLE:
            return f"it scans {value.name!r}, which is {value.type}"
    return None


@operator("Loop", "Scan", guard=_can_stack)
def repeat(node: Node, emit: Emitter) -> None:
    items = _scan_items(node)
    attributes: dict[str, Any] = {
        **node.attributes,
        "body": emit.body(node.attributes["body"]),
        "item_types": [item.element_type for item in items],
    }
    for index, item in enumerate(items):
        sizes = [size if isinstance(size, int) else 0 for size in item.shape or ()]
        attributes.setdefault(f"item_shape_{index}", sizes)
    emit.step(node.op_type, node.inputs, node.outputs, attributes)
