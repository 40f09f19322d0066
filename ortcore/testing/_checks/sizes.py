"""Sizes on both sides of tiles and launch limits, along each axis of each operator in turn."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ortcore.errors import OutOfMemory
from ortcore.testing._cases import Batch
from ortcore.testing._checks.forms import Form, kernel_support, verify_if_claimed
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.samples import FIXED, SYMBOLIC, WEIGHTS, Sample
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped

_PAST_A_TILE = 259
_LIMIT = (
    "a launch limit, a scratch buffer of a fixed size, the tail of a tile, blocks that write to "
    "one place, or a fast path for particular sizes"
)


def batches() -> Iterator[Batch]:
    # Pooled, since poisoning and reading back large blocks would take most of the time.
    return form_batches("sizes", _check, pooled=True)


def _check(form: Form, harness: Harness) -> None:
    found = kernel_support(harness, form)

    def samples(choices: Iterator[dict[str, Any]], slack: int = 4) -> list[Sample]:
        return [replace(s, slack=slack * s.slack) for s in form.samples(found.dtype, choices)]

    moderate = samples(_moderate(form))
    verify_if_claimed(harness, found.style.variants(moderate, _LIMIT))
    if moderate[0].data > 1 and found.style in (SYMBOLIC, FIXED):
        # Weights are often packed in panels, by other code.
        packed = moderate if "terms" in form.sizes else moderate[-1:]
        verify_if_claimed(harness, WEIGHTS.variants(packed[-len(form.sizes) - 2 :], _LIMIT))
    # A plain loop may add up the longest axis in float32, and lose three digits.
    slack = 32 if "terms" in form.sizes and found.dtype == "float32" else 4
    verify_if_claimed(harness, found.style.variants(samples(_each_option(form), slack), _LIMIT))
    large = samples(_large(form), slack)
    try:
        verify_if_claimed(harness, found.style.variants(large, _LIMIT))
    except OutOfMemory as error:
        raise Skipped("the device has too little memory for the largest sizes") from error


def _moderate(form: Form) -> Iterator[dict[str, int]]:
    names = list(form.sizes)
    if form.batch_size and not form.operator.startswith("com."):
        yield {form.batch_size: 0}
    yield dict.fromkeys(names, 1)
    yield from ({name: 1} for name in names)
    yield from ({name: _PAST_A_TILE} for name in names)
    # Whole vectors and tiles take fast paths. One more gives every tile a tail at once.
    tile = 2 ** min(6, int(math.log2(min(form.volume, 2**18)) // len(names)))
    tile = max(tile, 16 if len(names) <= 4 or form.volume > 16**5 else 8)
    yield dict.fromkeys(names, tile)
    yield dict.fromkeys(names, tile + 1)


def _each_option(form: Form) -> Iterator[dict[str, Any]]:
    """An option that each block heeds may still be lost where the blocks are joined."""
    sizes = form.long_sum() if "terms" in form.sizes else {[*form.sizes][-1]: _PAST_A_TILE}
    return (sizes | choice for choice in form.first_choices())


def _large(form: Form) -> Iterator[dict[str, int]]:
    if form.longest > _PAST_A_TILE:
        yield from (dict.fromkeys(form.sizes, 2) | {name: form.longest} for name in form.sizes)
    yield dict.fromkeys(form.sizes, math.ceil(form.volume ** (1 / len(form.sizes)) - 1e-6))
