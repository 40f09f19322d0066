"""Turns NumPy functions into kernels that are queued by address and run on the stream's thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ortcore_providers import (
    Array,
    Call,
    ElementType,
    InvalidArgument,
    KernelTable,
    Node,
    OutOfMemory,
    Tensor,
)
from ortcore_providers._simulated.memory import AddressSpace
from ortcore_providers._simulated.stream import submit

_HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)
FLOATS = (ElementType.FLOAT, ElementType.DOUBLE, *_HALVES)
INTEGERS = tuple(map(ElementType.of, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
NUMBERS = (*FLOATS, *INTEGERS)
EVERYTHING = (*NUMBERS, ElementType.BOOL)
NARROW = tuple(each for each in ElementType if 0 < each.bits <= 8 and each not in EVERYTHING)
"""The floats and integers of quantised values, which kernels only convert and move."""
STORED = (*EVERYTHING, *NARROW)

KERNELS = KernelTable(FLOATS)

if TYPE_CHECKING:
    import typing_extensions

    _Geometry = typing_extensions.TypeVar("_Geometry", default=Any)
else:
    _Geometry = TypeVar("_Geometry")
_Arrays: TypeAlias = Sequence[Array | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Op(NamedTuple, Generic[_Geometry]):
    """What a NumPy function knows besides its operands."""

    attributes: Mapping[str, Any]
    geometry: _Geometry
    shapes: Sequence[tuple[int, ...] | None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0] or ()


class _Pointer(NamedTuple):
    address: int
    nbytes: int
    element_type: ElementType
    shape: tuple[int, ...]

    def view(self, space: AddressSpace, node: Node, write: bool = False) -> Array:
        if write and self.element_type.bits < 8:  # It is packed once it has been computed.
            return np.empty(self.shape, self.element_type.dtype)
        buffer = space.view(self.address, self.nbytes, node, write=write)
        return Tensor(buffer, self.element_type, self.shape).numpy()


def operation(*operators: str, **options: Any) -> Callable[[_Function], _Function]:
    """Register `function(op, *arrays)`, which returns the output or a list of the outputs.

    It is given 16-bit floats as float32. What it returns is broadcast and rounded to the outputs.
    With `in_place`, it is instead given its output after `op`, and every array as it is stored.
    """

    def register(function: _Function) -> _Function:
        @functools.wraps(function)
        def kernel(call: Call, *inputs: Tensor | None) -> None:
            node, space = call.node, call.backend.space
            sources = [_pointer(tensor, space, node) for tensor in inputs]
            targets = [_pointer(tensor, space, node) for tensor in call.outputs]
            op = Op(node.attributes, call.geometry, [t.shape if t else None for t in targets])
            compute = functools.partial(_update if "in_place" in options else _assign, function, op)
            work = functools.partial(_execute, compute, space, node, sources, targets)
            submit(call.context.stream, work)

        KERNELS.kernel(*operators, **options)(kernel)
        return function

    return register


def _pointer(tensor: Tensor | None, space: AddressSpace, node: Node) -> _Pointer | None:
    if tensor is None:
        return None
    if tensor.nbytes:
        space.require(tensor.address, tensor.nbytes, node)
    return _Pointer(tensor.address, tensor.nbytes, tensor.element_type, tensor.shape)


def _execute(
    compute: Callable[[_Arrays, _Arrays], None],
    space: AddressSpace,
    node: Node,
    sources: Sequence[_Pointer | None],
    targets: Sequence[_Pointer | None],
) -> None:
    arrays = [None if source is None else source.view(space, node) for source in sources]
    outputs = [None if target is None else target.view(space, node, True) for target in targets]
    try:
        with np.errstate(all="ignore"):
            compute(arrays, outputs)
        for target, array in zip(targets, outputs, strict=True):
            if target is not None and array is not None and target.element_type.bits < 8:
                packed = Tensor.from_numpy(array).buffer.slice(0, target.nbytes)
                space.view(target.address, target.nbytes, node, write=True).copy_from(packed)
    except MemoryError as error:
        raise OutOfMemory(f"{node} ran out of host memory: {error}") from None
    except (IndexError, ZeroDivisionError) as error:
        raise InvalidArgument(f"{node} failed: {error}.") from None


def _assign(function: Callable[..., Any], op: Op, inputs: _Arrays, outputs: _Arrays) -> None:
    results = function(op, *map(_widen, inputs))
    results = results if isinstance(results, list) else [results]
    for index, output in enumerate(outputs):
        if output is not None:
            np.copyto(output, results[index], casting="unsafe")


def _update(function: Callable[..., Any], op: Op, inputs: _Arrays, outputs: _Arrays) -> None:
    function(op, *outputs, *inputs)


def _widen(array: Array | None) -> Array | None:
    if array is not None and any(array.dtype == half.dtype for half in _HALVES):
        return array.astype(np.float32)
    return array
