"""ONNX's operator schemas, and the checks of a node against one."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, defs

from ortcore._loading.parsing.protos import plain_attribute
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore.errors import InvalidGraph
from ortcore_providers import OPSET, TensorType, ValueType
from ortcore_providers._graph.graph import ML_OPSET, cached_property

NEWEST = {"": OPSET, "ai.onnx.ml": ML_OPSET, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The opset that each of ONNX's domains is normalised to."""

# Files had these, with the same meaning, before the opset that made them standard.
_USED_BEFORE_STANDARD = {"LayerNormalization": 17, "ThresholdedRelu": 10}

_OPTION = defs.OpSchema.FormalParameterOption


class Parameter:
    """A formal input or output."""

    def __init__(self, formal: defs.OpSchema.FormalParameter) -> None:
        self.name = formal.name
        self.optional = formal.option == _OPTION.Optional
        self.variable = formal.type_str if formal.is_homogeneous else None
        self._formal = formal

    @cached_property
    def types(self) -> set[str]:
        return self._formal.types


class Operator:
    """One version of an operator. Holds what ONNX's bindings would rebuild at each access."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self.schema = schema
        self.version = schema.since_version
        self.inputs = [Parameter(formal) for formal in schema.inputs]
        self.outputs = [Parameter(formal) for formal in schema.outputs]
        self.min_inputs = schema.min_input
        self._input_counts = range(schema.min_input, schema.max_input + 1)
        self._output_counts = range(schema.min_output, schema.max_output + 1)
        attributes = schema.attributes
        self.kinds = {name: int(entry.type) for name, entry in attributes.items()}  # type: ignore[call-overload]
        self._required = [name for name, entry in attributes.items() if entry.required]
        self.defaults: dict[str, Any] = {
            name: plain_attribute(default, default.type)
            for name, entry in attributes.items()
            if (default := entry.default_value).type
        }

    def input(self, index: int) -> Parameter:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Parameter:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def check_arity(self, node: RawNode, inputs: Sequence[object], output_count: int) -> None:
        for what, count, allowed in (
            ("inputs", len(inputs), self._input_counts),
            ("outputs", output_count, self._output_counts),
        ):
            if count not in allowed:
                raise InvalidGraph(f"{node} has {count} {what}, but takes {_describe(allowed)}.")
        if None in inputs:
            for index, value in enumerate(inputs):
                if value is None and not self.input(index).optional:
                    raise InvalidGraph(f"{node} omits its input {self.input(index).name!r}.")

    def checked_attributes(self, node: RawNode, given: Mapping[str, Attribute]) -> dict[str, Any]:
        """Return the attributes' values, with this version's defaults."""
        values = dict(self.defaults)
        for name, (kind, value) in given.items():
            if self.kinds.get(name) == kind:
                values[name] = value
            elif name in self.kinds:
                raise InvalidGraph(
                    f"{node} has an attribute {name!r} of type {_kind_name(kind)}, "
                    f"but it must be {_kind_name(self.kinds[name])}."
                )
            elif not name.startswith("__"):  # ONNX leaves such names to tools.
                raise InvalidGraph(
                    f"{node} has the unknown attribute {name!r}. Version {self.version} of the "
                    f"operator has {', '.join(sorted(self.kinds)) or 'none'}."
                )
        for name in self._required:
            if name not in values:
                raise InvalidGraph(f"{node} lacks the required attribute {name!r}.")
        return values

    def type_fault(self, types: Sequence[ValueType | None]) -> str | None:
        """Say how tensors of these types break the operator's constraints, if they do."""
        bound: dict[str, tuple[str, TensorType]] = {}
        for index, given in enumerate(types):
            if not isinstance(given, TensorType):
                continue
            formal = self.input(index)
            if str(given) not in formal.types:
                allowed = ", ".join(sorted(formal.types))
                return f"its input {formal.name!r} has type {given}, but must be one of {allowed}"
            if formal.variable is not None:
                name, first = bound.setdefault(formal.variable, (formal.name, given))
                if first.element_type is not given.element_type:
                    return (
                        f"its inputs {name!r} and {formal.name!r} must have one type, "
                        f"but are {first} and {given}"
                    )
        return None


@functools.lru_cache(maxsize=4096)
def find(domain: str, op_type: str, opset: int) -> Operator | None:
    """Return the version of an operator that holds at `opset`, if ONNX defines one."""
    if domain not in NEWEST or not 1 <= opset <= NEWEST[domain]:
        return None
    if not domain:
        opset = max(opset, _USED_BEFORE_STANDARD.get(op_type, 1))
    if not defs.has(op_type, opset, domain):
        return None
    schema = defs.get_schema(op_type, opset, domain)
    if schema.deprecated and (earlier := find(domain, op_type, schema.since_version - 1)):
        return earlier
    return Operator(schema)


@functools.lru_cache(maxsize=1024)
def canonical(domain: str, op_type: str) -> Operator | None:
    """Return the version of an operator that normalised nodes follow."""
    return find(domain, op_type, NEWEST.get(domain, 0))


def unknown_operator(node: RawNode, opset: int | None, others: Iterable[str]) -> InvalidGraph:
    """Return the error for a node that neither ONNX nor any provider describes."""
    domain = node.domain or "ai.onnx"
    start = f"{node} uses the unknown operator {node.op_type!r} of domain {domain!r}"
    if canonical(node.domain, node.op_type):
        first = next(v for v in range(1, OPSET + 1) if find(node.domain, node.op_type, v))
        return InvalidGraph(f"{start}: it came in opset {first}, and the model has opset {opset}.")
    known = [f"{schema.domain}.{schema.name}".lstrip(".") for schema in defs.get_all_schemas()]
    if node.domain:  # A namesake in the default domain is another operator, not a correction.
        known = [name for name in known if "." in name]
    by_short_name = {name.rpartition(".")[2].lower(): name for name in [*others, *known]}
    near = difflib.get_close_matches(node.op_type[:100].lower(), by_short_name, cutoff=0.75)
    if near:
        return InvalidGraph(
            f"{start}. Did you mean {' or '.join(map(by_short_name.__getitem__, near))}?"
        )
    return InvalidGraph(f"{start}. Install and select a provider that offers it.")


def _describe(counts: range) -> str:
    if len(counts) == 1:
        return str(counts[0])
    return f"at least {counts[0]}" if len(counts) > 2**30 else f"{counts[0]} to {counts[-1]}"


def _kind_name(kind: Any) -> str:
    return str(AttributeProto.AttributeType.Name(kind)).lower()
