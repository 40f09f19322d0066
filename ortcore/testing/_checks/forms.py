"""A form describes how an operator is used, so that the cases of several groups follow from it."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.samples import (
    FIXED,
    SYMBOLIC,
    SYMBOLIC_WEIGHTS,
    WEIGHTS,
    Sample,
    Style,
)
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, Unclaimed
from ortcore.testing._verification import ModelVariant, load, verify_variants
from ortcore_providers import Array

_LONG_SUM = 4099  # A float16 sum of ones stops growing at 2048.


class Special(enum.Enum):
    """What an operator must make of NaN and infinities."""

    EXACT = enum.auto()
    SUMMED = enum.auto()
    """As EXACT, but a result that is not finite may be any value that is not finite."""
    NAN_ONLY = enum.auto()
    """Infinities are not tried, since equivalent formulas differ on them."""
    SPREADS = enum.auto()
    """As NAN_ONLY, but a NaN may reach further, as in a Winograd convolution."""
    OPEN = enum.auto()


@dataclass(frozen=True, eq=False)
class Form:
    """One way to use an operator, with the sizes, options and types that may vary."""

    operator: str
    dtypes: Sequence[str]
    operands: Callable[..., Sequence[Any]]
    """Takes a `RandomArrays` and keywords. A keyword that is no option or attribute is a size."""
    name: str = "plain"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Other values of attributes, and of the keywords of `operands`."""
    derived: Callable[..., Mapping[str, Any]] = lambda *operands: {}
    """The attributes that follow from the operands."""
    data: int | None = None
    """As in `Sample`. By default all operands are data."""
    free: Sequence[int] | None = None
    """The operands that may hold any value of the type. By default, all the data."""
    results: Sequence[Any] = (None,)
    """The type of each output, or None for that of the operands."""
    scale: float = 0.25
    sums: bool = False
    exact: bool = False
    """Whether results are exact, or rounded correctly."""
    special: Special = Special.EXACT
    overflows: bool = False
    """Whether an integer result may be out of range, which leaves it open."""
    excuse: Callable[[Sample, int, Array], Any] | None = None
    longest: int = 65_543
    """The size to try along each axis. It is a prime just past the launch limits of GPUs."""
    volume: int = 1_100_000
    """The product of the sizes when all are large together."""
    is_main: bool = True
    """False if it differs from another form only in arithmetic, so needs no cases about state."""

    @functools.cached_property
    def _keywords(self) -> dict[str, Any]:
        _, *parameters = inspect.signature(self.operands).parameters.values()
        return {each.name: each.default for each in parameters}

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The default of each size."""
        others = {*self.options, *self.attributes}
        return {name: size for name, size in self._keywords.items() if name not in others}

    @property
    def batch_size(self) -> str | None:
        """The name of the size that counts independent items, if there is one."""
        name = next(iter(self.sizes), None)
        return name if name in ("batch", "rows", "outer") else None

    def sample(self, dtype: str, seed: object = "", /, **choices: Any) -> Sample:
        """Make a sample, with `choices` in place of some default sizes and options."""
        chosen = {**self.attributes, **choices}
        x = RandomArrays(f"{self.operator} {self.name} {seed}", dtype)
        operands = self.operands(x, **{k: v for k, v in chosen.items() if k in self._keywords})
        operands = [None if each is None else np.asarray(each) for each in operands]
        attributes = {
            name: value
            for name, value in chosen.items()
            if value is not None and (name in self.attributes or name not in self._keywords)
        }
        if "auto_pad" in attributes:
            attributes.pop("pads", None)
        data = min(self.data or len(operands), len(operands))
        is_wide = any(
            each is not None and each.dtype == np.int64 and (each != each.astype(np.int32)).any()
            for each in operands[data:]
        )
        return Sample(
            self.operator,
            operands,
            data,
            {**attributes, **self.derived(*operands)},
            [each or dtype for each in self.results],
            self.scale,
            0 if self.exact else 2,
            "",
            self.excuse,
            self.sums,
            "a parameter that is narrowed to 32 bits" if is_wide else "",
        )

    def single_choices(self) -> list[dict[str, Any]]:
        """Return each choice that differs from the defaults in one option."""
        return [{name: value} for name, values in self.options.items() for value in values]

    def first_choices(self) -> list[dict[str, Any]]:
        """Return one such choice for each option."""
        return [{name: values[0]} for name, values in self.options.items() if values]

    def long_sum(self) -> dict[str, int]:
        """Return sizes at which `terms` spans several blocks of threads, and the rest are small."""
        return dict.fromkeys(self.sizes, 2) | {"terms": _LONG_SUM}

    def samples(self, dtype: str, choices: Iterable[Mapping[str, Any]]) -> Iterator[Sample]:
        """Yield a sample for each of the choices that has a defined result."""
        for choice in choices:
            note = ", ".join(f"{k} {v}" for k, v in choice.items() if k in self.sizes)
            with contextlib.suppress(ValueError, IndexError):
                sample = replace(self.sample(dtype, **choice), note=note and f"with {note}")
                if sample.is_defined():
                    yield sample


@dataclass(frozen=True, slots=True)
class Support:
    """How a provider takes a form."""

    dtype: str
    style: Style
    """The most general style that it claims."""
    lowered: bool
    """Whether it runs the operator as simpler ones."""


def support(harness: Harness, form: Form) -> Support:
    """Find the first common type in which the provider takes a form, or raise `Unclaimed`."""
    cache = harness.under_test.cache
    if form not in cache:
        for dtype in dict.fromkeys([*form.dtypes[:2], *{"int32"}.intersection(form.dtypes)]):
            try:
                cache[form] = _probe(harness, form.sample(dtype), dtype)
                break
            except Unclaimed as refusal:
                cache.setdefault(form, str(refusal))
    found: Support | str = cache[form]
    if isinstance(found, str):
        raise Unclaimed(found)
    return found


def kernel_support(harness: Harness, form: Form) -> Support:
    """As `support`, but skip an operator whose parts have cases of their own."""
    if (found := support(harness, form)).lowered:
        raise Skipped("the provider runs it as simpler operators, which are checked instead")
    return found


def _probe(harness: Harness, sample: Sample, dtype: str) -> Support:
    def attempt(style: Style) -> Support:
        with load(harness, style.variant([sample])) as session:
            return Support(dtype, style, bool(session._ortcore.executor.compiled.functions))

    with contextlib.suppress(Unclaimed):
        if not (found := attempt(SYMBOLIC)).lowered:
            return found
    # A provider may have a kernel only for weights, or only for fixed shapes.
    found = attempt(WEIGHTS)
    for style in [SYMBOLIC] if found.lowered else [SYMBOLIC_WEIGHTS, FIXED]:
        with contextlib.suppress(Unclaimed):
            if (wider := attempt(style)).lowered == found.lowered:
                return wider
    return found


def verify_if_claimed(harness: Harness, variants: Iterable[ModelVariant]) -> bool:
    with contextlib.suppress(Unclaimed):
        verify_variants(harness, variants)
        return True
    return False
