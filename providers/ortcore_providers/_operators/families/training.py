"""Losses, gradients and optimisers."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, replaced

FAMILY = Family()
_DOMAIN = "ai.onnx.preview.training"


@FAMILY.rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(node: Node, scores: Shape, labels: Shape, weights: Shape | None = None) -> Resolved:
    if scores is not UNKNOWN:
        require(len(scores) >= 2, "the scores must have at least two axes")
        check.shape(
            labels, replaced(scores, 1), "the labels", at_run=node.op_type.startswith("Softmax")
        )
        check.shape(weights, scores[1:2], "the weights")
    return [labels if node.attributes["reduction"] == "none" else (), scores], None


def _updated(node: Node, inputs: Shape) -> Shape:
    """Pick the inputs that an optimiser returns anew: the tensors, and then their states.

    Its inputs are the rate, the step, the tensors, their gradients, and then their states.
    """
    count = len(inputs) - 2 - len(node.outputs)
    kinds = 3 if node.op_type == "Adam" else 2
    require(count * kinds == len(node.outputs), f"each tensor must have {kinds} outputs")
    return inputs[2 : 2 + count] + inputs[2 + 2 * count :]


@FAMILY.rule(
    f"{_DOMAIN}.Adagrad {_DOMAIN}.Adam {_DOMAIN}.Momentum",
    types=lambda node: [value.element_type for value in _updated(node, node.inputs)],
    partial=True,
)
def optimizer(node: Node, *operands: Shape) -> Resolved:
    return _updated(node, operands), None


@FAMILY.rule(
    f"{_DOMAIN}.Gradient", types=lambda node: [v.element_type for v in node.inputs], partial=True
)
def gradient(node: Node, *operands: Shape) -> Resolved:
    return operands, None
