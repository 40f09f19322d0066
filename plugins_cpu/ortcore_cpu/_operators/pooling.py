"""Pools over a sliding window, and over whole planes."""

from __future__ import annotations

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOATS
from ortcore_providers import ElementType, Node


@operator("MaxPool", types=FLOATS | {ElementType.INT8, ElementType.UINT8}, widen=True)
@operator("AveragePool", "LpPool", types=FLOATS, widen=True)
@operator("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", types=FLOATS, widen=True)
def pool(node: Node, emit: Emitter) -> None:
    kind = node.op_type.removeprefix("Global").removesuffix("Pool")
    settings = {"kind": kind, "global": int(node.op_type.startswith("Global"))}
    emit.step("Pool", node.inputs, node.outputs, {**node.attributes, **settings})
