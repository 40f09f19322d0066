"""A node on its way to the canonical opset, and the table of what changes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ortcore._loading.builder import Builder, Names
from ortcore.errors import InvalidGraph
from ortcore_providers import ElementType, Value

Outputs: TypeAlias = Sequence[Value | None]
Adapter: TypeAlias = Callable[["Draft"], Outputs | None]
"""Edits a draft; or adds other nodes in its place, and returns the values that replace its own."""

ADAPTERS: dict[str, list[tuple[int | None, Adapter]]] = {}
"""By operator: the version that makes each adapter needless, in the order in which they apply."""


def adapter(*operators: str, before: int | None = None) -> Callable[[Adapter], Adapter]:
    """Register an adapter for versions older than `before`, or with None for all of them."""

    def register(function: Adapter) -> Adapter:
        for operator in operators:
            entries = ADAPTERS.setdefault(operator, [])
            entries.append((before, function))
            entries.sort(key=lambda entry: entry[0] or np.inf)
        return function

    return register


@dataclass(eq=False, repr=False, slots=True)
class Draft:
    """It has been checked against its own version's schema, and has that version's defaults."""

    op_type: str
    domain: str
    name: str
    inputs: list[Value | None]
    outputs: list[str]
    attributes: dict[str, Any]
    builder: Builder
    value_names: Names
    node_names: Names

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def required(self, index: int) -> Value:
        """Return an input that the schema requires."""
        value = self.inputs[index]
        if value is None:
            raise self.invalid(f"omits input {index}")
        return value

    def element_type(self, index: int = 0) -> ElementType:
        value = self.required(index)
        if value.element_type is None:
            raise self.invalid(f"is given {value.name!r}, a {value.type}, but needs a tensor")
        return value.element_type

    def set_input(self, index: int, value: Value | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def move_to_input(self, attribute: str, index: int, element_type: ElementType) -> None:
        """Turn an attribute, if it is there, into a constant input."""
        if attribute in self.attributes:
            self.set_input(index, self.constant(self.attributes.pop(attribute), element_type))

    def constant(self, data: Any, element_type: ElementType = ElementType.INT64) -> Value:
        if element_type is ElementType.STRING:
            raise self.invalid("does not take strings at its opset")
        with np.errstate(all="ignore"):  # float32's limits become infinite in float16.
            array = np.array(data).astype(element_type.dtype)
        return Value.from_numpy(self.fresh("constant"), array)

    def fresh(self, role: str) -> str:
        """Return a name for a new value."""
        return self.value_names.unique(f"{self.name}/{role}")

    def add(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Put a canonical node before this one, and return its output."""
        return self.add_many(op_type, inputs, 1, attributes)[0]

    def add_many(
        self, op_type: str, inputs: Sequence[Value | None], count: int, attributes: dict[str, Any]
    ) -> list[Value]:
        outputs = [self.fresh(op_type) for _ in range(count)]
        name = self.node_names.unique(f"{self.name}/{op_type}")
        return list(filter(None, self.builder.add(op_type, inputs, outputs, attributes, "", name)))

    def become(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Outputs:
        """Add a canonical node that has this one's name and outputs."""
        return self.builder.add(op_type, inputs, self.outputs, attributes, self.domain, self.name)

    def finish(self) -> Outputs:
        return self.builder.add(
            self.op_type, self.inputs, self.outputs, self.attributes, self.domain, self.name
        )

    def invalid(self, fault: str) -> InvalidGraph:
        return InvalidGraph(f"{self.operator} node {self.name!r} {fault}.")
