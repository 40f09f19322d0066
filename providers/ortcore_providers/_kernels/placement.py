"""Decides which nodes are shape arithmetic, to be evaluated on the host once per input shape."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._kernels.table import Kernel
from ortcore_providers._operators.families.views import VIEWS
from ortcore_providers._operators.host import can_evaluate

Kernels: TypeAlias = Mapping[Node, Kernel | None]
"""The nodes that the device can run. A view has no kernel."""

# These have small inputs and large outputs, so it is cheaper to upload the inputs.
_EXPANDING = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
_SMALL_ELEMENTS = 64
# A larger constant is a weight: the host would have to keep a copy of its own.
_MAX_CONSTANT_ELEMENTS = 1 << 16


def is_numeric(node: Node) -> bool:
    values = (*node.reads, *node.writes)
    return all(value.element_type not in (None, ElementType.STRING) for value in values)


def is_view(node: Node) -> bool:
    return node.operator in VIEWS and is_numeric(node)


def is_shape_query(node: Node) -> bool:
    """Return whether the node reads only its input's shape."""
    return node.operator in ("Shape", "Size") and is_numeric(node)


def is_evaluable(node: Node) -> bool:
    sizes = (value.constant.size for value in node.reads if value.constant is not None)
    return (
        is_numeric(node) and can_evaluate(node) and max(sizes, default=0) <= _MAX_CONSTANT_ELEMENTS
    )


def host_operands(node: Node, kernel: Kernel | None) -> list[Value]:
    """Return the inputs that a device node needs on the host."""
    positions = {1} if kernel is None else {*kernel.operator.resolved, *kernel.host}
    return [v for i, v in enumerate(node.inputs) if v is not None and i in positions]


def device_operands(node: Node, kernel: Kernel | None) -> dict[int, Value]:
    """Return the inputs that a device node needs on the device, by position."""
    positions = [0] if kernel is None else kernel.arguments(node)
    return {
        index: value
        for index in positions
        if (value := node.inputs[index]) is not None
        and (kernel is None or index not in kernel.host)
        and (kernel is None or index not in kernel.packs or value.constant is None)
    }


def derived_nodes(nodes: Sequence[Node], given: Collection[Value] = ()) -> set[Node]:
    """Return the nodes that can be computed from shapes, constants and `given` values alone."""
    known, derived = set(given), set()
    for node in nodes:
        follows = all(value in known or value.constant is not None for value in node.reads)
        if is_shape_query(node) or (follows and is_evaluable(node)):
            derived.add(node)
            known.update(node.writes)
    return derived


def host_nodes(
    nodes: Sequence[Node],
    kernels: Kernels,
    given: Collection[Value] = (),
    wanted: Collection[Value] = (),
) -> set[Node]:
    """Choose the nodes to evaluate on the host.

    The `given` values are already there, and the `wanted` ones should end up there.
    """
    derived = derived_nodes(nodes, given)
    host, needed = set(), set(wanted)
    for node in reversed(nodes):
        if is_shape_query(node):
            host.add(node)
        elif (node in derived and node not in kernels) or (
            not needed.isdisjoint(node.writes)
            and is_evaluable(node)
            and (node in derived or node not in kernels or all(map(_is_small, node.reads)))
        ):
            host.add(node)
            needed.update(node.reads)
        elif node in kernels:
            needed.update(host_operands(node, kernels[node]))

    # A node whose inputs are on the host runs there too, once per shape instead of at every run.
    on_host = set(given)
    for node in nodes:
        if node in derived and node not in host and node.op_type not in _EXPANDING:
            operands = device_operands(node, kernels[node]).values()
            if not on_host.isdisjoint(operands) and all(
                value in on_host or (value.constant is not None and _is_small(value))
                for value in operands
            ):
                host.add(node)
        if node in host:
            on_host.update(node.writes)
    return host


def _is_small(value: Value) -> bool:
    if value.shape is None:
        return False
    sizes = [size for size in value.shape if isinstance(size, int)]
    return len(sizes) == len(value.shape) and math.prod(sizes) <= _SMALL_ELEMENTS
