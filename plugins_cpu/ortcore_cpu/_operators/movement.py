"""Operators that move elements without reading them, and Range and ConstantOfShape."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import ANY, BOOL, FLOATS, MOVABLE, NUMBERS, PACKED, SIGNED
from ortcore_providers import ElementType, Node, Value

native("Range", types=FLOATS | SIGNED, widen=True)
native("Split", types=MOVABLE)


@operator(
    *("Transpose", "Slice", "Expand", "Tile", "Concat", "Pad", "Trilu"),
    *("Gather", "GatherElements", "GatherND"),
    types=ANY,
)
def move(node: Node, emit: Emitter) -> None:
    """Types narrower than a byte are unpacked to a byte for each element while they move."""
    element_type = node.writes[0].element_type
    if element_type is None or element_type not in PACKED:
        emit.step(node.op_type, node.inputs, node.outputs, node.attributes)
        return

    def unpack(value: Value | None) -> Value | None:
        if value is None or value.element_type not in PACKED:
            return value
        unpacked = emit.temporary(ElementType.UINT8)
        emit.numpy(lambda x: x.view(np.uint8), [value], [unpacked])
        return unpacked

    moved = emit.temporary(ElementType.UINT8)
    emit.step(node.op_type, [unpack(value) for value in node.inputs], [moved], node.attributes)
    emit.numpy(lambda x: x.view(element_type.dtype), [moved], node.outputs)


@operator("ConstantOfShape")
def constant_of_shape(node: Node, emit: Emitter) -> None:
    given = node.attributes.get("value")
    value = emit.constant(np.zeros(1, np.float32) if given is None else given.numpy())
    move(Node(node.op_type, (*node.inputs, value), node.outputs), emit)


def _only_replaces(node: Node) -> str | None:
    reduction = node.attributes.get("reduction", "none")
    return None if reduction == "none" else f"it cannot {reduction} elements of this type"


native("ScatterElements", "ScatterND", types=MOVABLE, guard=_only_replaces)
native("ScatterElements", "ScatterND", types=NUMBERS | BOOL, widen=True)
