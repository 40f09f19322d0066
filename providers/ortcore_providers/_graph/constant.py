"""A tensor whose value is known at load time, and whose bytes are read on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._native import Tensor


class Constant:
    """An initializer, a `Constant` node's value, or a result folded from those.

    A large constant is read from the model's file at each call, and that file is closed once the
    session has been created. So read what a program needs while compiling it, and get weights
    through `CompileContext`, which keeps one copy of each.
    """

    __slots__ = ("_read", "element_type", "shape")

    def __init__(
        self, element_type: ElementType, shape: Sequence[int], read: Callable[[], Tensor]
    ) -> None:
        self.element_type = element_type
        """The type of the elements."""
        self.shape = tuple(shape)
        """The size of each axis."""
        self._read = read

    @classmethod
    def from_numpy(cls, array: Array) -> Constant:
        """Wrap an array, which must not change afterwards."""
        tensor = Tensor.from_numpy(array)
        return cls(tensor.element_type, tensor.shape, lambda: tensor)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes, with sub-byte elements packed. It is 0 for strings."""
        return (self.size * self.element_type.bits + 7) // 8

    def read(self) -> Tensor:
        """Return the value in host memory, which must not be written to."""
        return self._read()

    def numpy(self) -> Array:
        """Return the value as a read-only array."""
        array = self._read().numpy()
        array.flags.writeable = False
        return array

    def retain(self) -> None:
        """Read the value now and keep it, so that it outlives the model's file."""
        tensor = self._read()
        self._read = lambda: tensor

    def __repr__(self) -> str:
        return f"Constant({self.element_type}{list(self.shape)})"
