"""The table of an array library's operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._kernels.arrays.library import EVERYTHING, FLOATS, ArrayLibrary
from ortcore_providers._kernels.placement import device_operands
from ortcore_providers._kernels.table import Kernel, KernelTable
from ortcore_providers._operators.symbolic import Shape

Function: TypeAlias = Callable[..., Any]
_Builder = TypeVar("_Builder", bound=Callable[["ArrayOperation"], Function])


@dataclass(slots=True)
class ArrayOperation:
    """One node at one set of shapes, for which an operator in an `ArrayTable` makes a function."""

    node: Node
    """The node to compute."""
    geometry: Any
    """What the operator's shape rule worked out. `Call` lists its type for each operator."""
    prepared: Any
    """What the operator's `prepare` returned for this node."""
    backend: Any
    """The `ArrayBackend` whose program this is."""
    _shapes: Mapping[Value, Shape]
    _known: Mapping[Value, Array]
    _constant_nbytes: int = field(default=0, init=False)
    _check: Callable[[Array], None] | None = field(default=None, init=False)

    @property
    def library(self) -> ArrayLibrary:
        """The library and its device."""
        library: ArrayLibrary = self.backend.library
        return library

    @property
    def xp(self) -> Any:
        """The library's array API namespace."""
        return self.library.xp

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The node's attributes."""
        return self.node.attributes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first output."""
        return self.shape_of(self.node.writes[0])

    @property
    def element_type(self) -> ElementType:
        """The element type of the first output."""
        element_type = self.node.writes[0].element_type
        assert element_type is not None
        return element_type

    @property
    def dtype(self) -> Any:
        """The library's type for the first output."""
        return self.library.dtypes[self.element_type]

    def shape_of(self, which: int | Value) -> tuple[int, ...]:
        """Return the shape of the input at a position, or of any of the node's values."""
        value = self.node.inputs[which] if isinstance(which, int) else which
        assert value is not None
        return self._shapes[value]

    def known(self, position: int) -> Array | None:
        """Return an input as a NumPy array, or None if it is omitted or only the run will have it.

        Host operands are always known, and so are shape arithmetic and small constants.
        """
        value = self.node.input(position)
        return None if value is None else self._known.get(value)

    def constant(self, array: Array) -> Any:
        """Return a NumPy array as an array of the library, for the function to keep."""
        self._constant_nbytes += array.nbytes
        return self.library.from_numpy(array)

    def verify(self, check: Callable[[Array], None]) -> None:
        """Report bad data, such as an index, without making the device wait in the middle of a run.

        The function must then be safe on any data, and return a small array after its outputs.
        When the work has been queued, `check` is given that array, and may raise ValueError.
        """
        self._check = check

    def index_type(self, count: int) -> ElementType:
        """Return the device's widest type for indices, which must be able to number `count`."""
        if ElementType.INT64 in self.library.dtypes:
            return ElementType.INT64
        if count >= 1 << 31:
            raise ValueError(f"{count} elements need int64 indices, which the device lacks")
        return ElementType.INT32

    def with_checked_indices(self, function: Function) -> Function:
        """Wrap `function(x, indices, ...)` of Gather or its like, whose geometry is an axis.

        It is then given only indices from 0 to the axis's size, of `index_type`. Libraries differ
        on others: they clamp them, fill in NaN, or abort on a GPU.
        """
        xp, axis = self.xp, self.geometry
        size = self.shape_of(0)[axis]
        index_type = self.index_type(size)

        def check(indices: Array) -> None:
            if outside := indices[(indices < -size) | (indices >= size)][:1].tolist():
                place = f"axis {axis}, of size {size}"
                raise ValueError(f"index {outside[0]} is out of range for {place}")

        known = np.zeros(self.shape_of(1), int) if 0 in self.shape_of(1) else self.known(1)
        if known is not None:
            check(known)
            fixed = self.constant(np.array(known.astype(np.int64) % (size or 1), index_type.dtype))
            return lambda x, _, *others: function(x, fixed, *others)

        self.verify(check)
        dtype = self.library.dtypes[index_type]

        def checked(x: Any, indices: Any, *others: Any) -> tuple[Any, Any]:
            indices = xp.astype(indices, dtype, copy=False)
            extremes = xp.stack([xp.min(indices), xp.max(indices)])
            return function(x, indices % size, *others), extremes

        return checked


class ArrayTable:
    """Operators for an array library, which come before the ones that the kit has.

    OPERATORS = ArrayTable()

    @OPERATORS.operator("Softmax")
    def softmax(op: ArrayOperation) -> Callable:
        axis = op.geometry
        return lambda x: jax.nn.softmax(x, axis)
    """

    def __init__(self, dtypes: Iterable[Any] = FLOATS) -> None:
        """`dtypes` is the default for operators that do not list their own types."""
        self._table = KernelTable(dtypes)

    def operator(
        self,
        *operators: str,
        needs: Callable[[Node], Iterable[ElementType]] | None = None,
        **options: Any,
    ) -> Callable[[_Builder], _Builder]:
        """Register `build(op)`, which is called once for each set of shapes and returns a function.

        Each run calls that function with the node's inputs as the library's arrays. An omitted one
        is None, or left off if it comes last. Those that only describe shapes, and those in `host`,
        are not passed. It returns its output, or a sequence if the node has several. It may return
        a view, but must not write to an input. Nothing is built if all outputs are empty.

        Args:
            operators: Names as in `Node.operator`.
            needs: Returns the types that it computes a node in, beyond those of the node's values.
                A node is declined if the device lacks any of either.
            options: As for `KernelTable.kernel`. With `in_place`, the function's first arguments
                are a bool for each entry, which says whether it may overwrite that input.
        """

        def register(build: _Builder) -> _Builder:
            self._table.kernel(*operators, **options)(Entry(build, needs))
            return build

        return register

    @property
    def operators(self) -> Sequence[str]:
        """The operators in this table, in alphabetical order."""
        return self._table.operators


@dataclass(frozen=True)
class Entry:
    """Stands in a kernel table for an `ArrayTable`'s operator."""

    build: Callable[[ArrayOperation], Function]
    needs: Callable[[Node], Iterable[ElementType]] | None

    def __call__(self, *arguments: Any) -> None:
        raise TypeError("An array operator runs only in an ArrayBackend.")


class DeviceTable(KernelTable):
    """Several tables in order, as far as one device has their types."""

    def __init__(self, tables: Iterable[ArrayTable], dtypes: Collection[ElementType]) -> None:
        super().__init__(EVERYTHING)
        self._available = dtypes
        for table in tables:
            for name, kernels in table._table._kernels.items():
                self._kernels.setdefault(name, []).extend(kernels)

    def lacks(self, types: Iterable[ElementType | None]) -> Declined | None:
        for element_type in types:
            if element_type not in self._available:
                return f"the library has no {element_type} arithmetic on this device"
        return None

    def _refusal(self, kernel: Kernel, node: Node) -> Declined | None:
        entry = cast(Entry, kernel.function)
        if reason := kernel.refusal(node):
            return reason
        values = (*device_operands(node, kernel).values(), *node.writes)
        types = [value.element_type for value in values]
        return self.lacks([*types, *(entry.needs(node) if entry.needs else ())])
