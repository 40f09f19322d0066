"""Packs constant 8-bit matrices for the integer GEMM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, Value


def packed_matrices(
    weights: Value, count: int, depth: int, columns: int, transposed: int, emit: Emitter
) -> Value:
    """Pack `count` matrices. A convolution's filters are first made channels-last."""
    settings = {"count": count, "depth": depth, "columns": columns, "transposed": transposed}

    def pack(sources: Sequence[Array], target: Array) -> None:
        source = np.ascontiguousarray(np.moveaxis(sources[0], 1, -1))
        details = {"type": weights.element_type, "threads": emit.context.threads}
        _native.call_helper("pack_integer_weights", [source, target], {**settings, **details})

    width = _native.call_helper("panel_width", [], {})
    layout = (
        f"{count}x{depth}x{columns} in ranked quads, panels of {width}"
        + ", transposed" * transposed
    )
    nbytes = _native.call_helper("pack_integer_weights", [], settings)
    return emit.packed([weights], layout, nbytes, pack)
