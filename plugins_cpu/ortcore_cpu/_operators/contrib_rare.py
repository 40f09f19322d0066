"""onnxruntime's operators for scikit-learn, and its matrix inverse."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, numpy_kernel, operator
from ortcore_cpu._types import FLOATS, STRING
from ortcore_providers import Array, DerivedConstant, ElementType, Node

_WORDS = {ElementType.INT32, ElementType.UINT32, ElementType.INT64, ElementType.UINT64}


native("com.microsoft.MurmurHash3", types=FLOATS | STRING | _WORDS)


@operator("com.microsoft.CDist", types=FLOATS)
def distances(node: Node, emit: Emitter) -> None:
    x, points = node.reads
    if (known := points.constant) is None:
        columns = emit.temporary(points.element_type)
        emit.lower(Node("Transpose", (points,), (columns,)))
    else:
        columns = DerivedConstant(
            known.element_type, known.shape[::-1], np.transpose, [points], "transposed"
        ).named(points.name)
    emit.step("CDist", [x, columns], node.outputs, {"metric": "sqeuclidean", **node.attributes})


@numpy_kernel("com.microsoft.Inverse", types=FLOATS, widen=True)
def invert(x: Array) -> Any:
    return np.linalg.inv(x.astype(np.float64))
