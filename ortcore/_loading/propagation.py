"""Follows sizes through shape arithmetic, so that what a Reshape is given can be known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from ortcore._loading.facts import TRACKED_TYPES, Elements, Facts, Size, Symbol, short_length
from ortcore_providers import ElementType, Node


def propagate(node: Node, facts: Facts) -> None:
    """Record the elements of a node's output, if it is a short vector of integers."""
    rule = _RULES.get(node.op_type)
    if rule is None or node.domain:
        return
    output = node.outputs[0]
    if output is None or output.element_type not in TRACKED_TYPES:
        return
    length = short_length(output)
    elements = None if length is None else rule(node, facts)
    if elements is not None and len(elements) == length:
        limit = 2**63 if output.element_type is ElementType.INT64 else 2**31
        facts.known_elements[output] = tuple(
            [None if isinstance(e, int) and not -limit <= e < limit else e for e in elements]
        )


def _same(node: Node, facts: Facts) -> Elements | None:
    return facts.elements(node.inputs[0])


def _cast(node: Node, facts: Facts) -> Elements | None:
    elements = _same(node, facts)
    if elements is not None and node.attributes["to"] == ElementType.BOOL:
        return tuple(e != 0 if isinstance(e, int) else None for e in elements)
    return elements


def _shape(node: Node, facts: Facts) -> Elements | None:
    sizes = facts.sizes(node.inputs[0])
    return None if sizes is None else sizes[node.attributes["start"] : node.attributes.get("end")]


def _size(node: Node, facts: Facts) -> Elements | None:
    sizes = facts.sizes(node.inputs[0])
    if sizes is None:
        return None
    known = [size for size in sizes if isinstance(size, int)]
    return (math.prod(known) if len(known) == len(sizes) else Symbol(),)


def _gather(node: Node, facts: Facts) -> Elements | None:
    data, indices = _same(node, facts), facts.integers(node.inputs[1])
    if data is None or indices is None or not all(-len(data) <= i < len(data) for i in indices):
        return None
    return tuple([data[index] for index in indices])


def _slice(node: Node, facts: Facts) -> Elements | None:
    data = _same(node, facts)
    starts, ends = facts.integers(node.inputs[1]), facts.integers(node.inputs[2])
    steps = (1,) if node.input(4) is None else facts.integers(node.input(4))
    if data is None or not starts or not ends or steps != (1,):
        return None
    return data[starts[0] : ends[0]]


def _concat(node: Node, facts: Facts) -> Elements | None:
    joined: Elements = ()
    for value in node.inputs:
        if (part := facts.elements(value)) is None:
            return None
        joined += part
    return joined


def _constant_of_shape(node: Node, facts: Facts) -> Elements | None:
    return (node.attributes["value"].numpy().item(),) * (short_length(node.writes[0]) or 0)


def _elementwise(combine: Callable[..., Size | None]) -> Callable[[Node, Facts], Elements | None]:
    def rule(node: Node, facts: Facts) -> Elements | None:
        length = short_length(node.writes[0]) or 0
        columns = []
        for value in node.inputs:
            if (column := facts.elements(value)) is None:
                return None
            columns.append(column * length if len(column) == 1 else column)
        return tuple(map(combine, *columns))

    return rule


def _arithmetic(
    compute: Callable[[int, int], int | None], identity: int, *, keeps_sign: bool
) -> Callable[[Node, Facts], Elements | None]:
    def combine(a: Size | None, b: Size | None) -> Size | None:
        if isinstance(a, int) and isinstance(b, int):
            return compute(a, b)
        if b == identity:
            return a
        return Symbol() if keeps_sign and _is_size(a) and _is_size(b) else None

    return _elementwise(combine)


def _is_size(element: Size | None) -> bool:
    return isinstance(element, Symbol) or (element is not None and element >= 0)


def _divide(a: int, b: int) -> int | None:
    return a // b if a >= 0 and b > 0 else None


def _equal(a: Size | None, b: Size | None) -> bool | None:
    if a is None or b is None:
        return None
    if a is b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return None if _is_size(a) and _is_size(b) else False


def _where(condition: Size | None, a: Size | None, b: Size | None) -> Size | None:
    return (a if condition else b) if isinstance(condition, int) else None


_RULES: dict[str, Callable[[Node, Facts], Elements | None]] = {
    "Add": _arithmetic(operator.add, 0, keeps_sign=True),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Div": _arithmetic(_divide, 1, keeps_sign=True),
    "Equal": _elementwise(_equal),
    "Gather": _gather,
    "Identity": _same,
    "Mul": _arithmetic(operator.mul, 1, keeps_sign=True),
    "Reshape": _same,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Squeeze": _same,
    "Sub": _arithmetic(operator.sub, 0, keeps_sign=False),
    "Unsqueeze": _same,
    "Where": _elementwise(_where),
}
