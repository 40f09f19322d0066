"""uint16, uint32 and uint64, which PyTorch can store and convert, but hardly compute in.

Their bits are viewed as signed. Arithmetic that wraps is the same either way, and so is the order
once the top bit has been flipped.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ortcore_providers import ArrayOperation, ArrayTable, ElementType, Node
from ortcore_torch._operators.common import Function

DTYPES = {
    ElementType.UINT16: torch.uint16,
    ElementType.UINT32: torch.uint32,
    ElementType.UINT64: torch.uint64,
}
OPERATORS = ArrayTable(DTYPES)
_SIGNED = {16: torch.int16, 32: torch.int32, 64: torch.int64}
_WRAPPING = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "BitwiseNot": torch.bitwise_not,
    "Equal": torch.eq,
}
_ORDERING = {
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Max": lambda *arrays: functools.reduce(torch.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(torch.minimum, arrays),
}
_TAKEN = {*_WRAPPING, *_ORDERING, "Cast", "Expand", "Transpose"}
_TAKEN |= {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def refusal(node: Node) -> str | None:
    for value in (*node.reads, *node.writes) if node.operator not in _TAKEN else ():
        if value.element_type in DTYPES:
            return f"PyTorch has no {node.operator} for {value.element_type}"
    return None


@OPERATORS.operator(*_WRAPPING, *_ORDERING)
def as_signed(op: ArrayOperation) -> Function:
    name, given = op.node.op_type, op.node.reads[0].element_type
    assert given is not None
    function, signed, dtype = (_WRAPPING | _ORDERING)[name], _SIGNED[given.bits], op.dtype
    top = torch.iinfo(signed).min if name in _ORDERING else 0

    def compute(*arrays: Any) -> Any:
        y = function(*[x.view(signed) ^ top for x in arrays])
        return y if dtype is torch.bool else (y ^ top).view(dtype)

    return compute
