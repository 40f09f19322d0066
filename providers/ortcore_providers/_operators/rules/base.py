"""What a shape rule is, and the checks that many rules make."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ortcore_providers._graph.element_types import Array

Shape: TypeAlias = tuple[int, ...]
Resolved: TypeAlias = tuple[Sequence[Shape], Any]
Rule: TypeAlias = Callable[..., Resolved]
"""`rule(node, *operands)` returns the outputs' shapes and a geometry, or raises ValueError."""

_R = TypeVar("_R", bound=Rule)


@dataclass(frozen=True, slots=True)
class Operator:
    """What every provider's kernel for an operator has in common."""

    rule: Rule
    resolved: Collection[int] = ()
    """Inputs whose values the rule turns into shapes and geometry. Kernels never see them."""
    fixed_inputs: Collection[int] = ()
    """Indices and conditions, whose types a kernel's `dtypes` does not speak of."""
    fixed_outputs: Collection[int] = ()
    required_outputs: int | None = None
    """How many outputs come before the optional ones, if there are any."""


OPERATORS: dict[str, Operator] = {}


def rule(operators: str, **facts: Any) -> Callable[[_R], _R]:
    """Register a rule for the operators named, with the other fields of `Operator`."""

    def register(function: _R) -> _R:
        OPERATORS.update(dict.fromkeys(operators.split(), Operator(function, **facts)))
        return function

    return register


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def integers(array: Array, name: str) -> list[int]:
    # Exporters give a scalar or a single row where ONNX wants a list, and runtimes accept it.
    is_list = sum(size != 1 for size in array.shape) <= 1
    require(is_list, f"{name} must be a list of integers, not of rank {array.ndim}")
    return [int(item) for item in array.ravel().tolist()]


def sizes(array: Array, name: str) -> Shape:
    result = integers(array, name)
    require(min(result, default=0) >= 0, f"{name} {result} has a negative size")
    return tuple(result)


def scalar(array: Array, name: str) -> Any:
    require(array.size == 1, f"{name} must have one element, not {array.size}")
    return array.item()


def require_scalar(shape: Shape | None, name: str) -> None:
    require(shape is None or math.prod(shape) == 1, f"{name} must have one element")


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    result = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), f"axes {list(axes)} name one axis twice")
    return result


def replaced(shape: Shape, axis: int, *middle: int) -> Shape:
    return (*shape[:axis], *middle, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"sizes {result[axis]} and {size} do not broadcast")
    return tuple(result)


def require_broadcast(shape: Shape | None, target: Shape, name: str) -> None:
    if shape is not None and broadcast(shape, target) != target:
        raise ValueError(f"{name} {list(shape)} does not broadcast to {list(target)}")
