"""Turns the sizes that a graph reads from its tensors into constants, where they cannot vary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortcore_providers import Array, Node, OrtError, Value
from ortcore_providers._for_core import ShapeAnalysis, evaluate

_MAX_RANK = 64


class SizeFolder:
    """Folds Shape, and Gather or Slice of it. Give it every node that is kept, in order.

    The shape in a type only suggests a candidate, which is then proved from the model's inputs,
    whose sizes are checked at every run. Many models have no candidate, and so pay for no proof.
    """

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._analysis = ShapeAnalysis(trusted=set(inputs))
        self._hints: dict[Value | None, Array] = {}  # What each Shape gives, with -1 for unknown.

    def fold(self, node: Node) -> list[Value | None] | None:
        """Return a constant for the node's output, or None to keep the node."""
        self._analysis.visit(node)
        hint = self._hint(node)
        if hint is None or hint.min(initial=0) < 0:
            return None
        if self._analysis.integers(node.outputs[0]) != tuple(hint.ravel().tolist()):
            return None
        return [Value.from_numpy(node.writes[0].name, hint.copy())]

    def _hint(self, node: Node) -> Array | None:
        if node.operator == "Shape" and (shape := node.reads[0].shape) is not None:
            part = shape[node.attributes.get("start") : node.attributes.get("end")]
            hint = np.array([size if isinstance(size, int) else -1 for size in part], np.int64)
            self._hints[node.writes[0]] = hint
            return hint
        if node.operator not in ("Gather", "Slice") or node.inputs[0] not in self._hints:
            return None
        operands: list[Array | None] = [self._hints[node.inputs[0]]]
        for value in node.inputs[1:]:
            if value is not None and (value.constant is None or value.constant.size > _MAX_RANK):
                return None
            operands.append(value.constant.numpy() if value and value.constant else None)
        try:
            return evaluate(node, operands)[0]
        except OrtError:
            return None
