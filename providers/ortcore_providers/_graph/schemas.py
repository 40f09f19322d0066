"""What ONNX's schemas say of each version of its operators.

They are read from `schemas.txt`, since importing `onnx` takes longer than loading most models.
`make docs-generated` writes that table from `onnx`. A line has an operator's full name, the opset
that this version came in, and the arguments of `Schema` as a Python literal.
"""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ortcore_providers._graph.graph import cached_property

TABLE = os.path.join(os.path.dirname(__file__), "schemas.txt")


class Parameter:
    """A formal input or output."""

    def __init__(self, name: str, variable: str, option: str, types: str) -> None:
        self.name = name
        self.variable = None if option == "mixed" else variable
        """The parameters that have the same variable must have the same type."""
        self.optional = option == "optional"
        self.single = option == "single"
        """Whether it is neither optional nor variadic."""
        self._types = types

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that it may have, in ONNX's notation."""
        return frozenset(each if "(" in each else f"tensor({each})" for each in self._types.split())


class Schema:
    """One version of an operator.

    A parameter is given as its name, its type variable, and "single", "optional", "variadic" or
    "mixed", which is variadic with any mixture of types. `types` lists what each variable may be.
    """

    def __init__(
        self,
        version: int,
        *,
        inputs: Sequence[tuple[str, str, str]],
        outputs: Sequence[tuple[str, str, str]],
        counts: tuple[int, int, int, int],
        types: Mapping[str, str],
        kinds: Mapping[str, str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        required: Sequence[str] = (),
        deprecated: bool = False,
    ) -> None:
        self.version = version
        self.inputs = [Parameter(*each, types[each[1]]) for each in inputs]
        self.outputs = [Parameter(*each, types[each[1]]) for each in outputs]
        self.min_inputs, self.max_inputs, self.min_outputs, self.max_outputs = counts
        self.kinds = dict(kinds or {})
        """The type of each attribute, as `onnx.AttributeProto` names it."""
        self.defaults = dict(defaults or {})
        self.required = required
        """The attributes that a node must have."""
        self.deprecated = deprecated

    def input(self, index: int) -> Parameter:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Parameter:
        return self.outputs[min(index, len(self.outputs) - 1)]


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return the version of an operator that holds at `opset`, or the last before its removal.

    It is `deprecated` only if there is no earlier one.
    """
    versions = _table().get((domain, op_type), {})
    if (version := max((each for each in versions if each <= opset), default=None)) is None:
        return None
    schema = _parsed(version, versions[version])
    return (schema.deprecated and find_schema(domain, op_type, version - 1)) or schema


def standard_operators() -> Collection[tuple[str, str]]:
    """Return the domain and the name of every operator that ONNX defines."""
    return _table().keys()


@functools.cache
def _parsed(version: int, arguments: str) -> Schema:
    return Schema(version, **ast.literal_eval(arguments))


@functools.cache
def _table() -> dict[tuple[str, str], dict[int, str]]:
    table: dict[tuple[str, str], dict[int, str]] = {}
    with open(TABLE, encoding="utf-8") as lines:
        for line in lines:
            operator, version, arguments = line.split(" ", 2)
            domain, _, op_type = operator.rpartition(".")
            table.setdefault((domain, op_type), {})[int(version)] = arguments
    return table
