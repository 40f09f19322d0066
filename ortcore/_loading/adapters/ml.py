"""Upgrades operators of the ai.onnx.ml domain.

TreeEnsembleClassifier and TreeEnsembleRegressor stay at version 3: TreeEnsemble, which replaces
them, has no labels or base values.
"""

from __future__ import annotations

from ortcore._loading.adapters.upgrader import Upgrader, adapter
from ortcore_providers import ElementType


@adapter("ai.onnx.ml.LabelEncoder", before=2)
def label_encoder(node: Upgrader) -> None:
    """It mapped between strings and their positions, in the direction that the input implied."""
    classes = node.attributes.pop("classes_strings", ())
    positions = tuple(range(len(classes)))
    if node.element_type() is ElementType.STRING:
        node.attributes.update(keys_strings=classes, values_int64s=positions)
    else:
        node.attributes.update(keys_int64s=positions, values_strings=classes)
