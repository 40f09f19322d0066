"""A small model that the provider claims, for the cases that are not about any one operator."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import onnx

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._cases import Skipped, Unclaimed
from ortcore.testing._checks.nets import Net, Numbers
from ortcore.testing._checks.scenarios import MAKERS
from ortcore.testing._rig import Rig
from ortcore.testing._trials import Run

WIDTH, ROWS = 24, 5

_WEIGHTED = ("MatMul", "Gemm", "Conv", "Add", "Mul", "Sub", "Max", "Min")
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softmax", "Sin", "Abs", "Neg", "Transpose")
_DTYPES = ("float32", "float16", "bfloat16", "float64", "int32", "int64")


@dataclass(frozen=True, slots=True)
class Specimen:
    """Three of one operator in a row, so that a run needs workspace."""

    operator: str
    dtype: str
    dynamic: bool
    net: Net
    model: onnx.ModelProto

    def run(self, seed: int, rows: int = ROWS) -> Run:
        x = Numbers(f"input {seed}", self.dtype)
        feed = {"x": x(rows if self.dynamic else ROWS, *_rest(self.operator))}
        return Run(feed, self.net.evaluate(feed), scale=1, slack=3)


def load(
    rig: Rig, *, weighted: bool = False, fixed: bool = False
) -> tuple[Specimen, InferenceSession]:
    specimen = find(rig, weighted=weighted, fixed=fixed)
    return specimen, rig.session(specimen.model)


def find(rig: Rig, *, weighted: bool = False, fixed: bool = False) -> Specimen:
    """Prefer one with weights and a symbolic size. Raise `Skipped` if the provider claims none."""
    key, operators = (Specimen, weighted, fixed), _WEIGHTED if weighted else _WEIGHTED + _PLAIN
    if key not in rig.subject.memo:
        choices = itertools.product(_DTYPES, operators, [False] if fixed else [True, False])
        candidates = (
            _make(operator, dtype, dynamic)
            for dtype, operator, dynamic in choices
            if dtype in MAKERS[operator][0]
        )
        rig.subject.memo[key] = next((each for each in candidates if _is_claimed(rig, each)), None)
    specimen: Specimen | None = rig.subject.memo[key]
    if specimen is None:
        raise Skipped(f"these cases need one of {', '.join(operators)}, and all were declined")
    return specimen


def _is_claimed(rig: Rig, specimen: Specimen) -> bool:
    try:
        with rig.session(specimen.model) as session:
            return bool(rig.steps(session))
    except Unclaimed:
        return False


def _rest(operator: str) -> tuple[int, ...]:
    return (WIDTH, 3, 3) if operator == "Conv" else (WIDTH,)


def _make(operator: str, dtype: str, dynamic: bool) -> Specimen:
    net, numbers = Net(), Numbers("weights", dtype)
    y = net.input("x", dtype, ["rows" if dynamic else ROWS, *_rest(operator)])
    for _ in range(3):
        if operator in _PLAIN:
            y = net(operator, y)
        elif operator in ("MatMul", "Gemm", "Conv"):
            shape = (WIDTH, WIDTH, 1, 1) if operator == "Conv" else (WIDTH, WIDTH)
            y = net(operator, y, numbers(*shape, scale=WIDTH**-0.5))
        else:
            y = net(operator, y, numbers(WIDTH))
    return Specimen(operator, dtype, dynamic, net, net.model([y], np.dtype(dtype)))
