"""What the operator families share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ortcore_providers import ArrayOperation, ElementType, Node

Function: TypeAlias = Callable[..., Any]
FLOATS = (ElementType.FLOAT, ElementType.DOUBLE, ElementType.FLOAT16, ElementType.BFLOAT16)


def at_full_precision(op: ArrayOperation, function: Function, kind: str = "matmul") -> Function:
    """Compute in float64 while the process has told PyTorch to round float32 to TF32 or bfloat16.

    No argument of a call overrides that setting, and changing it would affect other threads.
    """
    if op.element_type is not ElementType.FLOAT:
        return function
    backend, single = op.backend, op.dtype

    def guarded(*arrays: Any) -> Any:
        if kind not in backend.reduced:
            return function(*arrays)
        return function(
            *[x.double() if x is not None and x.dtype is single else x for x in arrays]
        ).float()

    return guarded


def mixed_types(node: Node) -> str | None:
    types = {value.element_type for value in (*node.reads, node.writes[0])}
    return None if len(types) == 1 else "its operands differ in type"


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
