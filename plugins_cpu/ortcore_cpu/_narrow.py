"""Finds float32 weights that bfloat16 holds exactly, as those of most language models are.

Decoding is bound by reading the weights, so half the bytes is nearly twice the speed. They are
widened again as they are read, and the arithmetic stays float32.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_providers import Value

_SMALLEST_SIZE = 1 << 16  # A matrix below this may well stay in a cache.

# Looking costs a read of the model's file, and a model's weights are seldom of two kinds. So the
# first that needs all its bits ends the search in its partition.
_GIVEN_UP: weakref.WeakSet[Emitter] = weakref.WeakSet()


def fit_bfloat16(matrices: Sequence[Value | None], emit: Emitter) -> bool:
    """Whether all of these float32 constants are worth packing as bfloat16, and lose nothing."""
    constants = [value.constant for value in matrices if value and value.constant]
    if not emit.context.optimize or emit in _GIVEN_UP:
        return False
    if sum(constant.size for constant in constants) < _SMALLEST_SIZE:
        return False
    for constant in constants:
        if np.bitwise_or.reduce(constant.numpy().view(np.uint32), axis=None) & 0xFFFF:
            _GIVEN_UP.add(emit)
            return False
    return True
