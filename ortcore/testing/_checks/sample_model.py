"""A small model that the provider claims, for the cases that are not about any one operator."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import onnx

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore.testing._checks.scenarios import MAKERS
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, Unclaimed
from ortcore.testing._verification import Run

WIDTH, ROWS = 24, 5

_WEIGHTED = ("MatMul", "Gemm", "Conv", "Add", "Mul", "Sub", "Max", "Min")
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softmax", "Sin", "Abs", "Neg", "Transpose")
_DTYPES = ("float32", "float16", "bfloat16", "float64", "int32", "int64")


@dataclass(frozen=True, slots=True)
class SampleModel:
    """Three of one operator in a row, so that a run needs workspace."""

    operator: str
    dtype: str
    dynamic: bool
    net: ModelBuilder
    model: onnx.ModelProto

    def run(self, seed: int, rows: int = ROWS) -> Run:
        x = RandomArrays(f"input {seed}", self.dtype)
        feed = {"x": x(rows if self.dynamic else ROWS, *_trailing_shape(self.operator))}
        return Run(feed, self.net.evaluate(feed), scale=1, slack=3)


def load(
    harness: Harness, *, weighted: bool = False, fixed: bool = False
) -> tuple[SampleModel, InferenceSession]:
    sample = find(harness, weighted=weighted, fixed=fixed)
    return sample, harness.session(sample.model)


def find(harness: Harness, *, weighted: bool = False, fixed: bool = False) -> SampleModel:
    """Prefer one with weights and a symbolic size. Raise `Skipped` if the provider claims none."""
    key, operators = (SampleModel, weighted, fixed), _WEIGHTED if weighted else _WEIGHTED + _PLAIN
    if key not in harness.under_test.cache:
        choices = itertools.product(_DTYPES, operators, [False] if fixed else [True, False])
        candidates = (
            _make(operator, dtype, dynamic)
            for dtype, operator, dynamic in choices
            if dtype in MAKERS[operator][0]
        )
        harness.under_test.cache[key] = next(
            (each for each in candidates if _is_claimed(harness, each)), None
        )
    sample: SampleModel | None = harness.under_test.cache[key]
    if sample is None:
        raise Skipped(f"these cases need one of {', '.join(operators)}, and all were declined")
    return sample


def _is_claimed(harness: Harness, sample: SampleModel) -> bool:
    try:
        with harness.session(sample.model) as session:
            return bool(harness.steps(session))
    except Unclaimed:
        return False


def _trailing_shape(operator: str) -> tuple[int, ...]:
    return (WIDTH, 3, 3) if operator == "Conv" else (WIDTH,)


def _make(operator: str, dtype: str, dynamic: bool) -> SampleModel:
    net, numbers = ModelBuilder(), RandomArrays("weights", dtype)
    y = net.input("x", dtype, ["rows" if dynamic else ROWS, *_trailing_shape(operator)])
    for _ in range(3):
        if operator in _PLAIN:
            y = net(operator, y)
        elif operator in ("MatMul", "Gemm", "Conv"):
            shape = (WIDTH, WIDTH, 1, 1) if operator == "Conv" else (WIDTH, WIDTH)
            y = net(operator, y, numbers(*shape, scale=WIDTH**-0.5))
        else:
            y = net(operator, y, numbers(WIDTH))
    return SampleModel(operator, dtype, dynamic, net, net.model([y], np.dtype(dtype)))
