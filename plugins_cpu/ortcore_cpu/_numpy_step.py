"""Runs a function of NumPy arrays as a step of a native plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._sequence import Edit, SequenceVersion
from ortcore_providers import (
    Arena,
    Data,
    ElementType,
    Fail,
    InvalidArgument,
    MapType,
    OptionalType,
    OrtError,
    OutOfMemory,
    SequenceType,
    Tensor,
    TensorType,
    ValueType,
)


class NumpyStep:
    """Converts a kernel's operands and results, and names the node in its errors."""

    def __init__(
        self, kernel: Callable[..., Any], label: str, output_types: Sequence[ValueType | None]
    ) -> None:
        self._kernel = kernel
        self._label = label
        self._output_types = output_types

    def __call__(self, inputs: list[Data], arena: Arena) -> list[Data]:
        try:
            with np.errstate(all="ignore"):
                returned = self._kernel(
                    *(x.numpy() if isinstance(x, Tensor) else x for x in inputs)
                )
                results = returned if type(returned) is tuple else (returned,)
                if len(results) < len(self._output_types):
                    raise InvalidArgument(
                        f"it has {len(self._output_types)} outputs, but gives {len(results)}"
                    )
                return [
                    result if any(result is x for x in inputs) else _to_data(result, type_, arena)
                    for result, type_ in zip(results, self._output_types, strict=False)
                ]
        except Exception as error:
            operands = ", ".join(map(_describe, inputs))
            message = f"{self._label} (inputs: {operands}) failed: {str(error).rstrip('.')}."
            raise _class_for(error)(message) from error


def _to_data(result: Any, type_: ValueType | None, arena: Arena, in_sequence: bool = False) -> Any:
    if type_ is None:
        return None
    if isinstance(type_, OptionalType):
        return None if result is None else _to_data(result, type_.element, arena, in_sequence)
    if isinstance(type_, SequenceType):
        if isinstance(result, Edit):
            old = result.sequence
            item = result.item
            kept = None if item is None else _to_data(item, type_.element, arena, True)
            version = SequenceVersion(old.copy()) if isinstance(old, list) else old
            return version.edited(result.position, kept)
        if isinstance(type_.element, MapType):
            return list(result)
        return [_to_data(item, type_.element, arena, True) for item in result]
    if not isinstance(type_, TensorType) or isinstance(result, Tensor):
        return result
    is_text = type_.element_type is ElementType.STRING
    tensor = Tensor.from_numpy(np.asarray(result, type_.element_type.dtype))
    if is_text or not in_sequence:
        return tensor
    # The engine copies a bare tensor, but keeps a sequence as it is, and this may view workspace.
    kept = arena.empty(tensor.element_type, tensor.shape, lasting=True)
    kept.buffer.copy_from(tensor.buffer)
    return kept


def _describe(data: Data) -> str:
    if isinstance(data, Tensor):
        return f"{data.element_type}{list(data.shape)}"
    if isinstance(data, list | SequenceVersion):
        return f"a sequence of {len(data)}"
    return "none" if data is None else "a map" if isinstance(data, dict) else "a sparse tensor"


def _class_for(error: Exception) -> type[OrtError]:
    if isinstance(error, MemoryError):
        return OutOfMemory
    return (
        InvalidArgument if isinstance(error, ValueError | LookupError | ArithmeticError) else Fail
    )
