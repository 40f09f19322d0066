"""ONNX's operator schemas, and the checks of a node against one."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import AttributeProto, defs

from ortcore._loading.parsing.protos import plain_attribute
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore.errors import InvalidGraph
from ortcore_providers import OPSET, ValueType
from ortcore_providers._for_core import ML_OPSET, OPERATORS, cached_property

NEWEST = {"": OPSET, "ai.onnx.ml": ML_OPSET, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The opset that each of ONNX's domains is normalised to."""

# Files had these, with the same meaning, before the opset that made them standard.
_USED_BEFORE_STANDARD = {"LayerNormalization": 17, "ThresholdedRelu": 10}

_OPTION = defs.OpSchema.FormalParameterOption
_Bindings: TypeAlias = dict[str, tuple[str, str]]
"""For each type variable, the first parameter that has it, and that parameter's type."""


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

    def check(self, given: ValueType, side: str, bound: _Bindings) -> None:
        """Raise ValueError unless this can have the type, and bind its type variable to it."""
        text = str(given)
        if text not in self.types:
            allowed = ", ".join(sorted(self.types))
            raise ValueError(
                f"its {side} {self.name!r} has type {text}, but must be one of {allowed}"
            )
        if self.variable is not None:
            name, first = bound.setdefault(self.variable, (self.name, text))
            if first != text:
                raise ValueError(
                    f"{name!r} and {self.name!r} must have one type, but are {first} and {text}"
                )


class Schema:
    """One version of an operator. It holds what ONNX's bindings would rebuild at each access."""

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

    def check_inputs(self, types: Sequence[ValueType | None]) -> _Bindings:
        """Raise ValueError if the inputs' types break the operator's constraints."""
        bound: _Bindings = {}
        for index, given in enumerate(types):
            if given is not None:
                self.input(index).check(given, "input", bound)
        return bound

    def check_outputs(self, types: Sequence[ValueType], bound: _Bindings) -> None:
        """Do the same for the outputs, given what `check_inputs` returned."""
        for index, given in enumerate(types):
            self.output(index).check(given, "output", bound)


@functools.lru_cache(maxsize=4096)
def find(domain: str, op_type: str, opset: int) -> Schema | None:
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
    return Schema(schema)


@functools.lru_cache(maxsize=1024)
def canonical(domain: str, op_type: str) -> Schema | None:
    """Return the version of an operator that normalised nodes follow."""
    return find(domain, op_type, NEWEST.get(domain, 0))


def is_read_without_schema(operator: str) -> bool:
    """Whether a file may use this operator, which ONNX lacks. Only rewrites make `ortcore.*`."""
    return not operator.startswith("ortcore.") and operator in OPERATORS


def unknown_operator(node: RawNode, opset: int | None, others: Iterable[str]) -> InvalidGraph:
    """Return the error for a node that neither ONNX nor any provider describes."""
    domain = node.domain or "ai.onnx"
    start = f"{node} uses the unknown operator {node.op_type!r} of domain {domain!r}"
    if canonical(node.domain, node.op_type):
        first = next(v for v in range(1, OPSET + 1) if find(node.domain, node.op_type, v))
        return InvalidGraph(f"{start}: it came in opset {first}, and the model has opset {opset}.")
    known = [name for name in OPERATORS if is_read_without_schema(name)]
    known += [f"{schema.domain}.{schema.name}".lstrip(".") for schema in defs.get_all_schemas()]
    if node.domain:  # A namesake in the default domain is another operator, not a correction.
        known = [name for name in known if "." in name]
    by_short_name = {name.rpartition(".")[2].lower(): name for name in [*others, *known]}
    near = difflib.get_close_matches(node.op_type[:100].lower(), by_short_name, cutoff=0.75)
    if near:
        return InvalidGraph(
            f"{start}. Did you mean {' or '.join(map(by_short_name.__getitem__, near))}?"
        )
    return InvalidGraph(
        f"{start}. Install and select a provider that offers it, or pass its library to "
        "SessionOptions.register_custom_ops_library."
    )


def _describe(counts: range) -> str:
    if len(counts) == 1:
        return str(counts[0])
    return f"at least {counts[0]}" if len(counts) > 2**30 else f"{counts[0]} to {counts[-1]}"


def _kind_name(kind: Any) -> str:
    return str(AttributeProto.AttributeType.Name(kind)).lower()
