"""The types of a graph's values. Element types are certain; shapes are hints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ortcore_providers._graph.element_types import ElementType

Dimension: TypeAlias = int | str | None
"""An axis's size or symbolic name, or None if unknown. Equal names need not mean equal sizes."""


@dataclass(frozen=True, slots=True)
class TensorType:
    """The type of a dense tensor."""

    element_type: ElementType
    """The type of the elements."""
    shape: tuple[Dimension, ...] | None = None
    """A size, a name or None for each axis. It is None if even the rank is unknown."""

    def __str__(self) -> str:
        return f"tensor({self.element_type.name.lower()})"


@dataclass(frozen=True, slots=True)
class SparseType:
    """The type of a sparse tensor."""

    element_type: ElementType
    """The type of the elements."""
    shape: tuple[Dimension, ...] | None = None
    """The shape of its dense form, as for `TensorType`."""

    def __str__(self) -> str:
        return f"sparse_tensor({self.element_type.name.lower()})"


@dataclass(frozen=True, slots=True)
class SequenceType:
    """The type of a sequence, which is a list during a run."""

    element: ValueType
    """The type of each item."""

    def __str__(self) -> str:
        return f"seq({self.element})"


@dataclass(frozen=True, slots=True)
class OptionalType:
    """The type of a value that may be absent, in which case it is None during a run."""

    element: ValueType
    """The type of the value when it is present."""

    def __str__(self) -> str:
        return f"optional({self.element})"


@dataclass(frozen=True, slots=True)
class MapType:
    """The type of a map, which is a dict during a run."""

    key: ElementType
    """The type of the keys."""
    value: ValueType
    """The type of the values."""

    def __str__(self) -> str:
        return f"map({self.key.name.lower()},{self.value})"


ValueType: TypeAlias = TensorType | SparseType | SequenceType | OptionalType | MapType
"""The type of any value. `str()` gives ONNX's notation, such as `seq(map(int64,tensor(float)))`."""
