"""Makes a case of each scenario, run with symbolic shapes, fixed shapes and constant weights."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore.testing._checks.scenarios import MAKERS, Scenario
from ortcore.testing._compare import TOLERANCES, Tolerance
from ortcore.testing._float16 import held_by_float16
from ortcore.testing._harness import Harness
from ortcore.testing._verification import ModelVariant, Run, verify_variants
from ortcore_providers import Array

_NAMES = "abcde"
# ONNX defines these with float32 constants or statistics, whatever the type of their operands.
_SINGLE_PRECISION = frozenset({"Gelu", "HardSwish", "LayerNormalization"})


def batches() -> Iterator[Batch]:
    for operator in sorted(MAKERS):
        yield Batch(f"generated/{operator}", functools.partial(_cases, operator))


def _cases(operator: str) -> Iterator[Case]:
    dtypes, maker = MAKERS[operator]
    for dtype in dtypes:
        prefix = f"generated/{operator}/{dtype}"
        count = None if dtype == dtypes[0] or operator == "Cast" else 1
        for scenario in itertools.islice(maker(RandomArrays(prefix, dtype)), count):
            run = functools.partial(_run, operator, dtype, scenario)
            yield Case(f"{prefix}/{scenario.name}", run, operator=operator)


def _run(operator: str, dtype: str, scenario: Scenario, harness: Harness) -> None:
    if harness.device.float16_range:
        operands = [[*map(held_by_float16, each)] for each in scenario.operands]
        scenario = dataclasses.replace(scenario, operands=operands)
    verify_variants(harness, _variants(operator, dtype, scenario))


def _variants(operator: str, dtype: str, scenario: Scenario) -> Iterator[ModelVariant]:
    least = TOLERANCES["float32"] if operator in _SINGLE_PRECISION else 0
    stated = Tolerance(least, least * scenario.scale)

    def variant(
        form: str, runs: Sequence[Sequence[Array]], fed: int, symbolic: bool
    ) -> ModelVariant:
        net = ModelBuilder()
        names = _NAMES[: len(runs[0])]
        for name, array in zip(names[:fed], runs[0], strict=False):
            symbols = [f"{name}{axis}" for axis in range(array.ndim)]
            net.input(name, array.dtype, symbols if symbolic else array.shape)
        for name, array in zip(names[fed:], runs[0][fed:], strict=True):
            net.weight(array, name)
        constants = [np.array(each, np.int64) for each in scenario.constants]
        outputs = net.several(scenario.outputs, operator, *names, *constants, **scenario.attributes)
        model = net.model(outputs, scenario.result or dtype)
        feeds = (dict(zip(names[:fed], operands, strict=False)) for operands in runs)
        settings = ", ".join(f"{key}={value}" for key, value in scenario.attributes.items())
        return ModelVariant(
            f"{operator}{f'({settings})' if settings else ''} {form}",
            model,
            lambda: (Run(feed, net.evaluate(feed), scenario.scale, 1, stated) for feed in feeds),
        )

    first = scenario.operands[0]
    # The same shapes with other values, to catch a program that keeps state between runs.
    changed = [np.roll(first[0], 1), *first[1:]]
    yield variant("with symbolic shapes", [*scenario.operands, changed], len(first), True)
    if len(first) > 1:
        yield variant("with weights", [first, changed], 1, False)
    yield variant("with fixed shapes", [first], len(first), False)
