"""What ONNX's schemas say of each version of its operators.

They are read from `schemas.txt`, since importing `onnx` takes longer than loading most models.
`make docs-generated` writes that table from `onnx`. A line has an operator's full name, the opset
that this version came in, and the arguments of `Schema`, with a "|" between each and the next.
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
        inputs: Sequence[Sequence[str]],
        outputs: Sequence[Sequence[str]],
        counts: Sequence[int],
        types: Mapping[str, str],
        kinds: Mapping[str, str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        required: Sequence[str] = (),
        deprecated: bool = False,
    ) -> None:
        self.version = version
        self.inputs = [Parameter(name, var, option, types[var]) for name, var, option in inputs]
        self.outputs = [Parameter(name, var, option, types[var]) for name, var, option in outputs]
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
    if not (older := [row for row in _table().get((domain, op_type), ()) if int(row[0]) <= opset]):
        return None
    schema = _parsed(*older[-1])
    return (schema.deprecated and find_schema(domain, op_type, schema.version - 1)) or schema


def standard_operators() -> Collection[tuple[str, str]]:
    """Return the domain and the name of every operator that ONNX defines."""
    return _table().keys()


@functools.cache
def _parsed(version: str, arguments: str) -> Schema:
    inputs, outputs, counts, types, kinds, defaults, required, status = arguments.split("|")
    return Schema(
        int(version),
        inputs=_items(inputs),
        outputs=_items(outputs),
        counts=[int(count) for count in counts.split()],
        types=dict(_items(types)),
        kinds=dict(_items(kinds)),
        defaults=ast.literal_eval(defaults) if defaults else None,
        required=required.split(),
        deprecated=status == "deprecated",
    )


def _items(text: str) -> list[list[str]]:
    """Split "a:b;c:d" into [["a", "b"], ["c", "d"]]."""
    return [item.split(":") for item in text.split(";") if item]


@functools.cache
def _table() -> dict[tuple[str, str], list[tuple[str, str]]]:
    """Return the versions of each operator, oldest first, with the rest of their lines."""
    table: dict[tuple[str, str], list[tuple[str, str]]] = {}
    with open(TABLE, encoding="utf-8") as file:
        for line in file.read().splitlines():
            operator, version, arguments = line.split("|", 2)
            domain, _, op_type = operator.rpartition(".")
            table.setdefault((domain, op_type), []).append((version, arguments))
    return table
