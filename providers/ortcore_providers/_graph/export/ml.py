"""Converts operators of the ai.onnx.ml domain."""

from __future__ import annotations

from collections.abc import Set

from ortcore_providers._graph.export.downgrader import Downgrader, conversion
from ortcore_providers._graph.export.schemas import Inexpressible

_REMOVED_IN_5 = {"ai.onnx.ml.TreeEnsembleClassifier", "ai.onnx.ml.TreeEnsembleRegressor"}


def usable_opset(own: int, operators: Set[str]) -> int:
    """Return the opset to start from: the model's own, unless it has removed one of these."""
    return min(own, 4) if operators & _REMOVED_IN_5 else own


@conversion("ai.onnx.ml.LabelEncoder", before=2)
def label_encoder(node: Downgrader) -> None:
    """It mapped between strings and their positions, in the direction that the input implied."""
    attributes = node.attributes
    strings, numbers = ("keys", "values") if "keys_strings" in attributes else ("values", "keys")
    classes = attributes.pop(f"{strings}_strings", None)
    if classes is None or attributes.pop(f"{numbers}_int64s", None) != tuple(range(len(classes))):
        raise Inexpressible("LabelEncoder maps only between strings and their positions")
    attributes["classes_strings"] = classes
    del attributes["default_float"]
