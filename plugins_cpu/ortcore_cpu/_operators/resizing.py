"""Resize, DepthToSpace and SpaceToDepth."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOATS, INTEGERS, MOVABLE, NUMBERS
from ortcore_providers import ElementType, Node, Value

native("DepthToSpace", "SpaceToDepth", types=MOVABLE)


def _crops(node: Node) -> bool:
    return bool(node.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize")


def _only_moves(node: Node) -> str | None:
    moves = node.attributes["mode"] == "nearest" and not _crops(node)
    return None if moves else "only numbers can be interpolated or extrapolated"


@operator("Resize", types=NUMBERS, widen=True)
@operator("Resize", types=MOVABLE, guard=_only_moves)
def resize(node: Node, emit: Emitter) -> None:
    x, y = node.reads[0], node.writes[0]
    if x.element_type not in INTEGERS or _only_moves(node) is None:
        _emit_step(node, x, y, emit)
        return
    exact, rounded = (emit.temporary(ElementType.DOUBLE) for _ in range(2))
    _emit_step(node, emit.cast(x, ElementType.DOUBLE), exact, emit)
    emit.step("Round", [exact], [rounded])
    emit.step("Cast", [rounded], [y], {"to": y.element_type})


def _emit_step(node: Node, x: Value, y: Value, emit: Emitter) -> None:
    roi = outside = None
    if _crops(node) and x.element_type in FLOATS:
        given = node.input(1)
        roi = given and emit.cast(given, ElementType.DOUBLE)
        outside = emit.constant(np.float32(node.attributes["extrapolation_value"]))
        outside = emit.cast(outside, x.element_type)
    emit.step("Resize", [x, roi, node.input(2), node.input(3), outside], [y], node.attributes)
