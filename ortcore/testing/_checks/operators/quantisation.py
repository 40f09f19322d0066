"""The forms of quantised operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.testing._checks.forms import Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators.table import (
    FILTERS,
    FLOATS,
    PADDED,
    WINDOWS,
    add,
)
from ortcore.testing._checks.samples import Sample
from ortcore_providers import Array


def _quantisation(x: RandomArrays, shape: Sequence[int], axis: int, per: Any, zero: Any) -> Any:
    """Return a scale and a zero point for a whole tensor, an axis, or blocks of `per` elements."""
    each = {"tensor": (), "axis": (shape[axis],)}.get(per) if isinstance(per, str) else None
    if each is None:
        each = tuple(-(-n // per) if i == axis % len(shape) else n for i, n in enumerate(shape))
    scale = x.of(np.float32).choice([2.0**-4, 2.0**-5, 2.0**-6], *each)
    return [scale, None if zero is None else x.of(zero).quantised(*each) // 2]


for _per in ("tensor", "axis", 3):
    _QUANTISED: dict[str, Any] = {
        "name": f"per_{_per}" if isinstance(_per, str) else "blocks",
        "attributes": {"axis": 1, "block_size": None if isinstance(_per, str) else _per},
        "free": [0],
        "exact": True,
        "special": Special.OPEN,
        "volume": 41**3,
    }
    for _zero in ("uint8", "int8"):
        add(
            "QuantizeLinear",
            ["float32"],
            # Multiples of half a step, so that many are ties.
            lambda x, outer=4, rows=4, inner=4, axis=1, zero=_zero, per=_per: [
                np.round(x(outer, rows, inner, scale=128)) / np.float32(32),
                *_quantisation(x, (outer, rows, inner), axis, per, zero),
            ],
            options={"axis": [0, -1], "zero": [None] * (_zero == "uint8"), "per": []},
            results=[_zero],
            is_main=_zero == "uint8",
            **_QUANTISED | {"name": f"{_QUANTISED['name']}_{_zero}"},
        )
    add(
        "DequantizeLinear",
        ("uint8", "int8", "uint16", "int16"),
        lambda x, outer=4, rows=4, inner=4, axis=1, zero=True, per=_per: [
            x.quantised(outer, rows, inner),
            *_quantisation(x, (outer, rows, inner), axis, per, x.dtype if zero else None),
        ],
        options={"axis": [0, -1], "zero": [False], "per": []},
        results=["float32"],
        **_QUANTISED,
    )


def _one_step(sample: Sample, index: int, got: Array) -> Any:
    """An integer kernel rounds its multiplier, so a few results may be the neighbouring ones."""
    steps = np.abs(got.astype(int) - sample.expected[index])
    return (steps <= 1) & (np.count_nonzero(steps) <= 2 + steps.size // 10)


def _operand(x: RandomArrays, *shape: int, each: tuple[int, ...] = ()) -> list[Array]:
    """Quantised values, their scales and their zero points."""
    scale = x.of(np.float32)(*each, positive=True, scale=0.1) / np.float32(16)
    return [x.quantised(*shape), np.asarray(scale), np.asarray(x.quantised(*each) // 4)]


_BYTES = ("uint8", "int8")
add(
    "MatMulInteger",
    _BYTES,
    lambda x, rows=6, terms=6, columns=6, kind="int8", zeros="ab", each=False: [
        x.quantised(rows, terms),
        x.of(kind).quantised(terms, columns),
        x.quantised() // 4 if "a" in zeros else None,
        x.of(kind).quantised(*[columns] * each) // 4 if "b" in zeros else None,
    ],
    options={"kind": ["uint8"], "zeros": ["", "a", "b"], "each": [True]},
    free=[0],
    results=["int32"],
    longest=4099,
)
add(
    "ConvInteger",
    _BYTES,
    lambda x, batch=2, terms=3, filters=4, height=6, width=5, group=1, zeros="ab": [
        x.quantised(batch, terms * group, height, width),
        x.quantised(filters * group, terms, 3, 3),
        *(x.quantised() // 4 if letter in zeros else None for letter in "ab"),
    ],
    attributes={**PADDED, "group": 1},
    options={**WINDOWS, "group": [2], "zeros": ["", "a", "b"]},
    free=[0],
    results=["int32"],
    longest=1031,
    volume=9**5,
)
add(
    "QLinearMatMul",
    _BYTES,
    lambda x, rows=6, terms=6, columns=6, each=False: [
        *_operand(x, rows, terms),
        *_operand(x.of("int8"), terms, columns, each=(columns,) * each),
        np.array(0.03 * terms**0.75, np.float32),
        x(),
    ],
    options={"each": [True]},
    free=[0],
    excuse=_one_step,
    longest=4099,
)
add(
    "QLinearConv",
    _BYTES,
    lambda x, batch=2, terms=3, filters=4, height=6, width=5, group=1, each=False: [
        *_operand(x, batch, terms * group, height, width),
        *_operand(x.of("int8"), filters * group, terms, 3, 3, each=(filters * group,) * each),
        np.array(0.1 * terms**0.75, np.float32),
        x(),
        x.of("int32")(filters * group) * 999,
    ],
    attributes={**PADDED, "group": 1},
    options={**WINDOWS, "group": [2], "each": [True]},
    free=[0],
    excuse=_one_step,
    longest=1031,
    volume=9**5,
)
add(
    "com.microsoft.MatMulNBits",
    FLOATS[:2],
    lambda x, rows=3, blocks=3, columns=5, block_size=32, zeros=True, short=0: [
        x(rows, blocks * block_size - short),
        x.of("uint8").quantised(columns, blocks, block_size // 2),
        x(columns, blocks, scale=0.125),
        x.of("uint8").quantised(columns, -(-blocks // 2)) if zeros else None,
    ],
    attributes={"block_size": 32, "bits": 4},
    derived=lambda a, b, *rest: {"K": a.shape[1], "N": len(b)},
    options={"block_size": [16, 128], "zeros": [False], "short": [6]},
    free=[0],
    **FILTERS | {"longest": 1031, "volume": 35**3},
)
