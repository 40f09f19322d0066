"""Operands that NumPy would broadcast or reshape are refused, at load if their shapes are fixed."""

import numpy as np
import pytest

from ortcore import InferenceSession
from ortcore.errors import InvalidArgument, InvalidGraph
from tests.support.graphs import parse

REFERENCE = ["ReferenceExecutionProvider"]
LABELS = np.array([0, 2])
TREE = """ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0], nodes_nodeids = [0],
    nodes_featureids = [0], nodes_modes = ["LEAF"], nodes_values = [0.0], nodes_truenodeids = [0],
    nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
    target_weights = [1.0]>(x)"""

cases = pytest.mark.parametrize(
    ("call", "shape", "reason"),
    [
        ("DFT<onesided = 1>(x)", (1, 4, 2), "takes a real signal"),
        ("DFT(x)", (1, 4, 3), r"size 1 \(real\) or 2"),
        ("NegativeLogLikelihoodLoss(scores, labels, x)", (1,), r"weights must have shape \[3\]"),
        ("SoftmaxCrossEntropyLoss(scores, labels, x)", (4,), r"weights must have shape \[3\]"),
        pytest.param(TREE, (3, 2, 1), "one or two axes", id="trees"),
    ],
)


def model(call, sizes):
    text = f"(float[{sizes}] x) => (float[] y) {{ y = {call} }}"
    return parse(text, scores=np.ones((2, 3), np.float32), labels=LABELS)


@cases
def test_fixed_shapes_are_refused_at_load(call, shape, reason):
    with pytest.raises(InvalidGraph, match=reason):
        InferenceSession(model(call, ", ".join(map(str, shape))))


@cases
def test_the_reference_provider_refuses_them_in_a_run(call, shape, reason):
    session = InferenceSession(model(call, ""), providers=REFERENCE)
    with pytest.raises(InvalidArgument, match=reason):
        session.run(None, {"x": np.ones(shape, np.float32)})
