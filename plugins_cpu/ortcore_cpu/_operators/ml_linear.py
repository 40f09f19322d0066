"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.ml_features import listed
from ortcore_cpu._scores import as_rows, transform, two_sided
from ortcore_cpu._table import operator
from ortcore_providers import Array, Node

_Kernel = Callable[[Array], Any]

# Pairwise probabilities are kept this far from 0 and 1, as in libsvm.
_SMALLEST_PROBABILITY = 1e-7


def _model(name: str) -> Callable[[Callable[[Node], _Kernel]], object]:
    """Register a function that reads a node's attributes once, and returns its kernel."""

    def register(prepare: Callable[[Node], _Kernel]) -> object:
        @operator(f"ai.onnx.ml.{name}", numpy=True)
        def lower(node: Node, emit: Emitter) -> None:
            emit.numpy(prepare(node), node.inputs, node.outputs)

        return prepare

    return register


def _array(node: Node, name: str) -> Array:
    return np.array(node.attributes.get(name, ()), np.float64)


def _matrix(values: Array, rows: Array, name: str) -> Array:
    features = rows.shape[1]
    if not features or not values.size or values.size % features:
        raise ValueError(f"its {values.size} {name} do not make rows of {features} features")
    return values.reshape(-1, features)


def _affine(x: Array, coefficients: Array, intercepts: Array, count: int) -> Any:
    rows = as_rows(x)
    matrix = _matrix(coefficients, rows, "coefficients")
    if count and len(matrix) != count:
        raise ValueError(f"it takes {coefficients.size // count} features, not {rows.shape[1]}")
    return rows @ matrix.T + (intercepts if intercepts.size else 0)


@_model("LinearRegressor")
def linear_regressor(node: Node) -> _Kernel:
    coefficients, intercepts = _array(node, "coefficients"), _array(node, "intercepts")
    targets, name = node.attributes["targets"], node.attributes["post_transform"]
    return lambda x: transform(_affine(x, coefficients, intercepts, targets), name)


@_model("LinearClassifier")
def linear_classifier(node: Node) -> _Kernel:
    return _classify_linearly(node, _array(node, "intercepts"), _array(node, "intercepts").size)


def _classify_linearly(node: Node, intercepts: Array, count: int) -> _Kernel:
    coefficients, labels = _array(node, "coefficients"), np.array(listed(node, "classlabels_"))

    def classify(x: Array) -> tuple[Array, Array]:
        scores = _affine(x, coefficients, intercepts, count)
        if scores.shape[1] == 1 and len(labels) == 2:
            scores = two_sided(scores)
        return labels[scores.argmax(1)], transform(scores, node.attributes["post_transform"])

    return classify


def _similarities(node: Node) -> _Kernel:
    """Return a function that gives the kernel's value for each row and support vector."""
    kind, support = node.attributes["kernel_type"], _array(node, "support_vectors")
    parameters = node.attributes.get("kernel_params") or (0, 0, 0)

    def similarities(x: Array) -> Any:
        gamma, offset, degree = parameters
        rows = as_rows(x)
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
    similarities = _similarities(node) if node.attributes["n_supports"] else as_rows

    def regress(x: Array) -> Any:
        scores = _affine(similarities(x), coefficients, rho[:1], 1)
        if node.attributes["one_class"]:
            return np.where(scores > 0, 1, -1)
        return transform(scores, node.attributes["post_transform"])

    return regress


@_model("SVMClassifier")
def svm_classifier(node: Node) -> _Kernel:
    """One against one, laid out as in libsvm."""
    labels, rho = np.array(listed(node, "classlabels_")), _array(node, "rho")
    counts = node.attributes.get("vectors_per_class", ())
    if not any(counts):
        return _classify_linearly(node, rho[:1], len(labels))
    similarities, coefficients = _similarities(node), _array(node, "coefficients")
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
            scores = _couple(transform(-(scores * slopes + offsets), "LOGISTIC"), classes)
        elif classes == 2:
            scores = two_sided(scores)
        return labels[votes.argmax(1)], transform(scores, node.attributes["post_transform"])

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
