"""The types of a graph's values. Element types are certain; shapes are hints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ortcore_providers._graph.element_types import ElementType

Dimension: TypeAlias = int | str | None
"""A size, a name, or nothing. Equal names need not mean equal sizes."""


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dense tensor. `shape` is None where even the rank is unknown."""

    element_type: ElementType
    shape: tuple[Dimension, ...] | None = None

    def __str__(self) -> str:
        return f"tensor({self.element_type.name.lower()})"


@dataclass(frozen=True, slots=True)
class SparseType:
    """A sparse tensor, with the shape of its dense form."""

    element_type: ElementType
    shape: tuple[Dimension, ...] | None = None

    def __str__(self) -> str:
        return f"sparse_tensor({self.element_type.name.lower()})"


@dataclass(frozen=True, slots=True)
class SequenceType:
    element: ValueType

    def __str__(self) -> str:
        return f"seq({self.element})"


@dataclass(frozen=True, slots=True)
class OptionalType:
    element: ValueType

    def __str__(self) -> str:
        return f"optional({self.element})"


@dataclass(frozen=True, slots=True)
class MapType:
    key: ElementType
    value: ValueType

    def __str__(self) -> str:
        return f"map({self.key.name.lower()},{self.value})"


ValueType: TypeAlias = TensorType | SparseType | SequenceType | OptionalType | MapType
"""`str()` of each gives ONNX's notation, such as `seq(map(int64,tensor(float)))`."""
