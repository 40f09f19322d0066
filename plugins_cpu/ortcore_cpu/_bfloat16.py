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

_SMALLEST_SIZE = 1 << 16  # A matrix below this may well stay in a cache.

# Looking costs a read of the model's file, and a model's weights are seldom of two kinds. So the
# first that needs all its bits ends the search in its partition.
_GIVEN_UP: weakref.WeakSet[Emitter] = weakref.WeakSet()


def fit_bfloat16(matrices: Sequence[Value | None], emit: Emitter) -> bool:
    """Whether all of these float32 constants are worth packing as bfloat16, and lose nothing."""
    values = [value for value in matrices if value]
    if not emit.context.optimize or emit in _GIVEN_UP:
        return False
    if sum(value.constant.size for value in values if value.constant) < _SMALLEST_SIZE:
        return False
    # The answer is kept as a weight of one byte, so that a warm cache spares reading the matrices.
    (fits,) = emit.packed_bytes(values, "whether bfloat16 holds them", 1, _judge).numpy()
    if not fits:
        _GIVEN_UP.add(emit)
    return bool(fits)


def _judge(matrices: Sequence[Array], answer: Array) -> None:
    answer[0] = not any(
        np.bitwise_or.reduce(matrix.view(np.uint32), axis=None) & 0xFFFF for matrix in matrices
    )
