"""Turns parsed nodes into checked, normalised ones, resolving names and inlining functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortcore._loading import limits
from ortcore._loading.adapters import Upgrader, normalise
from ortcore._loading.builder import Builder, Names
from ortcore._loading.control_flow import Body
from ortcore._loading.functions import Functions, too_deep
from ortcore._loading.model import EP_CONTEXT, OUTPUT_TYPES
from ortcore._loading.opsets import schemas, withdrawn
from ortcore._loading.parsing.compact_lists import CompactList
from ortcore._loading.parsing.records import Attribute, Function, RawGraph, RawNode, Reference
from ortcore.errors import InvalidGraph
from ortcore_providers import Constant, TensorType, Value
from ortcore_providers._for_core import trimmed

_LONGEST_NAME = 256  # Of those that inlining makes, which would otherwise grow with each level.
_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(eq=False, repr=False)
class Scope:
    """The names of one graph, or of one call of a function."""

    opsets: Mapping[str, int]
    values: dict[str, Value | None] = field(default_factory=dict)
    """None is an input of a function that its caller omitted."""
    outer: Scope | None = None
    arguments: Mapping[str, Attribute] = field(default_factory=dict)
    """The attributes of the enclosing function."""
    reserved: Mapping[str, str] = field(default_factory=dict)
    """The final names that have been set aside for some of its values."""
    prefix: str = ""

    def find(self, name: str, reader: object) -> Value | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.values:
                return scope.values[name]
            scope = scope.outer
        raise InvalidGraph(f"{reader} reads {name!r}, which no input, initializer or node defines.")


class _Closure:
    """A graph attribute, with the scope in which it was written."""

    def __init__(self, graph: RawGraph, scope: Scope) -> None:
        self.graph = graph
        self.scope = scope


def constant_value(name: str, constant: Constant) -> Value:
    return Value(name, TensorType(constant.element_type, constant.shape), constant)


class Reader:
    def __init__(self, functions: Functions, value_names: Names) -> None:
        self._functions = functions
        self._value_names = value_names
        self._node_names = Names()
        self._nodes = 0
        self._depth = 0

    def read(self, graph: RawGraph, scope: Scope, builder: Builder) -> list[Value]:
        """Add the nodes of a graph whose inputs are in `scope`, and return its outputs."""
        if self._depth > limits.MAX_NESTING:
            raise too_deep()
        self._count(len(graph.nodes))
        for name, constant in graph.initializers.items():
            if name not in scope.values:
                scope.values[name] = constant_value(self._name(name, scope), constant)
        self._depth += 1
        for node in graph.nodes:
            values = self.read_node(node, scope, builder)
            scope.values.update(zip(node.outputs, values, strict=False))
        self._depth -= 1
        what = f"An output of graph {graph.name!r}"
        outputs = [scope.find(name, what) if name else None for name in graph.outputs]
        if None in outputs:
            raise InvalidGraph(f"{what} has no name, or is an input that was omitted.")
        return list(filter(None, outputs))

    def call(
        self,
        function: Function,
        inputs: Sequence[Value | None],
        outputs: Sequence[str],
        attributes: Mapping[str, Attribute],
        caller: Scope,
        builder: Builder,
    ) -> list[Value]:
        """Inline a function. Its outputs get the names in `outputs` unless they have others."""
        body = function.body
        scope = Scope(
            {**caller.opsets, **function.opsets},
            dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False)),
            reserved=dict(zip(body.outputs, outputs, strict=False)),
            prefix=caller.prefix,
        )
        scope.arguments = {**_resolve(function.defaults, scope), **attributes}
        return self.read(replace(body, outputs=body.outputs[: len(outputs)]), scope, builder)

    def read_node(self, node: RawNode, scope: Scope, builder: Builder) -> Sequence[Value | None]:
        inputs = [scope.find(name, node) if name else None for name in node.inputs]
        outputs = [name and self._name(name, scope) for name in node.outputs]
        attributes = _resolve(node.attributes, scope)
        if scope.prefix:
            entries = sum(
                len(v) for _, v in attributes.values() if isinstance(v, tuple | CompactList)
            )
            self._count(entries // limits.ENTRIES_PER_NODE)
        name = self._node_names.unique(_prefixed(node.name or node.op_type, scope))
        if function := self._functions.called_by(node):
            if len(inputs) > len(function.body.inputs) or len(outputs) > len(function.body.outputs):
                raise InvalidGraph(
                    f"{node} has {len(inputs)} inputs and {len(outputs)} outputs, but the function "
                    f"has {len(function.body.inputs)} and {len(function.body.outputs)}."
                )
            caller = replace(scope, prefix=f"{name[-_LONGEST_NAME:]}/")
            return self.call(function, inputs, outputs, attributes, caller, builder)
        # A domain that the model does not import is read at its newest opset.
        opset = scope.opsets.get(node.domain, schemas.NEWEST.get(node.domain))
        schema = schemas.find(node.domain, node.op_type, opset or 0)
        if schema is None:
            check_opset(node.domain, opset)
            rules = builder.inference.type_rules()
            is_known = (
                (node.operator == EP_CONTEXT and OUTPUT_TYPES in attributes)
                or node.operator in rules
                or schemas.is_read_without_schema(node.operator)
            )
            if is_known and not schemas.canonical(node.domain, node.op_type):
                values = self._with_bodies({key: entry.value for key, entry in attributes.items()})
                return builder.add(node.op_type, inputs, outputs, values, node.domain, name)
            if (schema := withdrawn.SCHEMAS.get(node.operator)) is None:
                raise schemas.unknown_operator(node, opset, rules)
        inputs = list(trimmed(inputs))
        inputs += [None] * min(len(node.inputs) - len(inputs), schema.min_inputs - len(inputs))
        while outputs and not outputs[-1] and schema.output(len(outputs) - 1).optional:
            outputs.pop()
        schemas.check_arity(schema, node, inputs, len(outputs))
        values = schemas.checked_attributes(schema, node, attributes)
        for index, output in enumerate(outputs):
            if not output and not schema.output(index).optional:
                outputs[index] = self._value_names.unique(f"{name}/unused")
        if node.op_type == "Constant":
            return [constant_value(outputs[0], _literal(node, values))]
        values = self._with_bodies(values)
        if not Upgrader.is_needed(node.op_type, node.domain, schema.version):
            return builder.add(node.op_type, inputs, outputs, values, node.domain, name)
        names = self._value_names, self._node_names
        upgrader = Upgrader(
            node.op_type, node.domain, name, inputs, outputs, values, builder, *names
        )
        return normalise(upgrader, schema.version)

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > limits.MAX_NODES:
            raise InvalidGraph(f"The model expands past the limit of {limits.MAX_NODES:,} nodes.")

    def _name(self, name: str, scope: Scope) -> str:
        return scope.reserved.get(name) or self._value_names.unique(_prefixed(name, scope))

    def _with_bodies(self, values: dict[str, Any]) -> dict[str, Any]:
        return {k: self._body(v) if isinstance(v, _Closure) else v for k, v in values.items()}

    def _body(self, closure: _Closure) -> Body:
        graph = closure.graph
        outer = closure.scope
        scope = replace(outer, values={}, outer=outer, reserved={})
        # Before IR version 4, every initializer had to be listed as an input too.
        declared = dict(zip(graph.inputs, graph.input_types, strict=True))
        names = [name for name in graph.inputs if name not in graph.initializers]

        def fill(builder: Builder, inputs: Sequence[Value]) -> list[Value]:
            scope.values.update(zip(names, inputs, strict=True))
            return self.read(graph, scope, builder)

        final = [self._name(name, scope) for name in names]
        return Body(
            graph.name, final, [declared[name] for name in names], fill, graph.output_shapes
        )


def check_opset(domain: str, version: int | None) -> None:
    newest = schemas.NEWEST.get(domain)
    if newest is not None and version is not None and not 1 <= version <= newest:
        raise InvalidGraph(
            f"The model uses opset {version} of domain {domain or 'ai.onnx'!r}, but this ortcore "
            f"knows 1 to {newest}. Upgrade ortcore, or export the model for one of those."
        )


def _prefixed(name: str, scope: Scope) -> str:
    return scope.prefix + name[-_LONGEST_NAME:] if scope.prefix else name


def _resolve(attributes: Mapping[str, Attribute], scope: Scope) -> dict[str, Attribute]:
    """Bind graphs to their scope, and references to what the function's caller gave, if any."""
    resolved = {}
    for name, attribute in attributes.items():
        if isinstance(attribute.value, RawGraph):
            resolved[name] = Attribute(attribute.kind, _Closure(attribute.value, scope))
        elif not isinstance(attribute.value, Reference):
            resolved[name] = attribute
        elif attribute.value.name in scope.arguments:
            resolved[name] = scope.arguments[attribute.value.name]
    return resolved


def _literal(node: RawNode, attributes: Mapping[str, Any]) -> Constant:
    if len(attributes) != 1:
        raise InvalidGraph(f"{node} must have one value attribute, but has {sorted(attributes)}.")
    ((key, value),) = attributes.items()
    if isinstance(value, Constant):
        return value
    dtype = _LITERAL_TYPES[key.removeprefix("value_").removesuffix("s")]
    return Constant.from_numpy(np.array(value, dtype))
