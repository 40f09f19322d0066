"""Finds the schema that a node must fit, and checks the node against it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore._spelling import closest
from ortcore.errors import InvalidGraph
from ortcore_providers import OPSET, ValueType
from ortcore_providers._for_core import (
    ML_OPSET,
    OPERATORS,
    Parameter,
    Schema,
    find_schema,
    standard_operators,
)

NEWEST = {"": OPSET, "ai.onnx.ml": ML_OPSET, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The opset that each of ONNX's domains is normalised to."""

# Files had these, with the same meaning, before the opset that made them standard.
_USED_BEFORE_STANDARD = {"LayerNormalization": 17, "ThresholdedRelu": 10}

_Bindings: TypeAlias = dict[str, tuple[str, str]]
"""For each type variable, the first parameter that has it, and that parameter's type."""


def find(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return the version of an operator that holds at `opset`, if ONNX defines one."""
    if not 1 <= opset <= NEWEST.get(domain, 0):
        return None
    if not domain and op_type in _USED_BEFORE_STANDARD:
        opset = max(opset, _USED_BEFORE_STANDARD[op_type])
    return find_schema(domain, op_type, opset)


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
    known += [".".join(pair).lstrip(".") for pair in standard_operators()]
    if node.domain:  # A namesake in the default domain is another operator, not a correction.
        known = [name for name in known if "." in name]
    by_short_name = {name.rpartition(".")[2].lower(): name for name in [*others, *known]}
    near = closest(node.op_type[:100].lower(), by_short_name, 3, 0.75)
    if near:
        return InvalidGraph(
            f"{start}. Did you mean {' or '.join(map(by_short_name.__getitem__, near))}?"
        )
    return InvalidGraph(
        f"{start}. Install and select a provider that offers it, or pass its library to "
        "SessionOptions.register_custom_ops_library."
    )


def check_arity(schema: Schema, node: RawNode, inputs: Sequence[object], output_count: int) -> None:
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_inputs, schema.max_inputs),
        ("outputs", output_count, schema.min_outputs, schema.max_outputs),
    ):
        if not least <= count <= most:
            raise InvalidGraph(f"{node} has {count} {what}, but takes {_describe(least, most)}.")
    for index, value in enumerate(inputs):
        if value is None and not schema.input(index).optional:
            raise InvalidGraph(f"{node} omits its input {schema.input(index).name!r}.")


def checked_attributes(
    schema: Schema, node: RawNode, given: Mapping[str, Attribute]
) -> dict[str, Any]:
    """Return the attributes' values, with the schema's defaults."""
    values = dict(schema.defaults)
    for name, (kind, value) in given.items():
        if schema.kinds.get(name) == kind:
            values[name] = value
        elif name in schema.kinds:
            raise InvalidGraph(
                f"{node} has an attribute {name!r} of type {kind.lower()}, "
                f"but it must be {schema.kinds[name].lower()}."
            )
        elif not name.startswith("__"):  # ONNX leaves such names to tools.
            raise InvalidGraph(
                f"{node} has the unknown attribute {name!r}. Version {schema.version} of the "
                f"operator has {', '.join(sorted(schema.kinds)) or 'none'}."
            )
    for name in schema.required:
        if name not in values:
            raise InvalidGraph(f"{node} lacks the required attribute {name!r}.")
    return values


def check_inputs(schema: Schema, types: Sequence[ValueType | None]) -> _Bindings:
    """Raise ValueError if the inputs' types break the operator's constraints."""
    bound: _Bindings = {}
    for index, given in enumerate(types):
        if given is not None:
            _check_type(schema.input(index), given, "input", bound)
    return bound


def check_outputs(schema: Schema, types: Sequence[ValueType], bound: _Bindings) -> None:
    """Do the same for the outputs, given what `check_inputs` returned."""
    for index, given in enumerate(types):
        _check_type(schema.output(index), given, "output", bound)


def _check_type(formal: Parameter, given: ValueType, side: str, bound: _Bindings) -> None:
    """Raise ValueError unless a parameter can have the type, and bind its type variable to it."""
    text = str(given)
    if text not in formal.types:
        allowed = ", ".join(sorted(formal.types))
        raise ValueError(
            f"its {side} {formal.name!r} has type {text}, but must be one of {allowed}"
        )
    if formal.variable is not None:
        name, first = bound.setdefault(formal.variable, (formal.name, text))
        if first != text:
            raise ValueError(
                f"{name!r} and {formal.name!r} must have one type, but are {first} and {text}"
            )


def _describe(least: int, most: int) -> str:
    if least == most:
        return str(least)
    return f"at least {least}" if most > 2**30 else f"{least} to {most}"
