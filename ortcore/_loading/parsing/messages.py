"""The messages of onnx.proto, with the fields that the loader reads, and their decoder.

Importing `onnx` and protobuf would take longer than loading most models. A field that the file
leaves out reads as zero, or as an empty string, list or message.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ortcore._loading import limits
from ortcore_providers import Array
from ortcore_providers._for_core import ProtobufDecoder

_ZEROS = {"int32": 0, "int64": 0, "float": 0.0, "double": 0.0, "string": "", "bytes": b""}
_DTYPES = {"int32": np.int32, "int64": np.int64, "float": np.float32, "double": np.float64}


class _Field(NamedTuple):
    number: int
    kind: str
    role: str


def _field(number: int, kind: str, role: str = "single") -> Any:
    """Declare a field. `ProtobufDecoder` describes the kinds and roles."""
    return _Field(number, kind, role)


class Message:
    def has(self, field: str) -> bool:
        """Whether the file sets a field, even if only to zero."""
        return field in vars(self)


class Unread(Message):
    """Any message of which the loader reads nothing."""


class Entry(Message):
    key: str = _field(1, "string")
    value: str = _field(2, "string")


class OperatorSetId(Message):
    domain: str = _field(1, "string")
    version: int = _field(2, "int64")


class Dimension(Message):
    dim_value: int = _field(1, "int64", "choice")
    dim_param: str = _field(2, "string", "choice")
    denotation: str = _field(3, "string")


class ShapeProto(Message):
    dim: Sequence[Dimension] = _field(1, "Dimension", "repeated")


class TensorTypeProto(Message):
    """The type of a dense or a sparse tensor."""

    elem_type: int = _field(1, "int32")
    shape: ShapeProto = _field(2, "ShapeProto")


class ContainerTypeProto(Message):
    """The type of a sequence or an optional."""

    elem_type: TypeProto = _field(1, "TypeProto")


class MapTypeProto(Message):
    key_type: int = _field(1, "int32")
    value_type: TypeProto = _field(2, "TypeProto")


class TypeProto(Message):
    tensor_type: TensorTypeProto = _field(1, "TensorTypeProto", "choice")
    sequence_type: ContainerTypeProto = _field(4, "ContainerTypeProto", "choice")
    map_type: MapTypeProto = _field(5, "MapTypeProto", "choice")
    opaque_type: Unread = _field(7, "Unread", "choice")
    sparse_tensor_type: TensorTypeProto = _field(8, "TensorTypeProto", "choice")
    optional_type: ContainerTypeProto = _field(9, "ContainerTypeProto", "choice")


class ValueInfoProto(Message):
    name: str = _field(1, "string")
    type: TypeProto = _field(2, "TypeProto")
    metadata_props: None = _field(4, "Unread", "unused")


class Segment(Message):
    begin: int = _field(1, "int64")
    end: int = _field(2, "int64")


class TensorProto(Message):
    EXTERNAL = 1

    dims: Array = _field(1, "int64", "repeated")
    data_type: int = _field(2, "int32")
    segment: Segment = _field(3, "Segment")
    float_data: Array = _field(4, "float", "repeated")
    int32_data: Array = _field(5, "int32", "repeated")
    string_data: Sequence[bytes] = _field(6, "bytes", "repeated")
    int64_data: Array = _field(7, "int64", "repeated")
    name: str = _field(8, "string")
    raw_data: bytes = _field(9, "bytes")
    double_data: Array = _field(10, "double", "repeated")
    uint64_data: Array = _field(11, "int64", "repeated")  # Only its bytes are used.
    external_data: Sequence[Entry] = _field(13, "Entry", "repeated")
    data_location: int = _field(14, "int32")
    metadata_props: None = _field(16, "Unread", "unused")


class SparseTensorProto(Message):
    values: TensorProto = _field(1, "TensorProto")
    indices: TensorProto = _field(2, "TensorProto")
    dims: Array = _field(3, "int64", "repeated")


class AttributeProto(Message):
    name: str = _field(1, "string")
    f: float = _field(2, "float")
    i: int = _field(3, "int64")
    s: bytes = _field(4, "bytes")
    t: TensorProto = _field(5, "TensorProto")
    g: GraphProto = _field(6, "GraphProto")
    floats: Array = _field(7, "float", "repeated")
    ints: Array = _field(8, "int64", "repeated")
    strings: Sequence[bytes] = _field(9, "bytes", "repeated")
    tensors: Sequence[TensorProto] = _field(10, "TensorProto", "repeated")
    graphs: None = _field(11, "GraphProto", "unused")
    tp: TypeProto = _field(14, "TypeProto")
    type_protos: Sequence[TypeProto] = _field(15, "TypeProto", "repeated")
    type: int = _field(20, "int32")
    ref_attr_name: str = _field(21, "string")
    sparse_tensor: SparseTensorProto = _field(22, "SparseTensorProto")
    sparse_tensors: Sequence[SparseTensorProto] = _field(23, "SparseTensorProto", "repeated")


class NodeProto(Message):
    input: Sequence[str] = _field(1, "string", "repeated")
    output: Sequence[str] = _field(2, "string", "repeated")
    name: str = _field(3, "string")
    op_type: str = _field(4, "string")
    attribute: Sequence[AttributeProto] = _field(5, "AttributeProto", "repeated")
    domain: str = _field(7, "string")
    overload: str = _field(8, "string")
    metadata_props: None = _field(9, "Unread", "unused")
    device_configurations: None = _field(10, "Unread", "unused")


class GraphProto(Message):
    node: Sequence[NodeProto] = _field(1, "NodeProto", "repeated")
    name: str = _field(2, "string")
    initializer: Sequence[TensorProto] = _field(5, "TensorProto", "repeated")
    doc_string: str = _field(10, "string")
    input: Sequence[ValueInfoProto] = _field(11, "ValueInfoProto", "repeated")
    output: Sequence[ValueInfoProto] = _field(12, "ValueInfoProto", "repeated")
    value_info: Sequence[bytes] = _field(13, "ValueInfoProto", "deferred")
    quantization_annotation: None = _field(14, "Unread", "unused")
    sparse_initializer: Sequence[SparseTensorProto] = _field(15, "SparseTensorProto", "repeated")
    metadata_props: None = _field(16, "Unread", "unused")


class FunctionProto(Message):
    name: str = _field(1, "string")
    input: Sequence[str] = _field(4, "string", "repeated")
    output: Sequence[str] = _field(5, "string", "repeated")
    node: Sequence[NodeProto] = _field(7, "NodeProto", "repeated")
    opset_import: Sequence[OperatorSetId] = _field(9, "OperatorSetId", "repeated")
    domain: str = _field(10, "string")
    attribute_proto: Sequence[AttributeProto] = _field(11, "AttributeProto", "repeated")
    value_info: None = _field(12, "ValueInfoProto", "unused")
    overload: str = _field(13, "string")
    metadata_props: None = _field(14, "Unread", "unused")


class ModelProto(Message):
    ir_version: int = _field(1, "int64")
    producer_name: str = _field(2, "string")
    producer_version: str = _field(3, "string")
    domain: str = _field(4, "string")
    model_version: int = _field(5, "int64")
    doc_string: str = _field(6, "string")
    graph: GraphProto = _field(7, "GraphProto")
    opset_import: Sequence[OperatorSetId] = _field(8, "OperatorSetId", "repeated")
    metadata_props: Sequence[Entry] = _field(14, "Entry", "repeated")
    training_info: None = _field(20, "Unread", "unused")
    functions: Sequence[FunctionProto] = _field(25, "FunctionProto", "repeated")
    configuration: None = _field(26, "Unread", "unused")


def _make_decoder() -> ProtobufDecoder:
    """Describe the messages to a decoder, and replace each declaration by its field's default."""
    messages = Message.__subclasses__()
    empty = _ZEROS | {message.__name__: message() for message in messages}
    empty_lists = {kind: np.zeros(0, dtype) for kind, dtype in _DTYPES.items()}
    layouts = []
    for message in messages:
        fields = {name: each for name, each in vars(message).items() if isinstance(each, _Field)}
        layouts.append((message, [(f.number, name, f.kind, f.role) for name, f in fields.items()]))
        for name, (_, kind, role) in fields.items():
            default = empty_lists.get(kind, ()) if role in ("repeated", "deferred") else empty[kind]
            setattr(message, name, None if role == "unused" else default)
    return ProtobufDecoder(layouts)


_DECODER = _make_decoder()
_Message = TypeVar("_Message", bound=Message)


def decode(message: type[_Message], data: bytes) -> _Message:
    """Decode a message. The errors are those of `ProtobufDecoder.decode`."""
    return _DECODER.decode(message, data, limits.MAX_FIELDS)
