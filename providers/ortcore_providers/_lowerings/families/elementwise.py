"""Arithmetic, comparisons and logic."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family

FAMILY = Family()


@FAMILY.lowers("Neg")
def negate(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Mul", build.required(0), -1)
