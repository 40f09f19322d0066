"""Replaces a node by the body that ONNX defines it with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from ortcore._loading.builder import Builder, Names
from ortcore._loading.functions import Functions
from ortcore._loading.inference import Inference
from ortcore._loading.opsets.schemas import NEWEST, Schema, canonical
from ortcore._loading.parsing.graphs import Parser
from ortcore._loading.parsing.protos import add_attributes, type_to_proto
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore._loading.parsing.tensors import Tensors
from ortcore._loading.reader import Reader, Scope
from ortcore.errors import InvalidGraph
from ortcore_providers import Graph, Node, Value

# ONNX copies a node's subgraphs into the body. It is given stand-ins, each one node of this domain.
_STAND_IN = "ortcore.subgraph"


class _Reader(Reader):
    def __init__(self, node: Node, parser: Parser) -> None:
        super().__init__(Functions((), parser), Names(v.name for v in node.reads + node.writes))
        self._node = node

    def read_node(self, node: RawNode, scope: Scope, builder: Builder) -> Sequence[Value | None]:
        if node.domain != _STAND_IN:
            return super().read_node(node, scope, builder)
        inputs = [value for name in node.inputs if (value := scope.find(name, node))]
        return builder.copy(self._node.attributes[node.op_type], inputs, {})


def expand(node: Node, opsets: Mapping[str, int]) -> list[Node] | None:
    operator = canonical(node.domain, node.op_type)
    proto = _definition(node, operator) if operator and node.writes else None
    if operator is None or proto is None:
        return None
    parser = Parser(Tensors())
    attributes = {
        name: Attribute(operator.kinds[name], value)
        for name, value in {**operator.defaults, **node.attributes}.items()
    }
    wanted = [formal for formal, value in zip(proto.output, node.outputs, strict=False) if value]
    del proto.output[:]
    proto.output.extend(wanted)
    names = [value.name for value in node.writes]
    # A value's name is unique in its model, so those made from it are too.
    prefix = f"{node.writes[0].name}::{node.op_type}::"
    existing = {value.name: value for value in node.writes}
    builder = Builder(Inference(dict), existing=existing, opsets=opsets)
    try:
        results = _Reader(node, parser).call(
            parser.function(proto),
            node.inputs,
            names,
            attributes,
            Scope(NEWEST, prefix=prefix),
            builder,
        )
    except InvalidGraph:  # Some bodies do not hold for every type that their operator takes.
        return None
    for result, output in zip(results, node.writes, strict=True):
        if result is not output:
            builder.add("Identity", [result], [output.name], {}, "", prefix + output.name)
    return _needed(builder.nodes, node.writes)


def _definition(node: Node, operator: Schema) -> onnx.FunctionProto | None:
    schema: Any = operator.schema
    if schema.has_function:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        types = [onnx.TypeProto() if v is None else type_to_proto(v.type) for v in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                _describe(node, operator).SerializeToString(),
                [entry.SerializeToString() for entry in types],
            )
        except Exception:  # ONNX refuses these operands, with any of several unrelated classes.
            return None
    else:
        return None
    proto = onnx.FunctionProto.FromString(data)
    return proto if proto.node else None


def _describe(node: Node, operator: Schema) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if v is None else f"input{i}" for i, v in enumerate(node.inputs))
    proto.output.extend("" if v is None else f"output{i}" for i, v in enumerate(node.outputs))
    attributes = {
        name: _stand_in(name, value) if isinstance(value, Graph) else value
        for name, value in node.attributes.items()
    }
    add_attributes(proto, attributes, operator.kinds)
    return proto


def _stand_in(name: str, graph: Graph) -> onnx.GraphProto:
    inputs, outputs = (
        [
            helper.make_value_info(f"{name}_{side}{index}", type_to_proto(value.type))
            for index, value in enumerate(values)
        ]
        for side, values in (("input", graph.inputs), ("output", graph.outputs))
    )
    call = helper.make_node(
        name, [info.name for info in inputs], [info.name for info in outputs], domain=_STAND_IN
    )
    return helper.make_graph([call], name, inputs, outputs)


def _needed(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Drop the nodes that serve only outputs which were omitted."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.writes):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]
