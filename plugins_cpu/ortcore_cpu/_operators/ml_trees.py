"""Tree ensembles. A native step walks the trees; the few scores are finished in NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortcore_cpu._forest import Forest, column, read_by_ids, read_by_position
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.ml_features import listed
from ortcore_cpu._scores import TRANSFORMS, transform, two_sided
from ortcore_cpu._table import operator
from ortcore_providers import Array, ElementType, InvalidArgument, Node, Value

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # In the order of TreeEnsemble's numbers.


@contextlib.contextmanager
def _reading(node: Node) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError) as error:
        raise InvalidArgument(f"{node} is malformed: {error}.") from error


def _walk(node: Node, emit: Emitter, forest: Forest, aggregate: str) -> Value:
    """Emit the steps that give each row's raw scores, in float64."""
    x = node.inputs[0]
    if x is not None and x.element_type not in (ElementType.FLOAT, ElementType.DOUBLE):
        x = emit.temporary(ElementType.DOUBLE)
        emit.step("Cast", node.inputs[:1], [x], {"to": ElementType.DOUBLE})
    integers = (forest.roots, forest.branches, forest.leaf_starts, forest.targets)
    tables = [*(each.astype(np.int32) for each in integers), forest.thresholds, forest.weights]
    scores = emit.temporary(ElementType.DOUBLE)
    attributes = {
        "aggregate": aggregate,
        "targets": int(forest.target_count),
        "features": int(forest.branches[:, 0].max(initial=-1)) + 1,
    }
    emit.step("Forest", [x, *map(emit.constant, tables)], [scores], attributes)
    return scores


def _base_values(node: Node) -> Array:
    base = column(node, "base_values", np.float64)
    return base if base.size else np.zeros(1)


@operator("ai.onnx.ml.TreeEnsemble")
def lower_ensemble(node: Node, emit: Emitter) -> None:
    with _reading(node):
        forest = read_by_position(node)
        aggregate = dict(enumerate(_AGGREGATES))[node.attributes["aggregate_function"]]
        name = dict(enumerate(TRANSFORMS))[node.attributes["post_transform"]]
    emit.numpy(
        lambda scores: transform(scores, name), [_walk(node, emit, forest, aggregate)], node.outputs
    )


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def lower_regressor(node: Node, emit: Emitter) -> None:
    with _reading(node):
        forest = read_by_ids(node, "target", node.attributes.get("n_targets", 1))
    base, name = _base_values(node), node.attributes["post_transform"]
    scores = _walk(node, emit, forest, node.attributes["aggregate_function"])
    emit.numpy(lambda scores: transform(scores + base, name), [scores], node.outputs)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def lower_classifier(node: Node, emit: Emitter) -> None:
    labels = np.array(listed(node, "classlabels_"))
    with _reading(node):
        forest = read_by_ids(node, "class", len(labels))
    base, name = _base_values(node), node.attributes["post_transform"]
    # Converters write a binary classifier as one score for the second class, under either id:
    # a probability if no weight is negative and nothing transforms it, and otherwise a margin.
    voted = np.unique(forest.targets).tolist()
    single = voted if len(labels) == 2 and len(voted) == 1 else None
    is_probability = name == "NONE" and (forest.weights >= 0).all()

    def finish(scores: Array) -> tuple[Array, Any]:
        scores = scores + base
        if single:
            score = scores[:, single]
            scores = np.hstack([1 - score, score]) if is_probability else two_sided(score)
        # Rounded first, so that a tie which the output shows goes to the first class.
        return labels[scores.astype(np.float32).argmax(1)], transform(scores, name)

    emit.numpy(finish, [_walk(node, emit, forest, "SUM")], node.outputs)
