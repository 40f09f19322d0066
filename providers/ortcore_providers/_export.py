"""Writes a graph back as an ONNX model, for providers that hand it to another compiler."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ortcore_providers._constant import Constant
from ortcore_providers._graph import ML_OPSET, OPSET, Graph, Node, Value
from ortcore_providers._value_types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)

if TYPE_CHECKING:
    import onnx

_REMOVED_IN_ML_OPSET = ("ai.onnx.ml.TreeEnsembleClassifier", "ai.onnx.ml.TreeEnsembleRegressor")


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """Return a self-contained model at `OPSET`, with the graph's inputs and outputs in order.

    Constants are read now and become initializers. A body's captures follow its own inputs. An
    output that no node writes, or that repeats, is written by an `Identity` under a new name.
    Dimensions lose their names, to which other runtimes give a meaning that they lack here.
    """
    import onnx

    model = onnx.ModelProto(ir_version=onnx.IR_VERSION, producer_name="ortcore")
    _Writer(graph, model.graph).write(graph, model.graph)
    versions = {"": OPSET}
    for node in graph.walk():
        versions.setdefault(node.domain, ML_OPSET if node.domain == "ai.onnx.ml" else 1)
        if node.operator in _REMOVED_IN_ML_OPSET:
            versions[node.domain] = ML_OPSET - 1
    for domain, version in versions.items():
        model.opset_import.add(domain=domain, version=version)
    return model


class _Writer:
    def __init__(self, root: Graph, root_proto: onnx.GraphProto) -> None:
        self._root = root
        self._root_proto = root_proto
        self._names: dict[Value, str] = {}
        self._taken = {""}
        self._serials = itertools.count(1)
        for value in (*root.inputs, *root.captures, *root.outputs):
            self._name(value)
        # A constant goes in the one graph that reads it, or else where all of them can see it.
        self._homes: dict[Value, Graph] = {}
        for graph in (root, *(body for node in root.walk() for body in node.subgraphs)):
            for value in _constants(graph):
                self._homes[value] = graph if self._homes.get(value, graph) is graph else root

    def write(self, graph: Graph, proto: onnx.GraphProto) -> None:
        proto.name = graph.name or "graph"
        for value in graph.inputs + (graph.captures if graph is self._root else ()):
            _write_type(value.type, proto.input.add(name=self._name(value)).type)
        for value in _constants(graph):
            if (home := self._homes.pop(value, None)) and value.constant is not None:
                tensor = (self._root_proto if home is self._root else proto).initializer.add()
                _write_tensor(value.constant, tensor)
                tensor.name = self._name(value)
        for node in graph.nodes:
            self._write_node(node, proto.node.add())
            for value in node.writes:
                if not graph.is_output(value):
                    _write_type(value.type, proto.value_info.add(name=self._name(value)).type)
        seen: set[Value] = set()
        for value in graph.outputs:
            name = self._name(value)
            # Identity is not defined for these, and a model may pass its own input through.
            direct = isinstance(value.type, SparseType | MapType) and graph is self._root
            if not direct and (value in seen or graph.producer(value) is None):
                source, name = name, self._unique(name)
                proto.node.add(op_type="Identity", input=[source], output=[name])
            seen.add(value)
            _write_type(value.type, proto.output.add(name=name).type)

    def _write_node(self, node: Node, proto: onnx.NodeProto) -> None:
        import onnx

        proto.op_type, proto.domain, proto.name = node.op_type, node.domain, node.name
        proto.input.extend("" if value is None else self._name(value) for value in node.inputs)
        proto.output.extend("" if value is None else self._name(value) for value in node.outputs)
        declared: dict[str, Any] = {}
        if node.attributes and onnx.defs.has(node.op_type, node.domain):
            schema = onnx.defs.get_schema(node.op_type, node.domain)
            declared = schema.attributes
            proto.input.extend([""] * (schema.min_input - len(node.inputs)))
        repeats = node.operator in ("Loop", "Scan")
        for name, value in node.attributes.items():
            if repeats and name not in declared:
                continue
            attribute = proto.attribute.add(name=name)
            # Only the schema can tell 1 from 1.0, and the type of an empty list.
            kind = declared[name].type.name if name in declared else _attribute_kind(value)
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
            self._names[value] = self._unique(value.name)
        return self._names[value]

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}~{next(self._serials)}"
        self._taken.add(name)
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
