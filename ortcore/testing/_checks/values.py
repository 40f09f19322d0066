"""The values that kernels mishandle, planted in each operand of each operator, in each type."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.forms import Form, Special, kernel_support, verify_if_claimed
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators import FORMS
from ortcore.testing._checks.oracle import compute
from ortcore.testing._checks.samples import FIXED, NAMES, SYMBOLIC, WEIGHTS, Sample
from ortcore.testing._compare import is_float
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Unclaimed
from ortcore.testing._verification import verify_variants
from ortcore_providers import Array

_Maker = Callable[[Form, Sample, RandomArrays], Iterator[Sample]]

_DIVISIONS = ("Div", "Mod")
_LOWERED_TYPES = ("float32", "int64")
_COMMON_TYPES = (*_LOWERED_TYPES, "float16", "int32")
_NARROWED = "an integer that is narrowed to fewer bits, or that passes through a float"
_NAN_LOST = "a comparison, an fmax or a shortcut that mishandles NaN or infinity"
_RANGE = "an intermediate result that overflows or is rounded, or a tie that is broken wrongly"


def batches() -> Iterator[Batch]:
    for operator in sorted(FORMS):
        yield Batch(f"values/{operator}", functools.partial(_cases, operator))


def _cases(operator: str) -> Iterator[Case]:
    for dtype in dict.fromkeys(each for form in FORMS[operator] for each in form.dtypes):
        forms = [form for form in FORMS[operator] if dtype in form.dtypes]
        kinds: dict[str, _Maker] = {"range": _floats if is_float(np.dtype(dtype)) else _integers}
        if is_float(np.dtype(dtype)) and any(form.special is not Special.OPEN for form in forms):
            kinds["nan_and_infinity"] = _specials
        for kind, maker in kinds.items():
            run = functools.partial(_check, forms, dtype, maker)
            # `attributes` has already put guards around each buffer of the first type.
            pooled = dtype == FORMS[operator][0].dtypes[0]
            yield Case(f"values/{operator}/{dtype}/{kind}", run, pooled, operator)


def _check(forms: list[Form], dtype: str, maker: _Maker, harness: Harness) -> None:
    # A rarer type is tried only if the provider has a kernel for a common one.
    if dtype not in (*_LOWERED_TYPES, forms[0].dtypes[0]):
        try:
            kernel_support(harness, forms[0])
        except Unclaimed:
            if dtype not in _COMMON_TYPES and len(forms) <= 3:
                raise
    # The paths through a kernel are mostly the same for its rarer types, and for all of Cast's.
    if dtype not in (*_COMMON_TYPES, forms[0].dtypes[0]):
        forms = forms[:: 1 if forms[0].operator == "Cast" and maker is not _specials else 3]
    refusals = []
    for form in forms:
        try:
            _check_form(harness, form, dtype, maker)
        except Unclaimed as refusal:
            refusals.append(str(refusal))
    if len(refusals) == len(forms):
        raise Unclaimed(refusals[0])


def _check_form(harness: Harness, form: Form, dtype: str, maker: _Maker) -> None:
    base = form.sample(dtype)
    x = RandomArrays(f"{form.operator} {form.name}", dtype)
    suspect = _NARROWED if maker is _integers else _NAN_LOST if maker is _specials else _RANGE
    made = (replace(each, suspect=each.note and suspect) for each in maker(form, base, x))
    if not (samples := [each for each in made if each.is_defined()]):
        raise Unclaimed("the results for such values are left open")
    if not verify_if_claimed(harness, SYMBOLIC.variants(samples)):
        verify_variants(harness, [WEIGHTS.variant([base])])  # One refusal spares the rest.
        if not verify_if_claimed(harness, FIXED.variants(samples)):
            verify_variants(harness, WEIGHTS.variants(samples))
    elif base.data > 1 and dtype in ("float32", "int64"):
        # A constant may be converted on a path of its own, such as into a kernel's argument.
        constant = [each for each in samples if each.operands[1] is not base.operands[1]]
        verify_if_claimed(harness, WEIGHTS.variants(constant[-2:]))


def _free(form: Form, sample: Sample, dtype: np.dtype[Any]) -> dict[int, Array]:
    places = range(sample.data) if form.free is None else form.free
    present = {i: each for i, each in enumerate(sample.operands) if each is not None}
    return {i: present[i] for i in places if i in present and present[i].dtype == dtype}


def _floats(form: Form, base: Sample, x: RandomArrays) -> Iterator[Sample]:
    def each(note: str, function: Callable[[Array], Any], count: int | None = None) -> Sample:
        chosen = itertools.islice(free.items(), count)
        made = {i: np.asarray(function(a.astype(float))).astype(x.dtype) for i, a in chosen}
        return base.changed(made, note, slack=4 * base.slack)

    def spread(a: Array, low: float, high: float) -> Any:
        return a * 10 ** x.generator.uniform(low, high, a.shape)

    yield base
    free, is_half = _free(form, base, x.dtype), x.dtype.itemsize == 2
    if free and "terms" in form.sizes and x.dtype == "float32":
        yield _in_a_long_sum(form, 200)
    if free and form.operator != "Tan":
        yield each(
            "with ties, zeros and halves",
            lambda a: np.round(2 * a) / 2 + 0.0,
            None if form.operator not in _DIVISIONS else 1,
        )
        if form.sums or form.scale > 0.25:
            # Squares of these overflow float16, and their exponentials overflow float32.
            yield each("with values in the hundreds", lambda a: a * 200, 1)
            yield each("with small values", lambda a: a / 256, 1)
        else:
            yield each("with values from 0.001 to 1000", lambda a: spread(a, -2, 2.5), 1)
        if x.dtype == "float32":
            yield each("with negative values only", lambda a: -np.abs(a) - 3, 1)
        if form.exact and not is_half:
            yield each("with values beyond 2**31", lambda a: spread(a, 5, 14))
    if is_half and "terms" in form.sizes and not form.exact and form.operator != "ReduceProd":
        long = form.sample(x.dtype.name, **form.long_sum())
        same_sign = {i: np.abs(a) / x.dtype.type(2) for i, a in _free(form, long, x.dtype).items()}
        yield long.changed(same_sign, "with a long sum, which must be kept in float32")


def _in_a_long_sum(form: Form, value: float, **fields: Any) -> Sample:
    """Plant a value that the first block of a sum does not see, and that must reach the others."""
    long = form.sample("float32", **form.long_sum())
    array = long.operands[0].copy()
    np.moveaxis(array, int(np.argmax(array.shape)), -1).flat[-9] = value
    note = f"with {value} near the end of a long axis"
    return long.changed({0: array}, note, slack=32 * long.slack, **fields)


def _specials(form: Form, base: Sample, x: RandomArrays) -> Iterator[Sample]:
    def excuse(sample: Sample, index: int, got: Array) -> Any:
        if form.special is Special.SPREADS:
            return np.isnan(got)
        if form.special is Special.SUMMED:
            return ~np.isfinite(got) & ~np.isfinite(sample.expected[index])
        return form.excuse(sample, index, got) if form.excuse else False

    if form.special is Special.OPEN:
        return
    free = _free(form, base, x.dtype)
    if free and "terms" in form.sizes and x.dtype == "float32":
        yield _in_a_long_sum(form, np.nan, excuse=excuse)
    values = {"NaN": [np.nan]}
    if form.special in (Special.EXACT, Special.SUMMED):
        values["infinities"] = [np.inf, -np.inf]
    for name, planted in values.items():
        for index, array in list(free.items())[: 1 if form.special is Special.SPREADS else 3]:
            # First, last and in between, and in different rows where there are enough.
            places = {0, array.size - 1, *x.generator.integers(0, array.size, array.size // 24)}
            changed = array.copy()
            changed.put(sorted(places), planted)
            note = f"with {name} in {NAMES[index]}"
            if name == "NaN" and form.sums and len(free) > 1:  # Skipping zeros would lose it.
                zeros = {other: np.zeros_like(each) for other, each in free.items()}
                yield base.changed(zeros | {index: changed}, f"{note}, times zero", excuse=excuse)
            yield base.changed({index: changed}, note, excuse=excuse)
    if "infinities" in values and free and not form.sums:
        # A maximum that starts from the lowest finite number misses these.
        signs = [-1, 1] if "Min" in form.operator else [-1]
        for sign in signs:
            filled = {index: np.full_like(array, sign * np.inf) for index, array in free.items()}
            yield base.changed(filled, f"with only {sign * np.inf}", excuse=excuse)


def _integers(form: Form, base: Sample, x: RandomArrays) -> Iterator[Sample]:
    def wide(shift: int, *shape: int) -> Array:
        """Both the high and the low bits matter, and either may tie."""
        low = 0 if x.dtype.kind == "u" else -2
        high = x.choice(range(low, low + 4), *shape) * x.dtype.type(2**shift)
        return np.asarray(high + x.choice([1, 2, 3], *shape))

    def changed(note: str, make: Callable[..., Array], places: Any) -> Sample:
        made = {index: make(*free[index].shape) for index in places}
        if form.operator in _DIVISIONS:  # Dividing by 0, or the lowest integer by -1, may trap.
            b = made.get(1, base.operands[1])
            made[1] = np.where((b == 0) | (b == -1), 3, b)
        return base.changed(made, note, excuse=_overflowed if form.overflows else form.excuse)

    base = replace(base, excuse=_overflowed) if form.overflows else base
    yield base
    if x.dtype.kind == "b" or not (free := _free(form, base, x.dtype)):
        return
    limits, bits = np.iinfo(x.dtype), 8 * x.dtype.itemsize
    ends = [limits.min, limits.min + 1, 0, 1, limits.max // 2 + 1, limits.max - 1, limits.max]
    yield changed("with the extremes of the type", functools.partial(x.choice, ends), free)
    # These pass 2**53 and 2**31 in 64 bits, and float32's 2**24 in 32 bits.
    for shift in {64: (bits - 9, 33, 27, 13), 32: (bits - 7, 13)}.get(bits, (bits - 4,)):
        make, note = functools.partial(wide, shift), f"with values near 2**{shift}"
        if form.overflows and len(free) > 1 and 2 * shift > bits:
            yield from (changed(f"{note} in {NAMES[i]}", make, [i]) for i in list(free)[:2])
        elif form.overflows or form.operator in _DIVISIONS or 2 * shift > bits:
            yield changed(note, make, free)
    if form.operator in _DIVISIONS:
        yield changed("with a large dividend", x.quantised, [0])


def _overflowed(sample: Sample, index: int, got: Array) -> Any:
    """Mark the results that do not fit their type. A device may wrap them or saturate them."""
    exact = [
        each.astype(object)
        if each is not None
        and place < sample.data
        and each.dtype == got.dtype
        and not (place == 1 and sample.operator.startswith("Scatter"))
        else each
        for place, each in enumerate(sample.operands)
    ]
    result, limits = compute(sample.operator, exact, sample.attributes)[index], np.iinfo(got.dtype)
    return (result < limits.min) | (result > limits.max)
