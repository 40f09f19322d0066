"""Softmax, and layer, RMS and Lp normalisation."""

from ortcore_cpu._table import native
from ortcore_cpu._types import FLOAT32, FLOATS, HALVES
from ortcore_providers import Node


def _one_precision(node: Node) -> str | None:
    types = {value.element_type for value in node.reads}
    if len(types) > 1 and not types <= FLOAT32 | HALVES:
        return "the CPU kernel takes float64 only if the input and the scale both are"
    return None


native("Softmax", "LogSoftmax", "LpNormalization", types=FLOATS, widen=True)
native("LayerNormalization", "RMSNormalization", types=FLOATS, widen=True, guard=_one_precision)
