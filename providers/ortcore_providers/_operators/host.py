"""Runs single nodes with NumPy, for shape arithmetic and constant folding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_providers._errors import InvalidArgument, OutOfMemory
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.index import find, shape_rule
from ortcore_providers._operators.rule import INCONCLUSIVE, Evaluation
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, ShapeError

_NUMPY_TYPES = frozenset(
    ElementType.of(name)
    for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
)


def can_evaluate(node: Node) -> bool:
    """Return whether `evaluate` can compute this node's operator, for its element types."""
    operator = None if node.domain or node.subgraphs else find(node.op_type)
    if operator is None or operator.evaluate is None:
        return False
    types = {value.element_type for value in (*node.reads, *node.writes)}
    return None not in types if operator.only_moves else types <= _NUMPY_TYPES


def constant_shapes(node: Node) -> list[Shape] | None:
    """Return the output shapes of a node whose inputs are all constant, without reading a weight.

    The result is None if the inputs do not suit the operator, or its rule cannot tell.
    """
    operator = find(node.operator)
    if operator is None or operator.partial:
        return None
    by_value = (*operator.resolved, *operator.host)
    operands = [
        c and (c.numpy() if index in by_value else c.shape)
        for index, c in enumerate(value and value.constant for value in node.inputs)
    ]
    try:
        return list(shape_rule(node.operator)(node, *operands)[0][: len(node.outputs)])
    except (ValueError, ArithmeticError):
        return None


def check_operands(node: Node, inputs: Sequence[Any]) -> None:
    """Raise `ShapeError` if the operator's rule says that no provider can take these inputs."""
    if (operator := find(node.operator)) is None:
        return
    by_value = (*operator.resolved, *operator.host)
    operands = [
        x if x is None or index in by_value else getattr(x, "shape", UNKNOWN)
        for index, x in enumerate(inputs)
    ]
    try:
        operator.rule(node, *operands)
    except ShapeError:
        raise
    except INCONCLUSIVE:
        pass


def evaluate(node: Node, inputs: Sequence[Array | None]) -> Sequence[Array]:
    """Compute the outputs of a node that `can_evaluate` accepts, with NumPy.

    The results may be views of the inputs, or broadcast, so they must not be written to.

    Raises:
        InvalidArgument: The inputs do not suit the operator.
    """
    operator = find(node.operator)
    if operator is None or operator.evaluate is None:
        raise InvalidArgument(f"{node} cannot be evaluated on the host.")
    operands = [
        x if x is None or index in operator.resolved else x.shape for index, x in enumerate(inputs)
    ]
    try:
        with np.errstate(all="ignore"):
            result = operator.evaluate(Evaluation(node, *operator.rule(node, *operands)), *inputs)
    except (ValueError, IndexError, TypeError, ArithmeticError, MemoryError) as error:
        shapes = ", ".join("none" if x is None else str(list(x.shape)) for x in inputs)
        kind = OutOfMemory if isinstance(error, MemoryError) else InvalidArgument
        raise kind(f"{node} failed on inputs of shape {shapes}: {error}") from None
    return [np.asarray(array) for array in (result if isinstance(result, list) else [result])]
