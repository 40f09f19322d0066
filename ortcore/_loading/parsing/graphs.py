"""Reads graphs and functions out of protobuf into plain records, with their nodes in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from ortcore._loading import limits
from ortcore._loading.model import EP_CONTEXT, OUTPUT_TYPES
from ortcore._loading.parsing.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetId,
    TensorTypeProto,
    ValueInfoProto,
    decode,
)
from ortcore._loading.parsing.ordering import in_order
from ortcore._loading.parsing.protos import plain_attribute, type_from
from ortcore._loading.parsing.records import Attribute, Function, RawGraph, RawNode, Reference
from ortcore._loading.parsing.tensors import Tensors
from ortcore.errors import InvalidGraph
from ortcore_providers import Constant, import_atomically

# The kinds of attribute, by their numbers in onnx.proto.
_KIND_NAMES = """FLOAT INT STRING TENSOR GRAPH FLOATS INTS STRINGS TENSORS GRAPHS SPARSE_TENSOR
    SPARSE_TENSORS TYPE_PROTO TYPE_PROTOS"""
_KINDS = dict(enumerate(_KIND_NAMES.split(), 1))
_PLAIN_KINDS = frozenset({"FLOAT", "INT", "STRING", "FLOATS", "INTS", "STRINGS"})
_KIND_NUMBERS = {"f": 1, "i": 2, "s": 3, "t": 4, "g": 5, "floats": 6, "ints": 7, "strings": 8}


def canonical_domain(domain: str) -> str:
    return "" if domain in ("", "ai.onnx") else domain


def parse_opsets(imports: Iterable[OperatorSetId]) -> dict[str, int]:
    """Return the version of each domain. Of a domain that is listed twice, the last counts."""
    return {canonical_domain(entry.domain): entry.version for entry in imports}


class Parser:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._nodes = 0

    def graph(
        self, proto: GraphProto, replacements: Mapping[str, Constant] | None = None
    ) -> RawGraph:
        """`replacements` stand in for initializers, whose own data is then never looked for."""
        initializers = dict(replacements or {})
        for dense in proto.initializer:
            if not replacements or dense.name not in replacements:
                initializers[dense.name] = self._tensors.dense(dense, dense.name)
        for sparse in proto.sparse_initializer:
            if not replacements or sparse.values.name not in replacements:
                name = sparse.values.name
                initializers[name] = self._tensors.sparse(sparse, name)
        inputs = [info.name for info in proto.input]
        outputs = [info.name for info in proto.output]
        nodes, free = in_order(self._parse_nodes(proto.node), inputs, initializers, outputs)
        if programs := [n for n in nodes if n.op_type == "EPContext" and n.operator == EP_CONTEXT]:
            self._complete_programs(programs, proto)
        types = [type_from(info.type, f"Input {info.name!r}") for info in proto.input]
        shapes = [_declared_shape(info.type.tensor_type) for info in proto.output]
        return RawGraph(proto.name, inputs, types, initializers, nodes, outputs, free, shapes)

    def function(self, proto: FunctionProto) -> Function:
        name, inputs, outputs = proto.name, list(proto.input), list(proto.output)
        nodes, free = in_order(self._parse_nodes(proto.node), inputs, (), outputs)
        if free:
            raise InvalidGraph(f"Function {name!r} reads {free[0]!r}, which it does not define.")
        for node in nodes:
            node.attributes.pop(OUTPUT_TYPES, None)  # Only the parser may set it.
        body = RawGraph(name, inputs, [None] * len(inputs), {}, nodes, outputs, free)
        defaults = {entry.name: self._attribute(entry) for entry in proto.attribute_proto}
        return Function(body, defaults, parse_opsets(proto.opset_import))

    def _complete_programs(self, nodes: Sequence[RawNode], graph: GraphProto) -> None:
        import_atomically("ortcore._loading.parsing.ep_context")
        from ortcore._loading.parsing.ep_context import complete

        infos = chain((decode(ValueInfoProto, each) for each in graph.value_info), graph.output)
        try:
            declared = {info.name: type_from(info.type, repr(info.name)) for info in infos}
        except OverflowError:
            raise InvalidGraph("The model declares a type of millions of dimensions.") from None
        assert self._tensors.external, "Only a model's own file has such nodes."
        for node in nodes:
            complete(node, declared, self._tensors.external)

    def _parse_nodes(self, protos: Sequence[NodeProto]) -> list[RawNode]:
        self._nodes += len(protos)
        if self._nodes > limits.MAX_NODES:
            raise InvalidGraph(f"The model has more nodes than the limit of {limits.MAX_NODES:,}.")
        return [self._node(proto) for proto in protos]

    def _node(self, proto: NodeProto) -> RawNode:
        node = RawNode(
            proto.op_type,
            canonical_domain(proto.domain),
            proto.overload,
            proto.name,
            list(proto.input),
            list(proto.output),
            {},
            [],
        )
        for given in proto.attribute:
            entry = given if given.name else self._tensors.cut_list(given) or given
            name = entry.name
            if name in node.attributes:
                raise InvalidGraph(f"{node} has the attribute {name!r} twice.")
            node.attributes[name] = attribute = self._attribute(entry, node, entry is not given)
            if isinstance(attribute.value, RawGraph):
                node.graphs.append(attribute.value)
        return node

    def _attribute(
        self, proto: AttributeProto, node: RawNode | None = None, compact: bool = False
    ) -> Attribute:
        kind = _KINDS.get(proto.type, "UNDEFINED")
        if proto.ref_attr_name:
            return Attribute(kind, Reference(proto.ref_attr_name))
        if kind == "UNDEFINED":  # The earliest files omit it, so it follows from the field in use.
            kind = _KINDS.get(max((_KIND_NUMBERS.get(f, 0) for f in vars(proto)), default=0), kind)
        if kind in _PLAIN_KINDS:
            return Attribute(kind, plain_attribute(proto, kind, compact))
        name = node.outputs[0] if node and node.outputs else proto.name
        value: Any = None
        match kind:
            case "TENSOR":
                value = self._tensors.dense(proto.t, name)
            case "TENSORS":
                value = tuple(self._tensors.dense(entry, name) for entry in proto.tensors)
            case "SPARSE_TENSOR":
                value = self._tensors.sparse(proto.sparse_tensor, name)
            case "SPARSE_TENSORS":
                value = tuple(self._tensors.sparse(entry, name) for entry in proto.sparse_tensors)
            case "GRAPH":
                value = self.graph(proto.g)
            case "TYPE_PROTO":
                value = type_from(proto.tp, f"Attribute {proto.name!r}")
            case "TYPE_PROTOS":
                types = [type_from(entry, f"Attribute {name!r}") for entry in proto.type_protos]
                value = tuple(types) if all(types) else None
        if value is None:
            raise InvalidGraph(
                f"The attribute {proto.name!r} of {node or 'a function'} has no value, an "
                "incomplete type, or a list of graphs, which is not supported."
            )
        return Attribute(kind, value)


def _declared_shape(tensor: TensorTypeProto) -> tuple[int, ...] | None:
    if not tensor.has("shape"):
        return None
    return tuple(max(dimension.dim_value, 0) for dimension in tensor.shape.dim)
