"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.ml_features import as_floats, class_labels
from ortcore_cpu._scores import finish_scores
from ortcore_cpu._table import operator
from ortcore_providers import Array, ElementType, InvalidArgument, Node

_Kernel = Callable[[Array], Any]

# Pairwise probabilities are kept this far from 0 and 1, as in libsvm.
_SMALLEST_PROBABILITY = 1e-7


def _model(name: str) -> Callable[[Callable[[Node], _Kernel]], object]:
    """Register a function that reads a node's attributes once, and returns its kernel.

    The last result of that is the scores, as they are before `post_transform`.
    """

    def register(prepare: Callable[[Node], _Kernel]) -> object:
        @operator(f"ai.onnx.ml.{name}", numpy=True)
        def lower(node: Node, emit: Emitter) -> None:
            scores = emit.temporary(ElementType.DOUBLE)
            labels = node.outputs[:1] if node.op_type == "SVMClassifier" else ()
            emit.numpy(prepare(node), node.inputs, [*labels, scores])
            name = "NONE" if node.attributes.get("one_class") else node.attributes["post_transform"]
            finish_scores(node, emit, scores, name)

        return prepare

    return register


def _array(node: Node, name: str) -> Array:
    return np.array(node.attributes.get(name, ()), np.float64)


def _matrix(values: Array, rows: Array, name: str) -> Array:
    features = rows.shape[1]
    if not features or not values.size or values.size % features:
        raise ValueError(f"its {values.size} {name} do not make rows of {features} features")
    return values.reshape(-1, features)


def _as_rows(x: Array) -> Array:
    if x.ndim not in (1, 2):
        raise ValueError("the input must have the shape [features] or [rows, features]")
    return np.atleast_2d(x).astype(np.float64)


def _affine(x: Array, coefficients: Array, intercept: Array, count: int) -> Any:
    rows = _as_rows(x)
    matrix = _matrix(coefficients, rows, "coefficients")
    if count and len(matrix) != count:
        raise ValueError(f"it takes {coefficients.size // count} features, not {rows.shape[1]}")
    return rows @ matrix.T + (intercept if intercept.size else 0)


def _two_sided(score: Array) -> Array:
    """From a binary classifier's one column, the margin for each class."""
    return np.hstack([-score, score])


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
    if count < 1 or not coefficients.size or coefficients.size % count:
        raise InvalidArgument(f"{node} has {coefficients.size} coefficients for {count} scores.")
    x = as_floats(node.reads[0], emit)
    assert x.element_type is not None
    weights = coefficients.reshape(count, -1).T.astype(x.element_type.dtype, "C")
    scores = emit.temporary(x.element_type)
    emit.lower(Node("MatMul", (x, emit.constant(weights)), (scores,)))
    finish_scores(
        node,
        emit,
        scores,
        node.attributes["post_transform"],
        base=intercepts.tolist(),
        labels=labels,
        binary_column=0 if labels is not None and (len(labels), count) == (2, 1) else None,
    )


def _similarities(node: Node) -> _Kernel:
    """Return a function that gives the kernel's value for each row and support vector."""
    kind, support = node.attributes["kernel_type"], _array(node, "support_vectors")
    parameters = node.attributes.get("kernel_params") or (0, 0, 0)

    def similarities(x: Array) -> Any:
        gamma, offset, degree = parameters
        rows = _as_rows(x)
        vectors = _matrix(support, rows, "support vector elements")
        products = rows @ vectors.T
        if kind == "RBF":
            squares = (rows**2).sum(1, keepdims=True) + (vectors**2).sum(1) - 2 * products
            return np.exp(-gamma * np.maximum(squares, 0))
        if kind == "POLY":
            return (gamma * products + offset) ** degree
        if kind == "SIGMOID":
            return np.tanh(gamma * products + offset)
        if kind != "LINEAR":
            raise ValueError(f"kernel_type is {kind!r}, not LINEAR, POLY, RBF or SIGMOID")
        return products

    return similarities


@_model("SVMRegressor")
def svm_regressor(node: Node) -> _Kernel:
    coefficients, rho = _array(node, "coefficients"), _array(node, "rho")
    similarities = _similarities(node) if node.attributes["n_supports"] else _as_rows

    def regress(x: Array) -> Any:
        scores = _affine(similarities(x), coefficients, rho[:1], 1)
        if node.attributes["one_class"]:
            return np.where(scores > 0, 1, -1)
        return scores

    return regress


@_model("SVMClassifier")
def svm_classifier(node: Node) -> _Kernel:
    """One against one, laid out as in libsvm."""
    labels, rho = class_labels(node), _array(node, "rho")
    counts = node.attributes.get("vectors_per_class", ())
    coefficients = _array(node, "coefficients")

    def classify_linearly(x: Array) -> tuple[Array, Array]:
        scores = _affine(x, coefficients, rho[:1], len(labels))
        return labels[scores.argmax(1)], scores

    if not any(counts):
        return classify_linearly
    similarities = _similarities(node)
    slopes, offsets = _array(node, "prob_a"), _array(node, "prob_b")
    edges = [0, *itertools.accumulate(counts)]
    spans = [slice(*pair) for pair in itertools.pairwise(edges)]

    def classify(x: Array) -> tuple[Array, Array]:
        classes, values = len(labels), similarities(x)
        if (len(counts), edges[-1], rho.size) != (
            classes,
            values.shape[1],
            classes * (classes - 1) // 2,
        ):
            raise ValueError("its labels, support vectors, vectors_per_class and rho do not agree")
        duals = coefficients.reshape(classes - 1, edges[-1])
        pairs = list(itertools.combinations(range(classes), 2))
        scores, votes = np.empty((len(values), len(pairs))), np.zeros((len(values), classes))
        for column, (i, j) in enumerate(pairs):
            margin = values[:, spans[i]] @ duals[j - 1, spans[i]]
            scores[:, column] = margin + values[:, spans[j]] @ duals[i, spans[j]] + rho[column]
            votes[:, i] += scores[:, column] > 0
            votes[:, j] += scores[:, column] <= 0
        if slopes.size:
            scores = _couple(1 / (1 + np.exp(scores * slopes + offsets)), classes)
        elif classes == 2:
            scores = _two_sided(scores)
        return labels[votes.argmax(1)], scores

    return classify


def _couple(pairwise: Array, classes: int) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It iterates, and stops where libsvm does, since solving exactly moves the third digit.
    """
    upper = np.triu_indices(classes, 1)
    r = np.zeros((len(pairwise), classes, classes))
    r[:, upper[0], upper[1]] = pairwise.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
    r[:, upper[1], upper[0]] = 1 - r[:, upper[0], upper[1]]
    q = np.eye(classes) * (r**2).sum(1)[:, None] - r * r.transpose(0, 2, 1)
    p = np.full((len(r), classes), 1 / classes)

    def residuals() -> Any:
        gradient = np.einsum("nij,nj->ni", q, p)
        return (p * gradient).sum(1, keepdims=True) - gradient

    for _ in range(max(100, classes)):
        unsettled = np.abs(residuals()).max(1, initial=0) >= 0.005 / classes
        if not unsettled.any():
            break
        for index in range(classes):
            p[:, index] += unsettled * residuals()[:, index] / q[:, index, index]
            p /= p.sum(1, keepdims=True)
    return p
