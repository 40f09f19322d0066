"""Compares and combines types, and the shapes that they carry as hints."""

from __future__ import annotations

from dataclasses import replace

from ortcore_providers import MapType, OptionalType, SequenceType, SparseType, TensorType, ValueType


def without_shape(value_type: ValueType) -> ValueType:
    match value_type:
        case TensorType() | SparseType():
            return type(value_type)(value_type.element_type)
        case SequenceType(element) | OptionalType(element):
            return type(value_type)(without_shape(element))
        case MapType(key, value):
            return MapType(key, without_shape(value))


def content(value_type: ValueType) -> ValueType:
    """Return the type that an optional holds; any other type as it is."""
    return value_type.element if isinstance(value_type, OptionalType) else value_type


def is_scalar(value_type: ValueType) -> bool:
    """Whether it is a tensor with no dimensions, or an optional one."""
    tensor = content(value_type)
    return isinstance(tensor, TensorType) and tensor.shape == ()


def same_kind(a: ValueType, b: ValueType) -> bool:
    """Whether two types are equal but for shapes. An optional passes for its content."""
    return without_shape(content(a)) == without_shape(content(b))


def either(a: ValueType, b: ValueType) -> ValueType:
    """Return what holds for a value of one of two types of the same kind."""
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return without_shape(b if isinstance(b, OptionalType) else a)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return without_shape(a)
    pairs = zip(a.shape, b.shape, strict=True)
    return replace(a, shape=tuple(x if x == y else None for x, y in pairs))


def conflict(a: ValueType, b: ValueType) -> bool:
    """Whether no tensor can have both shapes."""
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return False
    if a.shape is None or b.shape is None:
        return False
    return len(a.shape) != len(b.shape) or any(
        isinstance(x, int) and isinstance(y, int) and x != y
        for x, y in zip(a.shape, b.shape, strict=True)
    )
