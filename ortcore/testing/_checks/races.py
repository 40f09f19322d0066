"""Two threads in each operator at once, in one session and in two."""

from __future__ import annotations

from collections.abc import Iterator

from ortcore.testing._cases import Batch
from ortcore.testing._checks.forms import Form, kernel_support
from ortcore.testing._checks.lockstep import Lockstep
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import failure_context
from ortcore.testing._verification import load, verify_runs

_ELEMENTS = 8000  # Enough that native code which releases the GIL overlaps.


def batches() -> Iterator[Batch]:
    return form_batches("races", _check, pooled=True)


def _check(form: Form, harness: Harness) -> None:
    found, lockstep = kernel_support(harness, form), Lockstep(harness)
    style, side = found.style, max(round(_ELEMENTS ** (1 / max(len(form.sizes), 2))), 4)
    first, other, larger = (
        form.sample(found.dtype, seed, **dict.fromkeys(form.sizes, side + more))
        for seed, more in (("", 0), ("other", 0), ("larger", 1))
    )
    inputs = set(style.inputs(first))
    second = first.changed({index: other.operands[index] for index in inputs}, "")
    pairs = [(first, second), (second, first)]
    if len(list(style.variants([first, larger]))) == 1:
        pairs[1] = first, larger
    variant = style.variant([first])
    one, two = load(harness, variant), load(harness, style.variant([other]))
    with failure_context(variant.form):
        # Alone first, so that a plain fault is not blamed on threads.
        verify_runs(harness, two, [style.run(other)])
        if harness.backend(one).concurrent:
            with failure_context(
                "With two threads in one session, where Backend.concurrent is True"
            ):
                for pair in [pairs[0], *pairs]:
                    lockstep.race([one, one], [style.run(sample) for sample in pair])
        with failure_context("With two threads, each in a session of its own"):
            for _ in range(2):
                lockstep.race([one, two], [style.run(first), style.run(other)])
