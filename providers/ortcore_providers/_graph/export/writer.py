"""Writes a graph as protocol buffers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import onnx

from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export import schemas
from ortcore_providers._graph.graph import Graph, Node, Value
from ortcore_providers._graph.value_types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)

_MIN_EXTERNAL_NBYTES = 4096  # Shape inference reads small constants, and only from the model.
_OLDEST_IR = 4  # Before it, every initializer had to be an input too.
_IR_BY_LAST_TYPE = {
    ElementType.BFLOAT16: _OLDEST_IR,
    ElementType.FLOAT8E5M2FNUZ: 9,
    ElementType.INT4: 10,
    ElementType.FLOAT4E2M1: 11,
    ElementType.FLOAT8E8M0: 12,
    ElementType.INT2: 13,
}
"""Element types are numbered in the order in which IR versions added them."""


def write_model(graph: Graph, external: dict[str, Constant] | None = None) -> onnx.ModelProto:
    """Write a graph whose nodes have been converted to its `opsets`."""
    model = onnx.ModelProto(producer_name="ortcore")
    for domain, version in graph.opsets.items():
        model.opset_import.add(domain=domain, version=version)
    _Writer(graph, model.graph, external).write(graph, model.graph)
    model.ir_version = _ir_version(graph)
    return model


def _ir_version(graph: Graph) -> int:
    """Return the lowest IR version that has the graph's opsets and element types."""
    # Each row is a release of ONNX: its name, IR version, opset and ML opset.
    opset, ml_opset = graph.opsets[""], graph.opsets.get(schemas.ML, 1)
    releases = onnx.helper.VERSION_TABLE
    for_opsets = min(row[1] for row in releases if row[2] >= opset and row[3] >= ml_opset)
    values = itertools.chain(graph.inputs, *(node.reads + node.writes for node in graph.walk()))
    newest = max((value.element_type or 0 for value in values), default=0)
    fitting = (version for last, version in _IR_BY_LAST_TYPE.items() if newest <= last)
    return max(for_opsets, min(fitting, default=onnx.IR_VERSION))


