"""Tree ensembles. One step walks the trees, and another finishes the scores."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from ortcore_cpu._forest import Forest, column, distinct, read_by_ids, read_by_position
from ortcore_cpu._forest_tables import pack_forest
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.ml_features import class_labels
from ortcore_cpu._scores import TRANSFORMS, finish_scores
from ortcore_cpu._table import operator
from ortcore_providers import ElementType, InvalidArgument, Node, Value

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # In the order of TreeEnsemble's numbers.


@contextlib.contextmanager
def _reading(node: Node) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError) as error:
        raise InvalidArgument(f"{node} is malformed: {error}.") from error


def _walk(node: Node, emit: Emitter, forest: Forest, aggregate: str) -> Value:
    """Emit the steps that give each row's raw scores, in float64."""
    x_type = node.reads[0].element_type
    x_type = x_type if x_type is ElementType.FLOAT else ElementType.DOUBLE
    features = distinct(forest.branches[:, 0])
    tables = pack_forest(emit, forest, features, x_type, adds=aggregate in ("SUM", "AVERAGE"))
    scores = emit.temporary(ElementType.DOUBLE)
    attributes = {
        "aggregate": aggregate,
        "targets": int(forest.target_count),
        "trees": len(forest.roots),
        "features": features.tolist(),
    }
    emit.step("Forest", [emit.cast(node.reads[0], x_type), *tables], [scores], attributes)
    return scores


def _base_values(node: Node) -> list[float]:
    return list(column(node, "base_values", np.float64))


@operator("ai.onnx.ml.TreeEnsemble")
def lower_ensemble(node: Node, emit: Emitter) -> None:
    with _reading(node):
        forest = read_by_position(node)
        aggregate = dict(enumerate(_AGGREGATES))[node.attributes["aggregate_function"]]
        name = dict(enumerate(TRANSFORMS))[node.attributes["post_transform"]]
    finish_scores(node, emit, _walk(node, emit, forest, aggregate), name)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def lower_regressor(node: Node, emit: Emitter) -> None:
    with _reading(node):
        forest = read_by_ids(node, "target", node.attributes.get("n_targets", 1))
    scores = _walk(node, emit, forest, node.attributes["aggregate_function"])
    finish_scores(node, emit, scores, node.attributes["post_transform"], base=_base_values(node))


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def lower_classifier(node: Node, emit: Emitter) -> None:
    labels = class_labels(node)
    with _reading(node):
        forest = read_by_ids(node, "class", len(labels))
    name = node.attributes["post_transform"]
    # Converters write a binary classifier as one score for the second class, under either id:
    # a probability if no weight is negative and nothing transforms it, and otherwise a margin.
    voted = distinct(forest.targets).tolist()
    finish_scores(
        node,
        emit,
        _walk(node, emit, forest, "SUM"),
        name,
        base=_base_values(node),
        labels=labels,
        binary_column=voted[0] if len(labels) == 2 and len(voted) == 1 else None,
        binary_total=int(name == "NONE" and (forest.weights >= 0).all()),
    )
