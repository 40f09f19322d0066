"""Operands that runtimes accept in more forms than onnx.reference does."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_providers._graph.graph import Node

_RANKS = {
    "Compress": {1: 1},
    "CumSum": {1: 0},
    "Pad": {1: 1},
    "Resize": {2: 1, 3: 1},
}
"""By operator and input: whether it is a scalar (0) or a list (1), whatever shape it comes in."""

_TAKE_ROWS = frozenset(
    f"ai.onnx.ml.{model}{task}"
    for model in ("Linear", "SVM", "TreeEnsemble")
    for task in ("Classifier", "Regressor")
)


def in_standard_form(node: Node, operands: list[Any]) -> list[Any]:
    operands = list(operands)
    for index, rank in _RANKS.get(node.operator, {}).items():
        if node.input(index) is not None:
            operands[index] = operands[index].reshape((-1,) * rank)
    if node.operator in _TAKE_ROWS:
        operands[0] = np.atleast_2d(operands[0])
    elif node.operator == "ai.onnx.ml.OneHotEncoder" and operands[0].dtype.kind == "f":
        operands[0] = operands[0].astype(np.int64)
    elif node.operator.startswith("Reduce") and node.input(1) is not None:
        axes, rank = operands[1], operands[0].ndim
        axes = np.unique(np.where((-rank <= axes) & (axes < 0), axes + rank, axes))
        operands[1] = axes if rank else np.setdiff1d(axes, [0, -1])
    return operands
