"""Linear models and support vector machines."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.ml_features import as_floats, class_labels
from ortcore_cpu._scores import finish_scores, write_labels
from ortcore_cpu._table import operator
from ortcore_providers import Array, ElementType, InvalidArgument, Node, Value


def _array(node: Node, name: str) -> Array:
    return np.array(node.attributes.get(name, ()), np.float64)


def _as_columns(node: Node, name: str, count: int, kind: str) -> Array:
    """Return a list of `count` rows as a matrix that has a column for each."""
    values = _array(node, name)
    if count < 1 or not values.size or values.size % count:
        raise InvalidArgument(f"{node} has {values.size} {name} for {count} {kind}.")
    return values.reshape(count, -1).T


def _linear_scores(node: Node, emit: Emitter, x: Value, count: int) -> Value:
    assert x.element_type is not None
    weights = _as_columns(node, "coefficients", count, "scores").astype(x.element_type.dtype, "C")
    scores = emit.temporary(x.element_type)
    emit.lower(Node("MatMul", (x, emit.constant(weights)), (scores,)))
    return scores


@operator("ai.onnx.ml.LinearRegressor", "ai.onnx.ml.LinearClassifier")
def lower_linear_model(node: Node, emit: Emitter) -> None:
    coefficients, intercepts = _array(node, "coefficients"), _array(node, "intercepts")
    labels = class_labels(node) if node.op_type == "LinearClassifier" else None
    features = (node.reads[0].shape or (None,))[-1]
    if labels is None:
        count = node.attributes["targets"]
    elif not intercepts.size and isinstance(features, int) and features:
        count = coefficients.size // features
    else:
        count = intercepts.size or len(labels)
    finish_scores(
        node,
        emit,
        _linear_scores(node, emit, as_floats(node.reads[0], emit), count),
        node.attributes["post_transform"],
        base=intercepts.tolist(),
        labels=labels,
        binary_column=0 if labels is not None and (len(labels), count) == (2, 1) else None,
    )


def _kernel_scores(node: Node, emit: Emitter, x: Value, count: int) -> tuple[Value, Value]:
    """Return the scores that `count` support vectors give, and the index of each row's class."""
    vectors = np.ascontiguousarray(_as_columns(node, "support_vectors", count, "vectors"))
    weights = [emit.constant(each) for each in (vectors, _array(node, "coefficients"))]
    results = emit.temporary(ElementType.DOUBLE), emit.temporary(ElementType.INT64)
    settings = ("kernel_type", "kernel_params", "vectors_per_class", "rho", "prob_a", "prob_b")
    emit.step(
        "SupportVectors",
        [x, *weights],
        results,
        {key: node.attributes.get(key) for key in settings},
    )
    return results


@operator("ai.onnx.ml.SVMRegressor")
def lower_svm_regressor(node: Node, emit: Emitter) -> None:
    x, base = emit.cast(node.reads[0], ElementType.DOUBLE), []
    if count := node.attributes["n_supports"]:
        scores, _ = _kernel_scores(node, emit, x, count)
    else:
        scores, base = _linear_scores(node, emit, x, 1), _array(node, "rho")[:1].tolist()
    signs = bool(node.attributes["one_class"])
    finish_scores(node, emit, scores, node.attributes["post_transform"], base=base, signs=signs)


@operator("ai.onnx.ml.SVMClassifier")
def lower_svm_classifier(node: Node, emit: Emitter) -> None:
    x, labels = emit.cast(node.reads[0], ElementType.DOUBLE), class_labels(node)
    counts, name = node.attributes.get("vectors_per_class", ()), node.attributes["post_transform"]
    if not any(counts):
        scores, base = _linear_scores(node, emit, x, len(labels)), _array(node, "rho")[:1].tolist()
        finish_scores(node, emit, scores, name, base=base, labels=labels)
        return
    if len(counts) != len(labels):
        raise InvalidArgument(
            f"{node} has {len(labels)} labels, but {len(counts)} entries in vectors_per_class."
        )
    scores, best = _kernel_scores(node, emit, x, sum(counts))
    write_labels(node, emit, labels, best)
    finish_scores(node, emit, scores, name)
