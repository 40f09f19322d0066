"""Handles the forms that ONNX forbids but models use, so that kernels never see them.

Where a standard form means the same, the kernel is given that. Otherwise the node is declined.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._operators.geometry import Window
from ortcore_providers._operators.symbolic import Shape, replaced

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def nonstandard_form(node: Node, has_own_rule: bool) -> str | None:
    """Say why a kernel should not be given `node`. One with its own rule checks shapes itself."""
    coordinates = node.attributes.get("coordinate_transformation_mode")
    if node.operator == "Resize" and coordinates == "tf_half_pixel_for_nn":
        return "kernels do not take tf_half_pixel_for_nn, which ONNX has withdrawn"
    if node.operator == "PRelu" and not has_own_rule and _stretches(*node.inputs):
        return "the PRelu kernel does not broadcast its input to a larger slope"
    return None


def _stretches(x: Value | None, slope: Value | None) -> bool:
    if x is None or slope is None or x.shape is None or slope.shape is None:
        return False
    pairs = zip(reversed(x.shape), reversed(slope.shape), strict=False)
    return len(slope.shape) > len(x.shape) or any(
        size == 1 and isinstance(other, int) and other != 1 for size, other in pairs
    )


def standard_node(node: Node, geometry: Any) -> Node:
    """Shrink a pool's `kernel_shape` to its window, if it is wider than the padded input."""
    if node.operator not in _POOLS or not isinstance(geometry, Window):
        return node
    if (
        node.attributes.get("ceil_mode")
        or tuple(node.attributes["kernel_shape"]) == geometry.kernel
    ):
        return node
    return dataclasses.replace(
        node,
        attributes={**node.attributes, "kernel_shape": geometry.kernel},
        origins=node.origins or (node,),
    )


def placeholder_shapes(node: Node, shapes: Mapping[Value, Shape]) -> list[tuple[int, Shape]]:
    """Return the position of each empty part of a Concat, and the shape in which it would fit."""
    if node.operator != "Concat":
        return []
    joined = shapes[node.writes[0]]
    axis = node.attributes["axis"] % len(joined)
    return [
        (position, replaced(joined, axis, 0))
        for position, value in enumerate(node.inputs)
        if value is not None and shapes[value][axis] == 0
    ]
