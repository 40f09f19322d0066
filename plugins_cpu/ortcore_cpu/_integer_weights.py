"""Packs constant 8-bit matrices for the integer GEMM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, Value


def packed_matrices(
    weights: Value,
    count: int,
    depth: int,
    columns: int,
    transposed: int,
    emit: Emitter,
    run_length: int = 0,
) -> Value:
    """Pack `count` matrices. A convolution's filters are first made channels-last.

    With `run_length`, each run of that many steps of depth is padded to a multiple of four.
    """
    padding = -run_length % 4
    depth += padding and depth // run_length * padding
    settings = {"count": count, "depth": depth, "columns": columns, "transposed": transposed}

    def pack(sources: Sequence[Array], target: Array) -> None:
        source = np.ascontiguousarray(np.moveaxis(sources[0], 1, -1))
        if padding:  # The kernels subtract 128 from unsigned weights.
            zero = 128 if source.dtype == np.uint8 else 0
            runs = source.reshape(-1, run_length)
            source = np.pad(runs, [(0, 0), (0, padding)], constant_values=zero)
        details = {"type": weights.element_type, "threads": emit.context.threads}
        _native.call_helper("pack_integer_weights", [source, target], {**settings, **details})

    width = _native.call_helper("panel_width", [], {})
    layout = (
        f"{count}x{depth}x{columns} in ranked quads, panels of {width}"
        + ", transposed" * transposed
        + f", runs of {run_length}" * bool(padding)
    )
    nbytes = _native.call_helper("pack_integer_weights", [], settings)
    return emit.packed([weights], layout, nbytes, pack)
