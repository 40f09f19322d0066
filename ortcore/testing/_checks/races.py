"""Two threads in each operator at once, in one session and in two."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._cases import Batch
from ortcore.testing._checks.forms import Form, Support, kernel_support
from ortcore.testing._checks.lockstep import Lockstep
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.samples import Sample, Style
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Unclaimed, failure_context
from ortcore.testing._verification import Run, load, verify_runs

_ELEMENTS = 8000  # Enough that native code which releases the GIL overlaps.
_SLACK = 32  # As for the longest sums in `sizes`.


def batches() -> Iterator[Batch]:
    return form_batches("races", _check, pooled=True)


def _check(form: Form, harness: Harness) -> None:
    found, lockstep = kernel_support(harness, form), Lockstep(harness)
    side = max(round(_ELEMENTS ** (1 / max(len(form.sizes), 2))), 4)
    rivals = _with_other_settings(form, found.dtype)
    _race(harness, lockstep, form, found, dict.fromkeys(form.sizes, side), rivals)
    if "terms" in form.sizes:  # A long sum takes two passes, with a buffer between them.
        with contextlib.suppress(Unclaimed):
            _race(harness, lockstep, form, found, form.long_sum(), [])


def _race(
    harness: Harness,
    lockstep: Lockstep,
    form: Form,
    found: Support,
    sizes: dict[str, int],
    rivals: Iterable[Sample],
) -> None:
    """Race a sample with other values and shapes of itself, and then with each of `rivals`."""
    style = found.style
    first, other = (form.sample(found.dtype, seed, **sizes) for seed in ("", "other"))
    second = style.with_inputs_of(other, first)
    larger = form.sample(found.dtype, "larger", **{k: n + 1 for k, n in sizes.items()})
    variant = style.variant([first])

    def run_alone(session: InferenceSession, sample: Sample) -> None:
        """Keep a plain fault from being blamed on threads."""
        verify_runs(harness, session, [_run(style, sample)])

    with failure_context(variant.form), load(harness, variant) as one:
        run_alone(one, first)
        if harness.backend(one).concurrent:
            with failure_context(
                "With two threads in one session, where Backend.concurrent is True"
            ):
                runs = [_run(style, first), _run(style, second)]
                lockstep.race([one, one], runs)
                with failure_context("During its first run"):
                    lockstep.interrupt(lambda: load(harness, variant), *runs)
                if len(list(style.groups([first, larger]))) == 1:
                    lockstep.race([one, one], [runs[0], _run(style, larger)])
        for rival in [other, *rivals]:
            where = f"With two threads, each in a session of its own, the other of {rival}"
            with (
                failure_context(where),
                contextlib.suppress(Unclaimed),
                load(harness, style.variant([rival])) as two,
            ):
                run_alone(two, rival)
                lockstep.race([one, two], [_run(style, first), _run(style, rival)])


def _run(style: Style, sample: Sample) -> Run:
    return style.run(replace(sample, slack=_SLACK * sample.slack))


def _with_other_settings(form: Form, dtype: str) -> Iterator[Sample]:
    """Yield a sample for each attribute or parameter, so that shared kernel arguments show."""
    plain = str(form.sample(dtype))
    return (each for each in form.samples(dtype, form.first_choices()) if str(each) != plain)
