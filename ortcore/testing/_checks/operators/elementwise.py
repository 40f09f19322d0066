"""The forms of elementwise operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore.testing._checks.forms import Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators.table import (
    FLOATS,
    FORMS,
    INTEGERS,
    MOVED,
    NUMBERS,
    RANKS,
    SIGNED,
    UNSIGNED,
    WIDE,
    add,
    ints,
)
from ortcore.testing._checks.samples import Sample
from ortcore.testing._compare import is_float
from ortcore_providers import Array, ElementType

_MODEST = 2**18 + 8000
_BIG = 2**24 + 40_000
"""More elements than 65,535 groups of 256 threads reach."""


def _unary(
    operators: str,
    dtypes: Sequence[str] = FLOATS,
    values: Callable[[Array], Any] = lambda a: a,
    options: Any = None,
    **fields: Any,
) -> None:
    def operands(x: RandomArrays, rows: int = 5, columns: int = 19, lead: Any = ()) -> Any:
        return [values(x(*lead, rows, columns, scale=2)).astype(x.dtype)]

    add(operators, dtypes, operands, options={"lead": RANKS[1:], **(options or {})}, **fields)


_unary("Exp Tanh Sigmoid Erf Softplus Atan Asinh Sinh Cosh")
_unary("Sin Cos Tan Softsign Mish HardSwish", special=Special.NAN_ONLY)
_unary("Ceil Floor Round", exact=True)
_unary("Identity", MOVED, exact=True)
_unary("Abs", NUMBERS, exact=True, overflows=True)
_unary("Neg", (*FLOATS, *SIGNED), exact=True, overflows=True)
_unary("Relu", (*FLOATS, *SIGNED), exact=True, volume=_BIG)
_unary("Sign", NUMBERS, exact=True, special=Special.OPEN)
_unary("Log Sqrt Reciprocal", values=lambda a: np.abs(a) + 0.125)
_unary("Asin Acos Atanh", values=lambda a: 0.9 * np.tanh(a))
_unary("Acosh", values=lambda a: np.abs(a) + 1.125)
_unary("IsNaN", results=[bool])
_unary(
    "IsInf",
    values=lambda a: np.where(np.abs(a) > 2, a * np.inf, a),
    options={"detect_positive": [0], "detect_negative": [0]},
    results=[bool],
)
_unary("Not", ["bool"])
_unary("BitwiseNot", INTEGERS)
_unary("Gelu", options={"approximate": ["tanh"]}, special=Special.NAN_ONLY)
_unary("LeakyRelu Elu", options={"alpha": [0.375, 0.0, 2.5, -0.5]})
_unary("Celu", ["float32"], options={"alpha": [0.375, 2.5]})
_unary("Swish", options={"alpha": [0.375, -1.5]}, special=Special.NAN_ONLY)
_unary("Selu", options={"alpha": [0.375], "gamma": [2.5]})
_unary("HardSigmoid", options={"alpha": [0.375, -0.5], "beta": [0.25]})
_unary("ThresholdedRelu", options={"alpha": [0.375, -0.5]}, special=Special.OPEN)
_unary("Shrink", FLOATS[:2], options={"bias": [0.375], "lambd": [1.5]}, special=Special.OPEN)


def _out_of_range(sample: Sample, index: int, got: Array) -> Any:
    """Mark the floats that the integer type of a Cast cannot hold."""
    if got.dtype.kind not in "iu" or not is_float(sample.operands[0].dtype):
        return False
    x, limits = sample.operands[0].astype(float), np.iinfo(got.dtype)
    return ~((limits.min <= x) & (x < limits.max))


for _target in (*NUMBERS, "bool"):
    _unary(
        "Cast",
        [each for each in (*NUMBERS, "bool") if each != _target],
        name=f"to_{_target}",
        attributes={"to": int(ElementType.of(_target))},
        results=[_target],
        exact=True,
        excuse=_out_of_range,
        is_main=_target in ("float16", "int32"),
    )

# Which axes each operand has, of the result's last three. A 0 is an axis of size 1.
_BROADCASTS = [
    *[("abc", other) for other in ("c", "", "0000", "b0", "bc", "a00", "a0c", "ab0", "00c")],
    ("0b0", "a0c"),
    *[(other, "abc") for other in ("a0c", "ab0", "c", "")],
]


def _binary(
    operators: str,
    dtypes: Sequence[str],
    values: Callable[[Array, Array], Any] = lambda a, b: (a, b),
    options: Any = None,
    **fields: Any,
) -> None:
    def operands(
        x: RandomArrays,
        batch: int = 4,
        rows: int = 4,
        columns: int = 4,
        axes: Any = ("abc", "abc"),
        lead: Any = (),
    ) -> Any:
        sizes = {"a": batch, "b": rows, "c": columns, "0": 1}
        first, second = ([sizes[letter] for letter in each] for each in axes)
        # Every other leading axis of the second operand is broadcast, so that none can be merged.
        other = [size if axis % 2 else 1 for axis, size in enumerate(lead)]
        pair = values(x(*lead, *first, scale=2), x(*other, *second, scale=2))
        return [np.asarray(each).astype(x.dtype) for each in pair]

    choices = {"axes": _BROADCASTS, "lead": [(2, 3), (2, 2, 3, 2, 2)], **(options or {})}
    add(operators, dtypes, operands, options=choices, **fields)


def _divisible(a: Array, b: Array) -> Any:
    return a, np.where(b == 0, 3, b)


_binary("Add", NUMBERS, overflows=True, volume=_BIG // 4)
_binary("Sub Mul", NUMBERS, overflows=True)
_binary("Div", NUMBERS, _divisible)
_binary("Mod", INTEGERS, _divisible, {"fmod": [1]})
_binary(
    "Mod",
    NUMBERS,
    _divisible,
    name="fmod",
    is_main=False,
    attributes={"fmod": 1},
    special=Special.NAN_ONLY,
)
add(
    "Div Mod",
    INTEGERS,
    lambda x, rows=5, columns=19, divisor=4: [x(rows, columns) * 7, ints(divisor, x.dtype)],
    name="by_a_constant",
    options={"divisor": [2, -4, 3, 1, -1]},
    free=[],
    is_main=False,
)
_binary("Max Min", NUMBERS, exact=True)
_binary("Sum Mean", FLOATS, sums=True)
_binary("Pow", FLOATS, lambda a, b: (np.abs(a) + 0.25, b), special=Special.NAN_ONLY, free=[0])
_binary(
    "Equal Less Greater LessOrEqual GreaterOrEqual",
    NUMBERS,
    lambda a, b: (np.round(a), np.round(b)),
    volume=_MODEST,
    results=[bool],
)
_binary("And Or Xor", ["bool"], volume=_MODEST)
_binary("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, volume=_MODEST)
add(
    "BitShift",
    UNSIGNED,
    lambda x, rows=5, columns=19: [
        x.quantised(rows, columns),
        x.choice(range(8 * x.dtype.itemsize), columns),
    ],
    attributes={"direction": "LEFT"},
    options={"direction": ["RIGHT"]},
    free=[0],
)
add(
    "BitShift",
    UNSIGNED,
    FORMS["BitShift"][0].operands,
    name="right",
    is_main=False,
    attributes={"direction": "RIGHT"},
    free=[0],
)
add(
    "Pow",
    (*FLOATS, "int64", "int32"),
    lambda x, rows=5, columns=19, power=None, kind=None: [
        x(rows, columns),
        x.choice(range(4), columns) if power is None else np.array(power, kind or x.dtype),
    ],
    name="negative_base",
    is_main=False,
    options={"power": [0, 1, 2, 3, 5, -1, -2, 0.5], "kind": ["int64"]},
    free=[0],
    overflows=True,
)
add(
    "Max Min Sum Mean",
    FLOATS,
    lambda x, rows=5, columns=7, count=3: [
        x(*[(rows, 1), (columns,), (rows, columns)][i % 3]) for i in range(count)
    ],
    name="several",
    longest=259,
    options={"count": [1, 4, 17]},
    sums=True,
    volume=10_000,
)
add(
    "Where",
    MOVED,
    lambda x, rows=6, columns=6, axes=("ab", "ab", "ab"), lead=(): [
        make(*lead, *[{"a": rows, "b": columns, "0": 1}[letter] for letter in each])
        for make, each in zip((x.flags, x, x), axes, strict=True)
    ],
    options={
        "axes": [
            *[
                ("ab",) * i + (each,) + ("ab",) * (2 - i)
                for i in range(3)
                for each in ("b", "a0", "")
            ],
            ("ab", "", ""),
            ("a0", "b", ""),
        ],
        "lead": RANKS[1:],
    },
    free=[1, 2],
    exact=True,
)
add(
    "PRelu",
    WIDE[:6],
    lambda x, batch=4, channels=4, width=4, slope="c": [
        x(batch, channels, width),
        x(*{"c": (channels, 1), "w": (width,), "all": (batch, channels, width), "": ()}[slope]),
    ],
    options={"slope": ["w", "all", ""]},
    free=[0],
    overflows=True,
)
add(
    "Clip",
    NUMBERS,
    lambda x, rows=5, columns=19, low=1, high=3: [
        x(rows, columns, scale=3),
        ints(low, x.dtype),
        ints(high, x.dtype),
    ],
    options={"low": [None, 0, -1.5, 4], "high": [None, 0, 6]},
    data=1,
    exact=True,
)
add(
    "Clip",
    NUMBERS,
    lambda x, rows=5, columns=19, side=0: [
        x(rows, columns, scale=3),
        *[None, x()][side:],
    ],
    name="one_bound",
    is_main=False,
    options={"side": [1]},
    exact=True,
    special=Special.OPEN,
)
