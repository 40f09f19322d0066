"""A simplified model as JSON. Small constants are stored inline, and large ones by index."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore._loading import Model, ModelMetadata
from ortcore._loading.parsing.compact_lists import CompactList
from ortcore._memory.weights import SMALLEST_SHARED_NBYTES
from ortcore_providers import (
    Constant,
    ElementType,
    Graph,
    MapType,
    Node,
    OptionalType,
    SequenceType,
    SparseType,
    Tensor,
    TensorType,
    Value,
    ValueType,
)

REVISION = 3
"""Part of an entry's key, so that a document with another layout is rebuilt and never read."""


class Encoder:
    def __init__(self, model: Model) -> None:
        self.constants: dict[Constant, int] = {}
        """The index of each constant. Their order depends on the model alone."""
        self._values: dict[Value, int] = {}
        self._document = {
            "graph": self._graph(model.graph),
            "opsets": dict(model.graph.opsets),
            "outputs": [(name, _encode_type(declared)) for name, declared in model.outputs],
            "defaults": [(self._value(v), self._constant(c)) for v, c in model.defaults.items()],
            "metadata": dataclasses.asdict(model.metadata),
            "values": [
                (
                    value.name,
                    _encode_type(value.type),
                    value.constant and self._constant(value.constant),
                )
                for value in self._values
            ],
        }

    def document(self) -> dict[str, Any]:
        constants = [(each.element_type, each.shape, _content(each)) for each in self.constants]
        return {**self._document, "constants": constants}

    def _value(self, value: Value | None) -> int | None:
        return None if value is None else self._values.setdefault(value, len(self._values))

    def _constant(self, constant: Constant) -> int:
        return self.constants.setdefault(constant, len(self.constants))

    def _graph(self, graph: Graph) -> list[Any]:
        nodes = [
            [
                node.op_type,
                [*map(self._value, node.inputs)],
                [*map(self._value, node.outputs)],
                {name: self._attribute(each) for name, each in node.attributes.items()},
                node.domain,
                node.name,
            ]
            for node in graph.nodes
        ]
        inputs, outputs = [*map(self._value, graph.inputs)], [*map(self._value, graph.outputs)]
        return [nodes, inputs, outputs, graph.name]

    def _attribute(self, attribute: Any) -> Any:
        match attribute:
            case int() | float() | str() | CompactList():  # See `encode_list`.
                return attribute
            case tuple():
                return [self._attribute(item) for item in attribute]
            case Constant():
                return {"constant": self._constant(attribute)}
            case Graph():
                return {"graph": self._graph(attribute)}
        return {"type": _encode_type(attribute)}


class Decoder:
    def __init__(self, document: dict[str, Any], read_large: Callable[[int], Tensor]) -> None:
        self._document = document
        self._read_large = read_large
        self.constants = [self._constant(*each) for each in enumerate(document["constants"])]
        self._values = [
            Value(name, _decode_type(declared), None if index is None else self.constants[index])
            for name, declared, index in document["values"]
        ]

    def model(self, close: Callable[[], None]) -> Model:
        document = self._document
        return Model(
            self._graph(*document["graph"]),
            tuple((name, _decode_type(declared)) for name, declared in document["outputs"]),
            {self._values[value]: self.constants[index] for value, index in document["defaults"]},
            ModelMetadata(**document["metadata"]),
            close,
        )

    def _constant(self, index: int, described: list[Any]) -> Constant:
        number, shape, content = described
        element_type, read_large = ElementType(number), self._read_large
        if content is None:
            return Constant(element_type, shape, lambda: read_large(index))
        if element_type is ElementType.STRING:
            return Constant.from_numpy(np.array(content, object).reshape(shape))
        raw = Tensor.from_numpy(np.frombuffer(base64.b64decode(content), np.uint8).copy())
        tensor = Tensor(raw.buffer, element_type, shape)
        return Constant(element_type, shape, lambda: tensor)

    def _graph(self, nodes: list[Any], inputs: list[int], outputs: list[int], name: str) -> Graph:
        decoded = tuple(
            Node(
                op_type,
                self._operands(reads),
                self._operands(writes),
                {key: self._attribute(each) for key, each in attributes.items()},
                *names,
            )
            for op_type, reads, writes, attributes, *names in nodes
        )
        opsets = self._document["opsets"]
        return Graph(decoded, self._operands(inputs), self._operands(outputs), name, opsets)

    def _operands(self, indices: list[Any]) -> tuple[Any, ...]:
        return tuple(None if index is None else self._values[index] for index in indices)

    def _attribute(self, attribute: Any) -> Any:
        match attribute:
            case list():
                return tuple(self._attribute(item) for item in attribute)
            case {"entries": content, "dtype": dtype, "words": words}:
                return CompactList(np.frombuffer(base64.b64decode(content), dtype), words)
            case {"constant": index}:
                return self.constants[index]
            case {"graph": graph}:
                return self._graph(*graph)
            case {"type": declared}:
                return _decode_type(declared)
        return attribute


def encode_list(items: CompactList) -> dict[str, Any]:
    """Return a long list's JSON form. It is made only while writing, to keep peak memory low."""
    content = base64.b64encode(items.entries.data).decode()
    return {"entries": content, "dtype": items.entries.dtype.str, "words": items.words}


def is_large(constant: Constant) -> bool:
    """Whether the constant is too large to be stored inline."""
    return constant.nbytes >= SMALLEST_SHARED_NBYTES  # Strings count as no bytes.


def _content(constant: Constant) -> Any:
    if constant.element_type is ElementType.STRING:
        return constant.numpy().ravel().tolist()
    if is_large(constant):
        return None
    return base64.b64encode(constant.read().buffer.numpy().data).decode()


def _encode_type(declared: ValueType) -> list[Any]:
    match declared:
        case TensorType(element_type, shape):
            return ["tensor", element_type, shape]
        case SparseType(element_type, shape):
            return ["sparse", element_type, shape]
        case SequenceType(element):
            return ["sequence", _encode_type(element)]
        case OptionalType(element):
            return ["optional", _encode_type(element)]
        case MapType(key, value):
            return ["map", key, _encode_type(value)]


def _decode_type(encoded: list[Any]) -> ValueType:
    kind, *parts = encoded
    if kind in ("tensor", "sparse"):
        shape = None if parts[1] is None else tuple(parts[1])
        return (TensorType if kind == "tensor" else SparseType)(ElementType(parts[0]), shape)
    if kind == "map":
        return MapType(ElementType(parts[0]), _decode_type(parts[1]))
    return (SequenceType if kind == "sequence" else OptionalType)(_decode_type(parts[0]))
