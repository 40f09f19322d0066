"""Softmax, the normalisations and the losses."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family

FAMILY = Family()


@FAMILY.lowers("Softmax", widen=True)
def softmax(node: Node, build: LoweringBuilder) -> Value:
    x, axes = build.required(0), [node.attributes["axis"]]
    powers = build.add("Exp", build.add("Sub", x, build.add("ReduceMax", x, axes)))
    return build.add("Div", powers, build.add("ReduceSum", powers, axes))
