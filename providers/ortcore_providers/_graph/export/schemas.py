"""What ONNX's schemas say about writing a node at an older opset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortcore_providers._graph.graph import ML_OPSET, OPSET, Node, Value
from ortcore_providers._graph.schemas import Parameter, Schema, find_schema

ML = "ai.onnx.ml"
NEWEST = {"": OPSET, ML: ML_OPSET}
"""The domains that have several opsets, with the one that a graph's nodes follow."""


class Inexpressible(Exception):
    """An opset cannot express a node. The message says why."""

    node: Node | None = None


def find(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return the version of an operator that a node may be written as at `opset`."""
    schema = find_schema(domain, op_type, opset)
    return None if schema is None or schema.deprecated else schema


def fitted_attributes(node: Node, old: Schema, new: Schema) -> dict[str, Any]:
    """Return the node's attributes without those that `old` lacks, which must be at defaults."""
    attributes = {}
    for name, value in node.attributes.items():
        if name in old.kinds or name not in new.kinds:
            attributes[name] = value
        elif value != new.defaults.get(name):
            raise Inexpressible(f"{node.op_type}-{old.version} has no attribute {name!r}")
    return attributes


def check_operands(node: Node, old: Schema, new: Schema) -> None:
    """Refuse the inputs, outputs and types that only the newer version takes."""
    operator = f"{node.op_type}-{old.version}"
    for side, values, most, formals in (
        ("input", node.inputs, old.max_inputs, new.inputs),
        ("output", node.outputs, old.max_outputs, new.outputs),
    ):
        if len(values) > most:
            raise Inexpressible(f"{operator} has no {side} {formals[len(values) - 1].name!r}")
    for index, formal in enumerate(old.inputs):
        if formal.single and node.input(index) is None:
            raise Inexpressible(f"{operator} needs the input {formal.name!r}")
    bound: dict[str, Value] = {}
    for formal, newer, value in (
        *_with_formals(node.inputs, old.inputs, new.inputs),
        *_with_formals(node.outputs, old.outputs, new.outputs),
    ):
        # A type that no version lists is the model's own choice, and no opset would be better.
        if str(value.type) not in formal.types and str(value.type) in newer.types:
            raise Inexpressible(f"{operator} takes no {value.type} as {formal.name!r}")
        if formal.variable is not None:
            first = bound.setdefault(formal.variable, value)
            if str(first.type) != str(value.type):
                raise Inexpressible(f"{operator} cannot mix {first.type} and {value.type}")


def _with_formals(
    values: Sequence[Value | None], old: Sequence[Parameter], new: Sequence[Parameter]
) -> list[tuple[Parameter, Parameter, Value]]:
    """Pair each operand with its parameter in both versions. A variadic one takes the rest."""
    return [
        (old[min(index, len(old) - 1)], new[min(index, len(new) - 1)], value)
        for index, value in enumerate(values)
        if value is not None
    ]
