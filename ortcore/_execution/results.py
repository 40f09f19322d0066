"""Checks data against declared types, and describes both for error messages."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore._planning.plan import ProgramStep
from ortcore.errors import EPFail
from ortcore_providers import (
    Data,
    MapType,
    OptionalType,
    SequenceType,
    Sparse,
    SparseType,
    Tensor,
    TensorType,
    ValueType,
)
from ortcore_providers._for_core import Dimension


def check_results(step: ProgramStep, results: Sequence[Data]) -> None:
    """Raise `EPFail`, naming the provider, if a program's results do not match the graph."""
    outputs = step.partition.outputs
    if not isinstance(results, list | tuple) or len(results) != len(outputs):
        raise EPFail(
            f"{step.backend.name} returned {results!r:.200} for {step}, where a list of "
            f"{len(outputs)} outputs is expected."
        )
    for value, data in zip(outputs, results, strict=True):
        if not conforms(data, value.type):
            raise EPFail(
                f"{step.backend.name} returned {describe_data(data)} as {value.name!r}, from "
                f"{step.partition.producer(value)}, where {describe_type(value.type)} is expected."
            )


def conforms(data: object, declared: ValueType) -> bool:
    """Whether `data` has the declared type and shape."""
    match declared:
        case TensorType(element_type, shape):
            return (
                isinstance(data, Tensor)
                and data.element_type is element_type
                and fits(data.shape, shape)
            )
        case SparseType(element_type, shape):
            return (
                isinstance(data, Sparse)
                and data.values.element_type is element_type
                and fits(data.dense_shape, shape)
            )
        case SequenceType(element):
            # Inference gives a sequence the shape of its first element, which others need not have.
            element = TensorType(element.element_type) if type(element) is TensorType else element
            return isinstance(data, list) and all(conforms(item, element) for item in data)
        case OptionalType(element):
            return data is None or conforms(data, element)
        case MapType():
            return isinstance(data, dict)


def fits(shape: Sequence[int], declared: Sequence[Dimension] | None) -> bool:
    """Whether `shape` has the declared rank, and every size that is declared as a number."""
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )


def describe_shape(shape: Sequence[Dimension]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def describe_type(declared: ValueType) -> str:
    if not isinstance(declared, TensorType):
        return str(declared)
    if declared.shape is None:
        return f"a {declared.element_type} tensor"
    return f"{declared.element_type}{describe_shape(declared.shape)}"


def describe_data(data: object) -> str:
    if isinstance(data, Tensor):
        return f"{data.element_type}{list(data.shape)}"
    if isinstance(data, Sparse):
        return f"sparse {data.values.element_type}{list(data.dense_shape)}"
    if isinstance(data, list):
        items = dict.fromkeys(describe_data(item) for item in data[:8])
        return f"a sequence of {', '.join(items) or 'nothing'}"
    return "None" if data is None else f"a Python {type(data).__name__}"
