"""What a graph's values hold during a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ortcore_providers._native import Tensor


@dataclass(frozen=True, slots=True)
class Sparse:
    """A sparse tensor. Its indices are in range and distinct, and for COO and CSR they ascend.

    | `format` | `values` | `indices` |
    | --- | --- | --- |
    | coo | [n] | int64, linear [n] or coordinates [n, rank] |
    | csr | [n] | int64 columns [n], int64 row starts [rows + 1] |
    | block | [blocks, height, width] | int32 block coordinates [2, blocks] |
    """

    format: Literal["coo", "csr", "block"]
    """The storage format."""
    dense_shape: tuple[int, ...]
    """The shape of the equivalent dense tensor."""
    values: Tensor
    """The stored elements."""
    indices: tuple[Tensor, ...]
    """The positions of the stored elements, as the format defines them."""


Data: TypeAlias = Tensor | Sparse | list["Data"] | dict[Any, Any] | None
"""What a value holds during a run.

A sequence is a list, which is never changed in place. An optional is its content, or None. A map is
a dict of Python scalars. Maps and string tensors are always in host memory.
"""
