"""Restores the NaNs that some of OpenVINO's operators replace with numbers."""

from __future__ import annotations

import math
from dataclasses import replace

from ortcore_providers import ElementType, Graph, Node, NodeBuilder

_CLAMPS = ("Relu", "Clip", "HardSigmoid")
_SOFTMAXES = ("Softmax", "LogSoftmax")
# With AVX-512, OpenVINO finds NaN greater than any number, but rightly less than none.
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}


def with_nan_kept(graph: Graph) -> Graph:
    """Put NaN wherever ONNX's result has it, and make comparisons with NaN false."""
    nodes: list[Node] = []
    for node in graph.nodes:
        spreads = _matmul_spreads_nan(graph, node)
        if node.operator in _MIRRORED:
            node = replace(node, op_type=_MIRRORED[node.operator], inputs=node.inputs[::-1])
        loses_nan = node.operator in (*_CLAMPS, *_SOFTMAXES, "MaxPool")
        nodes += _repaired(node) if loses_nan and not spreads else [node]
    return replace(graph, nodes=tuple(nodes))


def _matmul_spreads_nan(graph: Graph, node: Node) -> bool:
    """Whether only matmuls read a Softmax's rows, so that one NaN in a row is as good as all.

    That is attention, which OpenVINO fuses only if no repair stands in the middle.
    A matmul by a weight is left out, since its kernel may skip zeros.
    """
    result = node.writes[0]
    if node.operator != "Softmax" or graph.is_output(result):
        return False
    return node.attributes["axis"] in (-1, len(result.shape or ()) - 1) and all(
        reader.operator == "MatMul"
        and reader.inputs[1] is not result
        and not reader.reads[1].constant
        for reader in graph.consumers(result)
    )


def _repaired(node: Node) -> list[Node]:
    build = NodeBuilder(node)
    raw = build.add(node.operator, *node.inputs, **node.attributes)
    if node.operator in _SOFTMAXES:
        # OpenVINO leaves NaN in only part of a row. The row's sum spreads it to the rest.
        sums = build.add("ReduceSum", raw, [node.attributes["axis"]], keepdims=1)
        is_nan = build.add("IsNaN", sums)
    else:
        is_nan = build.add("IsNaN", node.inputs[0])
    if node.operator == "MaxPool":
        # It also turns -inf into the lowest finite number. So pool marks: 2 for NaN, 0 for -inf.
        is_above = build.cast(build.add("Less", -math.inf, node.inputs[0]), ElementType.FLOAT)
        marks = build.add("Where", is_nan, 2, is_above)
        pooled = build.add("MaxPool", marks, **node.attributes)
        raw = build.add("Where", build.add("Less", pooled, 1), -math.inf, raw)
        is_nan = build.add("Greater", pooled, 1)
    build.become("Where", is_nan, math.nan, raw)
    return build.nodes
