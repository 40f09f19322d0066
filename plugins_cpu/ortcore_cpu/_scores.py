"""How the models of `ai.onnx.ml` turn raw scores into their outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, ElementType, InvalidArgument, Node, Value, import_atomically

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
) -> None:
    """Write `transform(raw + base)` to the node's last output, and the best label to its first.

    With a `binary_column`, that is the score of the second of two classes, and the first class has
    the rest of `binary_total`: 0 for a margin, and 1 for a probability.
    """
    if transform not in TRANSFORMS:
        raise InvalidArgument(
            f"{node} has the post_transform {transform!r}, not one of {', '.join(TRANSFORMS)}."
        )
    scores, best = emit.temporary(ElementType.DOUBLE), emit.temporary(ElementType.INT64)
    attributes = {
        "post_transform": "NONE" if transform == "PROBIT" else transform,
        "base": list(base) or [0],
        "binary_column": binary_column,
        "binary_total": binary_total,
    }
    emit.step("Scores", [emit.cast(raw, ElementType.DOUBLE)], [scores, best], attributes)
    if labels is not None and node.outputs[0] is not None:
        emit.step("Gather", [emit.constant(labels), best], node.outputs[:1], {"axis": 0})
    position = int(node.op_type.endswith("Classifier"))
    for output in filter(None, node.outputs[position:]):
        if transform == "PROBIT":
            emit.numpy(np.vectorize(_probit, [float]), [scores], [output])
        else:
            emit.step("Cast", [scores], [output], {"to": output.element_type})


def _probit(p: float) -> float:
    import_atomically("statistics")
    import statistics  # Slow to import, and seldom wanted.

    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)
