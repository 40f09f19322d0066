"""Makes a case of each scenario, run with symbolic shapes, fixed shapes and constant weights."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.samples import FIRST_CONSTANT, FIXED, SYMBOLIC, WEIGHTS, Sample
from ortcore.testing._checks.scenarios import MAKERS, Scenario
from ortcore.testing._float16 import held_by_float16
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Unclaimed
from ortcore.testing._verification import verify_variants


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
    constants = [np.array(each, np.int64) for each in scenario.constants]
    results = [scenario.result or dtype] * scenario.outputs
    samples = [
        Sample(
            operator, [*data, *constants], len(data), scenario.attributes, results, scenario.scale
        )
        for data in scenario.operands
    ]
    first, is_main = samples[0], dtype == MAKERS[operator][0][0]
    samples = samples if is_main or len(samples) < 4 else [first, *samples[-2:]]
    others = [WEIGHTS] if first.data > 1 else [FIXED] if is_main else []
    if first.data == 2 and is_main:
        others.append(FIRST_CONSTANT)
    if scenario.name == "large":  # `sizes` goes further.
        others = []
    variants = [SYMBOLIC.variant(samples, quick=False)]
    variants += [style.variant([first], quick=style is not WEIGHTS) for style in others]
    try:
        verify_variants(harness, variants)
    except Unclaimed:
        verify_variants(
            harness,
            [FIXED.variant([each], quick=False) for each in samples if is_main or each is first],
        )
