"""The backend that runs partitions on an array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ortcore_providers._contract.contexts import RunContext
from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.graph import Node
from ortcore_providers._kernels.arrays import arithmetic, movement, reductions
from ortcore_providers._kernels.arrays.library import ArrayLibrary
from ortcore_providers._kernels.arrays.program import ArrayProgram
from ortcore_providers._kernels.arrays.table import ArrayTable, DeviceTable
from ortcore_providers._kernels.backend import KernelBackend
from ortcore_providers._kernels.placement import is_view
from ortcore_providers._passes import STANDARD_REWRITES, Rewrite

_STANDARD = (arithmetic.OPERATORS, movement.OPERATORS, reductions.OPERATORS)


class ArrayBackend(KernelBackend):
    """A `KernelBackend` that has the primitives, written over the array API standard.

    It declines a node whose types the device lacks, so no value is ever narrowed.
    """

    rewrites: Sequence[Rewrite] = STANDARD_REWRITES
    _program_class = ArrayProgram
    _table: DeviceTable

    def __init__(self, library: ArrayLibrary, *tables: ArrayTable) -> None:
        """The first operator that accepts a node runs it: those of `tables`, then the kit's."""
        super().__init__(DeviceTable([*tables, *_STANDARD], library.dtypes))
        self.library = library
        """The library and its device."""

    def decline(self, node: Node) -> Declined | None:
        if is_view(node):
            return self._table.lacks([node.reads[0].element_type])
        return super().decline(node)

    def captures(self, context: RunContext) -> bool:
        """Whether this run may use `capture`. By default none does."""
        return False

    def capture(self, function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """Return a faster form of a partition at one set of shapes, as `jax.jit` does.

        `function(*arrays)` returns a list of arrays. It has already run once, writes to no input,
        and never waits for the device.
        """
        return function
