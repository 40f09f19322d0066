"""One node with its operands, and the several models that can hold it."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcore.testing._checks.model_builder import ModelBuilder
from ortcore.testing._checks.oracle import compute
from ortcore.testing._compare import TOLERANCES, Tolerance, typical
from ortcore.testing._float16 import held_by_float16
from ortcore.testing._verification import ModelVariant, Run
from ortcore_providers import Array

NAMES = string.ascii_lowercase
# ONNX defines these with float32 constants or statistics, whatever the type of their operands.
_SINGLE_PRECISION = frozenset(
    {"Gelu", "HardSwish", "LayerNormalization", "RMSNormalization", "GroupNormalization", "LRN"}
)


@dataclass(frozen=True)
class Sample:
    """One node, with the operands of one run."""

    operator: str
    operands: Sequence[Any]
    """Arrays, and None for an input that is left out."""
    data: int
    """How many of the operands are data. The rest are parameters, such as axes."""
    attributes: Mapping[str, Any]
    results: Sequence[Any]
    """The type of each output."""
    scale: float
    """As in `Run`, like the fields that follow."""
    slack: float = 1
    note: str = ""
    excuse: Callable[[Sample, int, Array], Any] | None = None
    sums: bool = False
    """Whether an element is a sum of many terms, so that the result's magnitude adds to `scale`."""
    suspect: str = ""
    """The likely cause of a failure."""

    @functools.cached_property
    def expected(self) -> list[Array]:
        results = compute(self.operator, self.operands, self.attributes)
        with np.errstate(all="ignore"):
            return [each.astype(dtype) for each, dtype in zip(results, self.results, strict=False)]

    def narrowed(self) -> list[Array]:
        """Return the results for operands that are first rounded to float16."""
        held = [None if each is None else held_by_float16(each) for each in self.operands]
        return replace(self, operands=held).expected

    def is_defined(self) -> bool:
        """Return whether ONNX allows these operands, and runtimes agree on the result."""
        try:
            return bool(self.expected)
        except (ValueError, IndexError, ZeroDivisionError):
            return False

    def changed(self, operands: Mapping[int, Any], note: str, **fields: Any) -> Sample:
        """Return a copy with some other operands."""
        merged = list(self.operands)
        for index, array in operands.items():
            merged[index] = None if array is None else np.asarray(array)
        return replace(self, operands=merged, note=note, **fields)

    def __str__(self) -> str:
        settings = [" ".join(f"{name}={value}".split()) for name, value in self.attributes.items()]
        settings += [
            f"{name}={each.tolist()}"
            for name, each in zip(NAMES[self.data :], self.operands[self.data :], strict=False)
            if each is not None and each.size <= 8
        ]
        return self.operator + (f"({', '.join(settings)})" if settings else "")


@dataclass(frozen=True, slots=True)
class Style:
    """Which operands of a sample are inputs, and whether their shapes are symbolic."""

    text: str
    inputs: Callable[[Sample], Iterable[int]]
    symbolic: bool

    def feed(self, sample: Sample, prefix: str = "") -> dict[str, Array]:
        fed = ((index, sample.operands[index]) for index in self.inputs(sample))
        return {prefix + NAMES[index]: array for index, array in fed if array is not None}

    def with_inputs_of(self, other: Sample, sample: Sample) -> Sample:
        """Return `sample` with the inputs of `other`. Its weights stay, so its model does too."""
        return sample.changed({index: other.operands[index] for index in self.inputs(sample)}, "")

    def run(self, sample: Sample) -> Run:
        least = TOLERANCES["float32"] * sample.slack * (sample.operator in _SINGLE_PRECISION)
        scale = sample.scale + (typical(sample.expected[0]) if sample.sums else 0)
        excuse = functools.partial(sample.excuse, sample) if sample.excuse else None
        stated = Tolerance(least, least * scale)
        return Run(
            self.feed(sample),
            sample.expected,
            scale,
            sample.slack,
            stated,
            excuse,
            sample.note,
            sample.narrowed,
            sample.suspect,
        )

    def add(self, net: ModelBuilder, sample: Sample, prefix: str = "") -> list[str]:
        """Add the sample's node to a graph, and return its outputs."""
        feed, names = self.feed(sample, prefix), []
        for letter, array in zip(NAMES, sample.operands, strict=False):
            names.append(name := "" if array is None else prefix + letter)
            if name in feed:
                symbols = [f"{name}{axis}" for axis in range(array.ndim)]
                net.input(name, array.dtype, symbols if self.symbolic else array.shape)
            elif name:
                net.weight(array, name)
        return net.several(len(sample.results), sample.operator, *names, **sample.attributes)

    def variant(
        self, samples: Sequence[Sample], suspect: str = "", quick: bool = True
    ) -> ModelVariant:
        """Make a model of the first sample, and a run of each."""
        net, first = ModelBuilder(), samples[0]
        model = net.model(self.add(net, first), list(first.results))
        return ModelVariant(
            f"{first} {self.text}",
            model,
            lambda: map(self.run, samples),
            suspect=suspect,
            quick=quick,
        )

    def variants(self, samples: Iterable[Sample], suspect: str = "") -> Iterator[ModelVariant]:
        """Make as few models as run all the samples in order."""
        return (self.variant(group, suspect) for group in self.groups(samples))

    def groups(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """Gather the neighbours that one model can run."""
        return (list(group) for _, group in itertools.groupby(samples, self._key))

    def _key(self, sample: Sample) -> object:
        feed, parts = self.feed(sample), []
        for name, array in zip(NAMES, sample.operands, strict=False):
            if name in feed:
                parts.append((name, array.dtype, array.ndim if self.symbolic else array.shape))
            elif array is not None:
                parts.append((name, array.dtype, (array.shape, array.tobytes())))
        return sample.attributes, sample.results, parts


SYMBOLIC = Style("with symbolic shapes", lambda sample: range(sample.data), True)
FIXED = Style("with fixed shapes", lambda sample: range(sample.data), False)
WEIGHTS = Style("with weights", lambda sample: [0], False)
SYMBOLIC_WEIGHTS = Style("with weights and symbolic shapes", lambda sample: [0], True)
FIRST_CONSTANT = Style("with a constant first operand", lambda sample: range(1, sample.data), False)
ALL_FED = Style("with parameters as inputs", lambda sample: range(len(sample.operands)), True)
