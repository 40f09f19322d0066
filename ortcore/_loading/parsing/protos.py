"""Reads types and attributes from their protobuf forms."""

from __future__ import annotations

from typing import Any

from ortcore._loading import limits
from ortcore._loading.parsing.compact_lists import CompactList
from ortcore._loading.parsing.messages import AttributeProto, Dimension, TypeProto
from ortcore.errors import InvalidGraph
from ortcore_providers import (
    ElementType,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)

_ELEMENT_TYPES = {int(element_type): element_type for element_type in ElementType}


def element_type_from(number: int, what: str) -> ElementType:
    if number not in _ELEMENT_TYPES:
        raise InvalidGraph(
            f"{what} has element type {number}, but the known ones are "
            f"{min(_ELEMENT_TYPES)} to {max(_ELEMENT_TYPES)}."
        )
    return _ELEMENT_TYPES[number]


def type_from(proto: TypeProto, what: str) -> ValueType | None:
    """Return the type, or None if it or an element type within it is left out."""
    kind = next(iter(vars(proto)), None)  # A file can set only one of its fields.
    if kind is None:
        return None
    inner = getattr(proto, kind)
    if kind in ("tensor_type", "sparse_tensor_type"):
        if not inner.elem_type:
            return None
        shape = None
        if inner.has("shape") and len(inner.shape.dim) <= limits.MAX_RANK:
            shape = tuple([_dimension_from(dimension) for dimension in inner.shape.dim])
        make = TensorType if kind == "tensor_type" else SparseType
        return make(element_type_from(inner.elem_type, what), shape)
    if kind == "opaque_type":
        raise InvalidGraph(f"{what} has an opaque type, which is not supported.")
    content = type_from(inner.value_type if kind == "map_type" else inner.elem_type, what)
    if content is None:
        return None
    if kind == "map_type":
        return MapType(element_type_from(inner.key_type, what), content)
    return SequenceType(content) if kind == "sequence_type" else OptionalType(content)


def _dimension_from(proto: Dimension) -> int | str | None:
    if proto.has("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return proto.dim_param or None


def plain_attribute(proto: AttributeProto, kind: str, compact: bool = False) -> Any:
    """Return the value of an attribute that holds numbers or strings."""
    match kind:
        case "INTS" if compact:
            return CompactList.of_integers(proto.ints)
        case "FLOATS" if compact:
            return CompactList(proto.floats)
        case "STRINGS" if compact:
            return CompactList.of_strings(proto.strings)
        case "INT":
            return proto.i
        case "INTS":
            return tuple(proto.ints.tolist())
        case "FLOAT":
            return proto.f
        case "FLOATS":
            return tuple(proto.floats.tolist())
        case "STRING":  # Custom operators keep binary data in these.
            return proto.s.decode(errors="surrogateescape")
        case _:
            return tuple([entry.decode(errors="surrogateescape") for entry in proto.strings])
