"""Operators that combine the elements along some axes."""

from __future__ import annotations

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import BOOL, FLOATS, NUMBERS
from ortcore_providers import ElementType, Node

_WIDE_INTEGERS = {ElementType.INT32, ElementType.INT64, ElementType.UINT32, ElementType.UINT64}
_ORDERED = FLOATS | _WIDE_INTEGERS | {ElementType.INT8, ElementType.UINT8}

native(
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare", "ReduceL1", "CumSum", "CumProd"),
    types=FLOATS | _WIDE_INTEGERS,
    widen=True,
)
native("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", types=FLOATS, widen=True)
native("ReduceMax", "ReduceMin", types=_ORDERED, widen=True)
native("ArgMax", "ArgMin", types=NUMBERS, widen=True)


@operator("ReduceMax", "ReduceMin", types=BOOL)
@operator("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", types=_WIDE_INTEGERS)
def reduce_in_another_type(node: Node, emit: Emitter) -> None:
    x = node.reads[0]
    working = ElementType.UINT8 if x.element_type in BOOL else ElementType.DOUBLE
    result = emit.temporary(working)
    emit.step(node.op_type, [emit.cast(x, working), *node.inputs[1:]], [result], node.attributes)
    emit.step("Cast", [result], node.outputs, {"to": x.element_type})
