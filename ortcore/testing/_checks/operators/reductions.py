"""The forms of reductions, of other operators along an axis, and of normalisations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore.testing._checks.forms import Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators.table import (
    EPSILONS,
    FLOATS,
    NORMS,
    NUMBERS,
    RANKS,
    SUMS,
    WIDE,
    add,
    ints,
)
from ortcore_providers import Array

_AXES = [[0], [2], [-1], [-3], [0, 1], [2, 1], [-1, 0], [0, 1, 2], None]


def _reduce(operators: str, dtypes: Sequence[str], values: Any = None, **fields: Any) -> None:
    def source(x: RandomArrays) -> Any:
        return functools.partial(values, x) if values else x

    add(
        operators,
        dtypes,
        lambda x, outer=4, terms=4, inner=4, axes=(1,), lead=(): [
            source(x)(*lead, outer, terms, inner),
            ints(axes),
        ],
        options={"axes": _AXES, "keepdims": [0], "lead": [(2, 3), (2, 1, 2, 2, 2)]},
        data=1,
        **fields,
    )
    add(
        operators,
        dtypes,
        lambda x, rows=5, terms=19, axes=(-1,): [source(x)(rows, terms), ints(axes)],
        name="rows",
        attributes={"keepdims": 0},
        options={"axes": [[]], "noop_with_empty_axes": [1]}
        if "ReduceSum" in operators.split()
        else {"axes": []},
        data=1,
        volume=20_000,
        **fields,
    )


def _factors(x: RandomArrays, *shape: int) -> Array:
    """Values whose product stays in range: ones, but for a few at each end."""
    values, few = np.ones(shape, x.dtype), x(64, positive=True)
    count = min(values.size, 64 if values.size < 100 else 6)
    values.flat[:count] = few[:count] * (1 if x.dtype.kind == "u" else x.choice([1, -1], count))
    values.flat[-1:] = 3
    return values


_reduce("ReduceSum ReduceL1 ReduceSumSquare", WIDE, overflows=True, **SUMS)
_reduce("ReduceMean ReduceL2", FLOATS, **SUMS)
add(
    "ReduceMean",
    ("int64", "int32"),
    lambda x, rows=9, terms=4: [x(rows, terms) * (1 + 2 ** (4 * x.dtype.itemsize + 1)), ints([1])],
    name="integers",
    data=1,
    free=[],
    is_main=False,
)
_reduce("ReduceLogSumExp", FLOATS, sums=True, special=Special.NAN_ONLY)
_reduce("ReduceLogSum", FLOATS, lambda x, *shape: x(*shape, positive=True), free=[], **SUMS)
_reduce("ReduceProd", WIDE, _factors, overflows=True, special=Special.SUMMED)
_reduce("ReduceMax ReduceMin", (*WIDE, "int8", "uint8", "bool"), exact=True)


def _along_axis(
    operators: str,
    dtypes: Sequence[str],
    rest: Callable[[int], list[Any]] = lambda terms: [],
    options: Any = None,
    **fields: Any,
) -> None:
    add(
        operators,
        dtypes,
        lambda x, outer=4, terms=4, inner=4, lead=(): [x(*lead, outer, terms, inner), *rest(terms)],
        attributes={"axis": 1},
        options={"axis": [0, 2, -1, -2, -3, None], "lead": RANKS[1:2], **(options or {})},
        data=1,
        **fields,
    )
    add(
        operators,
        dtypes,
        lambda x, rows=5, terms=19: [x(rows, terms), *rest(terms)],
        name="rows",
        attributes={"axis": -1},
        options=options or {},
        data=1,
        volume=20_000,
        **fields,
    )


_along_axis("Softmax", FLOATS, scale=0.001, sums=True, special=Special.NAN_ONLY)
_along_axis("LogSoftmax", FLOATS, scale=1, special=Special.NAN_ONLY)
_along_axis(
    "LpNormalization",
    FLOATS,
    options={"p": [1]},
    special=Special.NAN_ONLY,
    excuse=lambda sample, index, got: np.isnan(got) & (sample.expected[0] == 0),  # A norm of zero.
)
_along_axis("Hardmax", FLOATS, special=Special.OPEN)
_along_axis(
    "ArgMax ArgMin",
    NUMBERS,
    options={"keepdims": [0], "select_last_index": [1]},
    results=["int64"],
    special=Special.OPEN,
)
_along_axis(
    "TopK",
    NUMBERS,
    lambda terms: [ints([min(terms, 3 + terms // 30)])],
    {"largest": [0]},
    results=[None, "int64"],
    special=Special.OPEN,
    exact=True,
)
add(
    "TopK",
    NUMBERS,
    lambda x, rows=5, terms=19, k=2: [x(rows, terms), ints([k])],
    name="smallest",
    is_main=False,
    attributes={"largest": 0},
    options={"k": [1, 7, 19], "largest": [1]},
    data=1,
    results=[None, "int64"],
    special=Special.OPEN,
    volume=20_000,
)
add(
    "CumSum",
    WIDE,
    lambda x, outer=4, terms=4, inner=4, along=1: [x(outer, terms, inner), ints(along)],
    options={"along": [0, 2, -1, -2], "exclusive": [1], "reverse": [1]},
    data=1,
    overflows=True,
    **SUMS,
)
add(
    "CumSum",
    WIDE,
    lambda x, rows=5, terms=19: [x(rows, terms), ints(-1, np.int32)],
    name="exclusive",
    attributes={"exclusive": 1},
    data=1,
    overflows=True,
    volume=20_000,
    **SUMS,
)


for _operator, _biases in (("LayerNormalization", [True, False]), ("RMSNormalization", [False])):
    add(
        _operator,
        FLOATS,
        lambda x, batch=3, rows=6, terms=6, axis=-1, bias=_biases[0]: [
            x(batch, rows, terms),
            x(*(batch, rows, terms)[axis:]),
            x(*(batch, rows, terms)[axis:]) if bias else None,
        ],
        attributes={"axis": -1},
        options={"axis": [0, 1, 2, -2], "epsilon": EPSILONS, "bias": _biases[1:]},
        **NORMS,
    )
for _operator in ("InstanceNormalization", "BatchNormalization"):
    add(
        _operator,
        FLOATS,
        lambda x, batch=4, channels=4, terms=4, more=(4,), count=2 + 2 * (_operator[0] == "B"): [
            x(batch, channels, terms, *more),
            *(x(channels, positive=index == 3) for index in range(count)),
        ],
        options={"more": [(), (2, 3)], "epsilon": EPSILONS, "count": []},
        free=[0, 2],
        volume=41**3,
        **NORMS,
    )
add(
    "GroupNormalization",
    FLOATS,
    lambda x, batch=2, channels=2, terms=5, num_groups=3: [
        x(batch, channels * num_groups, terms, 3),
        *(x(channels * num_groups) for _ in range(2)),
    ],
    attributes={"num_groups": 3},
    options={"num_groups": [1, 2], "epsilon": EPSILONS},
    free=[0, 2],
    longest=4099,
    volume=35**3,
    **NORMS,
)
