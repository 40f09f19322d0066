"""Views, and operators that rearrange, cut, repeat or pad elements."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import product

FAMILY = Family()


@FAMILY.lowers("Flatten")
def flatten(node: Node, build: LoweringBuilder) -> Value:
    x, axis = build.required(0), node.attributes["axis"]
    sizes = build.sizes(x)
    return build.reshape(x, [product(sizes[:axis]), product(sizes[axis:])])
