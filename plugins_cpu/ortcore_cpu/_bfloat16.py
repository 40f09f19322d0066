"""Finds float32 weights that bfloat16 holds exactly, as those of most language models are.

Decoding is bound by reading the weights, so half the bytes is nearly twice the speed. They are
widened again as they are read, and the arithmetic stays float32.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, Value

_SMALLEST_SIZE = 1 << 16  # A smaller matrix is likely to stay in the processor's cache.

# Checking a weight reads it from the model's file, and a model seldom mixes the two kinds. So the
# first weight that needs float32 ends the search for its partition.
_NEEDS_FLOAT32: weakref.WeakSet[Emitter] = weakref.WeakSet()


def fit_bfloat16(
    matrices: Sequence[Value | None], emit: Emitter, smallest_size: int = _SMALLEST_SIZE
) -> bool:
    """Whether all of these float32 constants are worth packing as bfloat16, and lose nothing."""
    values = [value for value in matrices if value]
    if not emit.context.optimize or emit in _NEEDS_FLOAT32:
        return False
    if sum(value.constant.size for value in values if value.constant) < smallest_size:
        return False
    # The answer is kept as a weight of one byte, so a warm cache need not read the matrices.
    (fits,) = emit.packed_bytes(values, "whether bfloat16 holds them", 1, _check_low_bits).numpy()
    if not fits:
        _NEEDS_FLOAT32.add(emit)
    return bool(fits)


def _check_low_bits(matrices: Sequence[Array], answer: Array) -> None:
    answer[0] = not any(
        np.bitwise_or.reduce(matrix.view(np.uint32), axis=None) & 0xFFFF for matrix in matrices
    )
