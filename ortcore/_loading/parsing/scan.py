"""Parses a model without its weights, by walking protobuf's wire format.

The data of each large tensor is cut out, and its place in the source is left in the tensor's
`segment` field, which ONNX does not otherwise use. Field numbers are those of onnx.proto.

A long list attribute of a tree ensemble is cut out whole and decoded alone, as that takes
several times a list's size. It leaves an attribute with no name, whose tensor has its place.
"""

from __future__ import annotations

from typing import TypeVar

from ortcore._loading import limits
from ortcore._loading.files.diagnosis import not_a_model
from ortcore._loading.files.sources import Source
from ortcore._loading.parsing.messages import AttributeProto, Message, ModelProto, decode
from ortcore.errors import InvalidGraph

_Message = TypeVar("_Message", bound=Message)

SMALL_BYTES = 1024
"""Data up to this size is held in memory, and so outlives the file."""

_WINDOW_BYTES = 8192
_LONG_LIST_BYTES = 16 << 10
_OP_TYPE, _ATTRIBUTE_TENSOR = 4, 5
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_HEADER = 20  # Two varints.
_SEGMENT, _SEGMENT_BEGIN, _SEGMENT_END = 3, 1, 2

# For each message, the fields through which a tensor can be reached.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
# Packed floats and doubles are laid out just as raw data is.
_DATA_FIELDS = {4: "float_data", 9: "raw_data", 10: "double_data"}
# Fields that may repeat millions of times. Messages with these are left whole for the decoder.
_LISTS = {"attribute": {7, 8, 9}, "tensor": {5, 6, 7, 11}}


class Skeleton:
    """A model whose large tensors are still in `source`."""

    def __init__(self, source: Source) -> None:
        scanner = _Scanner(source)
        self.source = source
        self._data = scanner.message("model", 0, source.size, 0)
        self.cuts = scanner.cuts
        """The field that each range of the source was cut from."""
        self._lists = scanner.lists

    def parse(self) -> ModelProto:
        """Parse the model, once."""
        data, self._data = self._data, b""
        proto = self._decode(ModelProto, data)
        if not proto.has("graph"):
            raise not_a_model(self.source, "it has no graph")
        if not proto.opset_import and proto.ir_version not in (1, 2):
            raise not_a_model(self.source, "it names no opset")
        return proto

    def cut_list(self, stand_in: AttributeProto) -> AttributeProto | None:
        """Return the list attribute that was cut out, if `stand_in` holds its place."""
        start, end = stand_in.t.segment.begin, stand_in.t.segment.end
        if (start, end) not in self._lists:
            return None
        return self._decode(AttributeProto, self.source.read(start, end - start))

    def _decode(self, message: type[_Message], data: bytes) -> _Message:
        try:
            return decode(message, data)
        except RecursionError:
            raise _too_deep() from None
        except OverflowError:
            raise _too_many() from None
        except ValueError as fault:
            raise not_a_model(self.source, str(fault)) from None


class _Scanner:
    def __init__(self, source: Source) -> None:
        self.cuts: dict[tuple[int, int], str] = {}
        self.lists: set[tuple[int, int]] = set()
        self._source = source
        self._window = b""
        self._window_start = 0
        self._fields = 0
        self._kept_bytes = 0

    def message(self, kind: str, start: int, end: int, depth: int, of_trees: bool = False) -> bytes:
        """Return the message at [start, end), without the data of its large tensors."""
        if depth > 3 * limits.MAX_NESTING + 6:  # A level is a graph, a node and an attribute.
            raise _too_deep()
        children, lists = _CHILDREN[kind], _LISTS.get(kind, ())
        pieces: list[bytes] = []
        data_fields: list[tuple[int, int, int, int]] = []
        position = copied = start
        while position < end:
            number, content, after = self._field(position, end)
            if of_trees and number in lists and end - start > _LONG_LIST_BYTES:
                self._count_kept(end - start)
                self.lists.add((start, end))
                return _delimited(_ATTRIBUTE_TENSOR, _segment(start, end))
            if kind == "node" and number == _OP_TYPE:
                of_trees = self._read(content, after).startswith(b"TreeEnsemble")
            if number in lists or len(data_fields) > 1:
                return self._keep(start, end)
            if kind == "tensor" and number in _DATA_FIELDS:
                data_fields.append((number, position, content, after))
            elif number in children and after - content > SMALL_BYTES:
                pieces.append(self._keep(copied, position))
                inner = self.message(
                    children[number], content, after, depth + 1, of_trees and kind == "node"
                )
                pieces.append(_delimited(number, inner))
                copied = after
            position = after
        if len(data_fields) == 1:
            number, position, content, after = data_fields[0]
            if after - content > SMALL_BYTES:
                self.cuts[content, after] = _DATA_FIELDS[number]
                pieces += [self._keep(start, position), _segment(content, after)]
                copied = after
        pieces.append(self._keep(copied, end))
        return b"".join(pieces)

    def _field(self, position: int, end: int) -> tuple[int, int, int]:
        """Return the number of the field at `position`, where its content starts, and its end."""
        self._fields += 1
        if self._fields > limits.MAX_FIELDS:
            raise _too_many()
        index = position - self._window_start
        if not 0 <= index <= len(self._window) - _LONGEST_HEADER:
            nbytes = min(_WINDOW_BYTES, self._source.size - position)
            self._window = self._source.read(position, nbytes) + bytes(_LONGEST_HEADER)
            self._window = self._window[: max(nbytes, _LONGEST_HEADER)]
            self._window_start, index = position, 0
        tag, index = self._varint(index)
        wire_type, length = tag & 7, 0
        if tag < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise not_a_model(self._source, f"byte {position} does not start a protobuf field")
        if wire_type == _DELIMITED:
            length, index = self._varint(index)
        elif wire_type == _VARINT:
            _, index = self._varint(index)
        else:
            length = 8 if wire_type == _FIXED64 else 4
        content = self._window_start + index
        if content + length > end:
            fault = f"the field at byte {position} ends at byte {content + length}, past {end}"
            raise not_a_model(self._source, fault)
        return tag >> 3, content, content + length

    def _varint(self, index: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._window[index]
            index += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, index
        raise not_a_model(self._source, f"the number before byte {index} does not end")

    def _keep(self, start: int, end: int) -> bytes:
        self._count_kept(end - start)
        return self._read(start, end)

    def _count_kept(self, nbytes: int) -> None:
        self._kept_bytes += nbytes
        if self._kept_bytes > limits.MAX_STRUCTURE_BYTES:
            raise InvalidGraph(
                "The model holds more than 2 GB besides raw weights, which is protobuf's limit. "
                "Store its tensors as raw or external data."
            )

    def _read(self, start: int, end: int) -> bytes:
        index = start - self._window_start
        if start == end or 0 <= index <= len(self._window) - (end - start):
            return self._window[index : index + end - start]
        return self._source.read(start, end - start)


def _segment(start: int, end: int) -> bytes:
    return _delimited(_SEGMENT, _varints(_SEGMENT_BEGIN << 3, start, _SEGMENT_END << 3, end))


def _delimited(number: int, content: bytes) -> bytes:
    return _varints(number << 3 | _DELIMITED, len(content)) + content


def _varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def _too_many() -> InvalidGraph:
    return InvalidGraph(
        f"The model has more than {limits.MAX_FIELDS:,} nodes, tensors and other entries, which "
        "is the limit."
    )


def _too_deep() -> InvalidGraph:
    return InvalidGraph(
        f"The model's subgraphs or types are nested too deeply; the limit is {limits.MAX_NESTING}."
    )
