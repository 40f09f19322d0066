"""How the models of `ai.onnx.ml` turn raw scores into their outputs."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._types import FLOATS
from ortcore_providers import Array, ElementType, InvalidArgument, Node, Value

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's numbers for them."""


def finish_scores(
    node: Node,
    emit: Emitter,
    raw: Value,
    transform: str,
    *,
    base: Sequence[float] = (),
    labels: Array | None = None,
    binary_column: int | None = None,
    binary_total: float = 0,
    signs: bool = False,
) -> None:
    """Write `transform(raw + base)` to the node's last output, and the best label to its first.

    With a `binary_column`, that is the score of the second of two classes, and the first class has
    the rest of `binary_total`: 0 for a margin, and 1 for a probability. With `signs`, each score
    becomes 1 or -1, and is not transformed.
    """
    if transform not in TRANSFORMS:
        raise InvalidArgument(
            f"{node} has the post_transform {transform!r}, not one of {', '.join(TRANSFORMS)}."
        )
    output = next(iter(node.outputs[node.op_type.endswith("Classifier") :]), None)
    is_native = output is not None and output.element_type in FLOATS
    scores = output if output and is_native else emit.temporary(ElementType.DOUBLE)
    best = emit.temporary(ElementType.INT64)
    attributes = {
        "post_transform": "SIGN" if signs else transform,
        "to": scores.element_type,
        "base": list(base) or [0],
        "binary_column": binary_column,
        "binary_total": binary_total,
    }
    emit.step("Scores", [raw], [scores, best], attributes)
    if labels is not None:
        write_labels(node, emit, labels, best)
    if output is not None and not is_native:
        emit.step("Cast", [scores], [output], {"to": output.element_type})


def write_labels(node: Node, emit: Emitter, labels: Array, best: Value) -> None:
    """Write the label at each index in `best` to a classifier's first output, if it has one."""
    if node.outputs[0] is not None:
        emit.step("Gather", [emit.constant(labels), best], node.outputs[:1], {"axis": 0})