class _Writer:
    def __init__(
        self, root: Graph, root_proto: onnx.GraphProto, external: dict[str, Constant] | None
    ) -> None:
        self._external = external
        self._root = root
        self._root_proto = root_proto
        self._names: dict[Value, str] = {}
        self._taken = {""}
        self._node_names: set[str] = set()
        self._serials = itertools.count(1)
        # An output that copies a constant or an earlier output leaves the name to the original.
        copied = [
            node.reads[0]
            for value in root.outputs
            if (node := root.producer(value)) and [v.name for v in node.reads] == [value.name]
        ]
        for value in (*root.inputs, *copied, *root.outputs):
            self._name(value)
        # A constant goes in the one graph that reads it, or else where all of them can see it.
        self._owners: dict[Value, Graph] = {}
        for graph in (root, *(body for node in root.walk() for body in node.subgraphs)):
            for value in _constants(graph):
                self._owners[value] = graph if self._owners.get(value, graph) is graph else root

    def write(self, graph: Graph, proto: onnx.GraphProto) -> None:
        proto.name = graph.name or "graph"
        for value in graph.inputs:
            _write_type(value.type, proto.input.add(name=self._name(value)).type)
        for value in _constants(graph):
            if (owner := self._owners.pop(value, None)) and value.constant is not None:
                if self._external is not None and value.constant.nbytes >= _MIN_EXTERNAL_NBYTES:
                    tensor = self._root_proto.initializer.add()
                    _write_reference(value.constant, tensor, self._external)
                else:
                    tensor = (self._root_proto if owner is self._root else proto).initializer.add()
                    _write_tensor(value.constant, tensor)
                tensor.name = self._name(value)
        for node in graph.nodes:
            self._write_node(node, proto.node.add())
            for value in node.writes:
                if not graph.is_output(value):
                    _write_type(value.type, proto.value_info.add(name=self._name(value)).type)
        for value in graph.outputs:
            _write_type(value.type, proto.output.add(name=self._name(value)).type)

    def _write_node(self, node: Node, proto: onnx.NodeProto) -> None:
        proto.op_type, proto.domain = node.op_type, node.domain
        if node.name:  # onnxruntime refuses a graph in which two nodes have one name.
            proto.name = self._unique(node.name, self._node_names)
        proto.input.extend("" if value is None else self._name(value) for value in node.inputs)
        proto.output.extend("" if value is None else self._name(value) for value in node.outputs)
        declared: dict[str, str] = {}
        if schema := schemas.find(node.domain, node.op_type, self._root.opsets[node.domain]):
            declared = schema.kinds
            proto.input.extend([""] * (schema.min_inputs - len(node.inputs)))
        repeats = node.operator in ("Loop", "Scan")
        for name, value in node.attributes.items():
            if repeats and name not in declared:
                continue
            attribute = proto.attribute.add(name=name)
            # Only the schema can tell 1 from 1.0, and the type of an empty list.
            kind = declared.get(name) or _attribute_kind(value)
            attribute.type = getattr(onnx.AttributeProto, kind)
            self._write_attribute(value, kind, attribute)
            if repeats and kind == "GRAPH":
                _declare_items(node, attribute.g)

    def _write_attribute(self, value: Any, kind: str, proto: onnx.AttributeProto) -> None:
        match kind:
            case "INT":
                proto.i = int(value)
            case "FLOAT":
                proto.f = value
            case "STRING":
                proto.s = _encode(value)
            case "TENSOR":
                _write_tensor(value, proto.t)
            case "GRAPH":
                self.write(value, proto.g)
            case "TYPE_PROTO":
                _write_type(value, proto.tp)
            case "INTS":
                proto.ints.extend(value)
            case "FLOATS":
                proto.floats.extend(value)
            case "STRINGS":
                proto.strings.extend(map(_encode, value))
            case "TENSORS":
                for item in value:
                    _write_tensor(item, proto.tensors.add())
            case "GRAPHS":
                for item in value:
                    self.write(item, proto.graphs.add())
            case "TYPE_PROTOS":
                for item in value:
                    _write_type(item, proto.type_protos.add())

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._unique(value.name, self._taken)
        return self._names[value]

    def _unique(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            name = f"{stem}~{next(self._serials)}"
        taken.add(name)
        return name


def _declare_items(node: Node, body: onnx.GraphProto) -> None:
    """ONNX has each `item_shape_N` of a Loop or Scan as the shape of an output of its body."""
    first = len(body.input) - node.attributes.get("num_scan_inputs", 1)
    for index, output in enumerate(body.output[first:]):
        if sizes := node.attributes.get(f"item_shape_{index}"):
            output.type.tensor_type.ClearField("shape")
            for size in sizes:
                output.type.tensor_type.shape.dim.add(dim_value=size or None)


def _constants(graph: Graph) -> Iterator[Value]:
    used = itertools.chain(graph.outputs, *(node.reads for node in graph.nodes))
    return (value for value in used if value.constant is not None)


def _attribute_kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return _attribute_kind(value[0]) + "S" if value else "INTS"
    kinds = {int: "INT", float: "FLOAT", str: "STRING", Constant: "TENSOR", Graph: "GRAPH"}
    return next((kind for cls, kind in kinds.items() if isinstance(value, cls)), "TYPE_PROTO")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _write_tensor(constant: Constant, proto: onnx.TensorProto) -> None:
    proto.data_type = int(constant.element_type)
    proto.dims.extend(constant.shape)
    if constant.element_type.bits:
        tensor = constant.read()
        proto.raw_data = tensor.buffer.numpy()[: tensor.nbytes].tobytes()
    else:
        proto.string_data.extend(map(_encode, constant.numpy().flat))


def _write_reference(
    constant: Constant, proto: onnx.TensorProto, external: dict[str, Constant]
) -> None:
    location = f"weight{len(external)}.bin"
    external[location] = constant
    proto.data_type = int(constant.element_type)
    proto.dims.extend(constant.shape)
    proto.data_location = onnx.TensorProto.EXTERNAL
    proto.external_data.add(key="location", value=location)


def _write_type(value_type: ValueType, proto: onnx.TypeProto) -> None:
    match value_type:
        case TensorType(element_type, shape) | SparseType(element_type, shape):
            dense = isinstance(value_type, TensorType)
            tensor = proto.tensor_type if dense else proto.sparse_tensor_type
            tensor.elem_type = int(element_type)
            if shape is not None:
                tensor.shape.SetInParent()
                for size in shape:
                    tensor.shape.dim.add(dim_value=size if isinstance(size, int) else None)
        case SequenceType(element):
            _write_type(element, proto.sequence_type.elem_type)
        case OptionalType(element):
            _write_type(element, proto.optional_type.elem_type)
        case MapType(key, value):
            proto.map_type.key_type = int(key)
            _write_type(value, proto.map_type.value_type)
