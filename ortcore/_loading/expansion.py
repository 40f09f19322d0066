"""Replaces a node by the body that ONNX defines it with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import defs

from ortcore._loading.builder import Builder, Names
from ortcore._loading.functions import Functions
from ortcore._loading.inference import Inference
from ortcore._loading.opsets.schemas import NEWEST, canonical
from ortcore._loading.parsing.graphs import Parser
from ortcore._loading.parsing.messages import FunctionProto, decode
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore._loading.parsing.tensors import Tensors
from ortcore._loading.reader import Reader, Scope
from ortcore.errors import InvalidGraph
from ortcore_providers import Graph, Node, Value, to_onnx
from ortcore_providers._for_core import Schema, without_dead_nodes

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
    proto.output = [name for name, value in zip(proto.output, node.outputs, strict=False) if value]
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
    # Some nodes may serve only outputs that were omitted.
    return list(without_dead_nodes(Graph(tuple(builder.nodes), (), node.writes)).nodes)


def _definition(node: Node, operator: Schema) -> FunctionProto | None:
    schema: Any = defs.get_schema(node.op_type, operator.version, node.domain)
    if schema.has_function:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        alone = to_onnx(_alone(node)).graph
        types = {info.name: info.type.SerializeToString() for info in alone.input}
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                alone.node[0].SerializeToString(),
                [types.get(name, b"") for name in alone.node[0].input],
            )
        except Exception:  # ONNX refuses these operands, with any of several unrelated classes.
            return None
    else:
        return None
    proto = decode(FunctionProto, data)
    return proto if proto.node else None


def _alone(node: Node) -> Graph:
    """Return a graph of just this node, with no weights, and with stand-ins for its subgraphs."""
    attributes = dict(node.attributes)
    for name, body in node.attributes.items():
        if isinstance(body, Graph):
            call = Node(name, body.inputs, body.outputs, domain=_STAND_IN)
            attributes[name] = _alone(call)
    inputs, outputs = (
        tuple(v and Value(f"{node.op_type}_{side}{i}", v.type) for i, v in enumerate(values))
        for side, values in (("input", node.inputs), ("output", node.outputs))
    )
    alone = Node(node.op_type, inputs, outputs, attributes, node.domain)
    return Graph((alone,), tuple(filter(None, inputs)), alone.writes)
