"""The table of forms, and what its families share. A size named `terms` is one that is summed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore.testing._checks.forms import Form, Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore_providers import Array

FORMS: dict[str, list[Form]] = collections.defaultdict(list)

FLOATS = ("float32", "float16", "bfloat16", "float64")
SIGNED = ("int64", "int32", "int16", "int8")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
WIDE = (*FLOATS, "int64", "int32", "uint32", "uint64")
MOVED = ("float32", "float16", "float64", "int64", "int32", "uint8", "bool")

RANKS = [(1,), (2, 3, 2), (2, 1, 2, 2, 1, 2)]
"""Leading axes, which take a matrix to rank 8."""


def add(operators: str, dtypes: Sequence[str], operands: Callable[..., Any], **fields: Any) -> None:
    for operator in operators.split():
        FORMS[operator].append(Form(operator, dtypes, operands, **fields))


def ints(values: Any, dtype: Any = np.int64) -> Array | None:
    return None if values is None else np.array(values, dtype)


SUMS: dict[str, Any] = {"sums": True, "special": Special.SUMMED, "scale": 1}
WINDOWS: dict[str, list[Any]] = {
    "strides": [[2, 2], [1, 2], [3, 1]],
    "dilations": [[2, 2], [1, 2]],
    "pads": [None, [0, 0, 1, 1], [1, 0, 0, 1], [2, 1, 0, 2], [0, 1, 0, 1]],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"],
}
PADDED = {"pads": [1, 1, 1, 1]}
FILTERS: dict[str, Any] = {"sums": True, "scale": 2, "special": Special.SPREADS, "volume": 19**5}
NORMS: dict[str, Any] = {"scale": 2, "special": Special.NAN_ONLY}
EPSILONS = [0.25, 2.0**-9]


def image(
    x: RandomArrays, batch: int = 2, channels: int = 3, height: int = 8, width: int = 7
) -> Any:
    return [x(batch, channels, height, width)]
