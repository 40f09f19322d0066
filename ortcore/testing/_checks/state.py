"""Runs and models that differ in one thing only, so that anything kept from another one shows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ortcore._memory.copies import copy_buffer
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore.testing._cases import Batch
from ortcore.testing._checks.forms import Form, Support, kernel_support, verify_if_claimed
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.samples import ALL_FED, FIRST_CONSTANT, NAMES, WEIGHTS, Sample, Style
from ortcore.testing._compare import is_float
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Unclaimed, failure_context
from ortcore.testing._verification import (
    Run,
    load,
    suspecting,
    verify_held_on_device,
    verify_outputs,
    verify_runs,
)
from ortcore_providers import Tensor

_EARLIER_RUN = "an operand or a result that is kept from an earlier run"
_EARLIER_ERROR = "an error flag that is kept from an earlier run, or a write outside the tensor"
_PLAN = "a plan whose key leaves out a size, or a parameter that was read at the first run only"
_OTHER_MODEL = (
    "a compiled program or packed weight that is kept from another model, under a key that "
    "leaves out some of the weights' values or types"
)
_WEIGHT_ELEMENTS = 3000
_NUDGE = 1 + 3 / 64


def batches() -> Iterator[Batch]:
    # With pooled memory, addresses repeat as they do in production.
    return form_batches("state", _check, pooled=True)


def _check(form: Form, harness: Harness) -> None:
    found = kernel_support(harness, form)
    base, other = form.sample(found.dtype), form.sample(found.dtype, "other")
    _other_values(harness, found.style, base, other)
    verify_if_claimed(harness, found.style.variants(_other_shapes(form, found.dtype), _PLAN))
    _other_parameters(harness, form, found)
    _other_models(harness, form, found)
    if form.operator.startswith(("Gather", "Scatter")) and 1 in found.style.inputs(base):
        _after_bad_indices(harness, found.style, base)


def _after_bad_indices(harness: Harness, style: Style, base: Sample) -> None:
    """The bad run may fail or not, but it must leave nothing behind."""
    variant, bad = style.variant([base]), base.changed({1: base.operands[1] + 99}, "")
    where = f"{variant.form}, once a run has had indices out of range"
    with failure_context(where), suspecting(_EARLIER_ERROR), load(harness, variant) as session:
        try:
            verify_runs(harness, session, [Run(style.feed(bad), None), style.run(base)])
        except InvalidArgument as error:
            raise Failure(f"valid indices are refused: {error}") from None


def _other_values(harness: Harness, style: Style, base: Sample, other: Sample) -> None:
    """Change one operand at a time, in the very memory that held its old values."""
    samples = [base]
    for index in reversed([i for i in style.inputs(base) if base.operands[i] is not None]):
        note = f"with new values in {NAMES[index]}, at the same address"
        samples.append(samples[-1].changed({index: other.operands[index]}, note))
    variant = style.variant(samples)
    with failure_context(variant.form), load(harness, variant) as session:
        placed = {name: harness.place(array) for name, array in style.feed(base).items()}
        for run in (style.run(sample) for sample in samples if sample.is_defined()):
            with PendingWork(harness.host) as work:
                for name, array in run.feed.items():
                    copy_buffer(Tensor.from_numpy(array).buffer, placed[name].buffer, work)
            with failure_context(run.note or "at first"), suspecting(run.note and _EARLIER_RUN):
                verify_outputs(harness, session, harness.run_placed(session, placed), run)
        verify_held_on_device(harness, session, style.run(base), style.run(samples[-1]))


def _other_shapes(form: Form, dtype: str) -> Iterator[Sample]:
    """The same sizes in another order, then each size alone larger and smaller again."""
    names = list(form.sizes)
    distinct = [4, 6, 3, 5, 2][: len(names)]
    first = dict(zip(names, distinct, strict=True))
    swapped = [first | {a: first[b], b: first[a]} for a, b in itertools.pairwise(names)]
    larger = [first | {name: first[name] + 3} for name in names]
    return form.samples(dtype, [first, *swapped, *larger, first])


def _other_parameters(harness: Harness, form: Form, found: Support) -> None:
    """Feed axes, starts and the like, and change only them. Broadcasts change the same way."""
    base = form.sample(found.dtype)

    def kind(sample: Sample) -> object:
        return sample.attributes, [
            None if a is None else (a.dtype, a.ndim) for a in sample.operands
        ]

    similar = [s for s in form.samples(found.dtype, form.single_choices()) if kind(s) == kind(base)]
    if not similar and all(each is None for each in base.operands[base.data :]):
        return
    if verify_if_claimed(harness, [ALL_FED.variant([base, *similar], _PLAN)]):
        _nearby_parameters(harness, base)


def _nearby_parameters(harness: Harness, base: Sample) -> None:
    """Change float parameters by too little to change a shape.

    Runtimes differ on sizes that are rounded, so a new session gives the expected result.
    """
    nudged = {
        index: np.where(each == 1, each, each * _NUDGE).astype(each.dtype)
        for index, each in enumerate(base.operands)
        if index >= base.data and each is not None and is_float(each.dtype)
    }
    if not nudged:
        return
    variant, first = ALL_FED.variant([base], _PLAN), ALL_FED.run(base)
    feed = ALL_FED.feed(base.changed(nudged, ""))
    with load(harness, variant) as session:
        try:
            expected = session.run(None, feed)
        except InvalidArgument:
            return
    second = replace(first, feed=feed, expected=expected, narrowed=None, note="with new parameters")
    verify_if_claimed(harness, [replace(variant, runs=lambda: [first, second])])


def _other_models(harness: Harness, form: Form, found: Support) -> None:
    """Models with the same names, structure and shapes."""
    base = form.sample(found.dtype)
    if base.data > 1:
        # Large enough that a key made from the first bytes of a weight misses its middle.
        side = min(round(_WEIGHT_ELEMENTS ** (1 / max(np.ndim(base.operands[1]), 2))), 55)
        sizes = dict.fromkeys(form.sizes, min(side, round(200_000 ** (1 / len(form.sizes)))))
        pair = [form.sample(found.dtype, seed, **sizes) for seed in ("", "other")]
        for style in [WEIGHTS, FIRST_CONSTANT] if base.data == 2 else [WEIGHTS]:
            try:
                _twins(harness, style, *pair)
            except Unclaimed:
                continue
    # The same shapes in another type, of the same width where there is one.
    for dtype in [each for each in ("int32", "float16") if each in form.dtypes][:1]:
        twins = [base, form.sample(dtype)]
        verify_if_claimed(harness, found.style.variants(twins, _OTHER_MODEL))


def _twins(harness: Harness, style: Style, first: Sample, other: Sample) -> None:
    inputs = set(style.inputs(first))
    present = [i for i in range(first.data) if i not in inputs and first.operands[i] is not None]
    # Two elements change places, which a sum, a sample or the first bytes of a weight all miss.
    swapped = {index: first.operands[index].copy() for index in present}
    for index, weight in swapped.items():
        if weight.size > 4 and not (index == 1 and first.operator.startswith("Scatter")):
            middle = weight.size // 2 | 1
            weight.put([middle, middle - 2], weight.take([middle - 2, middle]))
    second = first.changed(swapped, "in a model whose weights differ in the middle")
    third = first.changed({i: other.operands[i] for i in present[-1:]}, "with another last weight")
    variant = style.variant([first])
    with failure_context(variant.form), load(harness, variant) as session:
        verify_runs(harness, session, [style.run(first)])
        with suspecting(_OTHER_MODEL), load(harness, style.variant([second])) as twin:
            verify_runs(harness, twin, [style.run(second)])
            with failure_context("In the first model, once a second one had run"):
                verify_runs(harness, session, [style.run(first)])
    later = [third] if len(present) == 1 else [third, other]
    verify_if_claimed(harness, style.variants(later, _OTHER_MODEL))
