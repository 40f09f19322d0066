"""The forms of matmuls, convolutions, pools and the layers of sequence models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.testing._checks.forms import Special
from ortcore.testing._checks.operators.table import (
    EPSILONS,
    FILTERS,
    FLOATS,
    NORMS,
    PADDED,
    SUMS,
    WIDE,
    WINDOWS,
    add,
    image,
    ints,
)

_PRODUCTS: dict[str, Any] = {**SUMS, "scale": 2, "overflows": True}
add(
    "MatMul",
    WIDE,
    lambda x, rows=5, terms=7, columns=6: [x(rows, terms), x(terms, columns)],
    volume=261**3,
    **_PRODUCTS,
)
add(
    "MatMul",
    WIDE,
    lambda x, batch=3, rows=3, terms=4, columns=3, axes=("a", "a"): [
        x(*[batch if letter == "a" else 1 for letter in axes[0]], rows, terms),
        x(*[batch if letter == "a" else 1 for letter in axes[1]], terms, columns),
    ],
    name="batched",
    options={
        "axes": [
            *[("a", ""), ("", "a"), ("0", "a"), ("a", "0"), ("aa", "aa"), ("a0", "0a")],
            *[("0a", "a0"), ("aa", "a"), ("aa", "a0"), ("", "00"), ("a0a0", "aaaa")],
        ]
    },
    **_PRODUCTS,
)
add(
    "Gemm",
    FLOATS,
    lambda x, rows=6, terms=6, columns=6, transA=0, transB=0, bias="b": [
        x(*(rows, terms)[:: 1 - 2 * transA]),
        x(*(terms, columns)[:: 1 - 2 * transB]),
        None if bias is None else x(*[{"a": rows, "b": columns, "0": 1}[each] for each in bias]),
    ],
    attributes={"transA": 0, "transB": 1},
    options={
        "transA": [1],
        "transB": [0],
        "alpha": [0.5, -2.0, 0.0],
        "beta": [0.25, 0.0, -1.0],
        "bias": [None, "", "0", "a0", "0b", "ab"],
    },
    volume=131**3,
    **_PRODUCTS,
)
add(
    "Einsum",
    WIDE[:6],
    lambda x, batch=3, rows=3, terms=3, equation="": [
        x(*[{"b": batch, "k": terms}.get(letter, rows) for letter in each.replace("...", "b")])
        for each in equation.partition("->")[0].split(",")
    ],
    attributes={"equation": "bik,bk->bi"},
    options={
        "equation": [
            *["bik,bkj->bij", "bik,bjk->bji", "bik,bjk->ij", "ik,kj", "kj,ik", "i,j->ji", "ii->i"],
            *["ii", "bij->jb", "...ik,...kj->...ij", "ik,kj,jb->bi", "ij,ji->", "bii,bj->j"],
        ]
    },
    **_PRODUCTS,
)


_KERNELS = [(1, 1), (2, 2), (1, 3), (4, 1), (5, 5), (7, 7)]
add(
    "Conv",
    FLOATS,
    lambda x, batch=2, terms=3, filters=4, height=8, width=7, kernel=(3, 3), group=1, bias=True: [
        x(batch, terms * group, height, width),
        x(filters * group, terms, *kernel),
        x(filters * group) if bias else None,
    ],
    attributes={**PADDED, "group": 1},
    options={**WINDOWS, "kernel": _KERNELS, "group": [2, 3], "bias": [False]},
    **FILTERS,
)
add(
    "Conv",
    FLOATS,
    lambda x, batch=2, channels=5, height=8, width=7, kernel=(3, 3), multiplier=1, bias=True: [
        x(batch, channels, height, width),
        x(channels * multiplier, 1, *kernel),
        x(channels * multiplier) if bias else None,
    ],
    name="depthwise",
    attributes=PADDED,
    derived=lambda x, *rest: {"group": x.shape[1]},
    options={**WINDOWS, "kernel": _KERNELS[::2], "multiplier": [2, 3], "bias": [False]},
    **FILTERS | {"longest": 1031, "volume": 19**4},
)
add(
    "Conv",
    FLOATS,
    lambda x, batch=2, terms=3, filters=4, height=4, width=5, group=1: [
        x(batch, terms * group, height, width),
        x(filters * group, terms, 1, 1),
        x(filters * group),
    ],
    name="pointwise",
    attributes={"group": 1},
    options={"strides": [[2, 2], [1, 2]], "pads": [[1, 1, 1, 1], [0, 0, 0, 1]], "group": [2]},
    **FILTERS,
)
add(
    "Conv",
    FLOATS,
    lambda x, batch=2, terms=3, filters=4, length=11, kernel=3, group=1: [
        x(batch, terms * group, length),
        x(filters * group, terms, kernel),
    ],
    name="one_axis",
    attributes={"pads": [2, 0], "group": 1},
    options={
        "strides": [[2]],
        "dilations": [[3]],
        "auto_pad": WINDOWS["auto_pad"],
        "kernel": [1, 4, 13],
        "group": [2],
    },
    **FILTERS | {"longest": 4099, "volume": 19**4},
)
add(
    "ConvTranspose",
    FLOATS,
    lambda x, batch=2, terms=3, filters=3, height=4, width=5, kernel=(3, 3), group=1, bias=True: [
        x(batch, terms * group, height, width),
        x(terms * group, filters, *kernel),
        x(filters * group) if bias else None,
    ],
    attributes={"strides": [2, 2], "group": 1},
    options={
        "strides": [None, [3, 2]],
        "dilations": [[2, 1]],
        "output_padding": [[1, 0], [1, 1]],
        "pads": [[1, 1, 1, 1], [0, 1, 2, 0]],
        "kernel": _KERNELS[:3],
        "group": [2],
        "bias": [False],
    },
    **FILTERS | {"longest": 1031, "volume": 9**5},
)


def _pool(operator: str, dtypes: Sequence[str], options: Any, **fields: Any) -> None:
    kernels = [[2, 2], [3, 2], [1, 3], [5, 5]]
    add(
        operator,
        dtypes,
        image,
        attributes={"kernel_shape": [3, 3], "strides": [2, 2], **PADDED},
        options={**WINDOWS, "strides": [None, [1, 2], [3, 3]], "kernel_shape": kernels, **options},
        **{"volume": 19**4} | fields,
    )


_pool("MaxPool", (*FLOATS, "int8", "uint8"), {"ceil_mode": [1]}, exact=True)
_pool("AveragePool", FLOATS, {"ceil_mode": [1], "count_include_pad": [1]}, **SUMS)
_pool("LpPool", FLOATS, {"p": [1, 3]}, longest=1031, **SUMS)
for _operator, _fields in (("GlobalAveragePool", SUMS), ("GlobalMaxPool", {"exact": True})):
    add(
        _operator,
        FLOATS,
        lambda x, batch=2, channels=3, terms=5, more=(3,): [x(batch, channels, terms, *more)],
        options={"more": [(), (1,), (2, 3)]},
        **_fields,
        volume=67**3,
    )
add(
    "LRN",
    FLOATS,
    lambda x, batch=2, channels=7, height=2, width=3: [x(batch, channels, height, width)],
    attributes={"size": 3, "alpha": 0.5},
    options={"size": [1, 5], "alpha": [2.0], "beta": [0.5], "bias": [2.0]},
    special=Special.SPREADS,
    longest=1031,
    volume=9**4,
)
for _mode in ("nearest", "linear"):
    add(
        "Resize",
        FLOATS[:2] + (("uint8", "int32") if _mode == "nearest" else ()),
        # Powers of two keep the coordinates exact, so that no rounding moves a nearest pixel.
        lambda x, batch=2, channels=3, height=4, width=8, scales=(2, 2), by_size=False: [
            x(batch, channels, height, width),
            None,
            None if by_size else np.array([1, 1, *scales], np.float32),
            ints([batch, channels, height * scales[0], width * scales[1]] if by_size else None),
        ],
        name=_mode,
        attributes={"mode": _mode},
        options={
            "scales": [(1, 4), (4, 1), (0.5, 0.5), (2, 0.25)]
            + [(1.5, 0.75), (3, 1.25)] * (_mode == "linear"),
            "by_size": [True],
            "coordinate_transformation_mode": ["asymmetric", "pytorch_half_pixel"]
            + ["align_corners"] * (_mode == "linear"),
            "nearest_mode": ["floor", "ceil", "round_prefer_ceil"] * (_mode == "nearest"),
        },
        data=1,
        scale=1,
        sums=_mode == "linear",
        special=Special.EXACT if _mode == "nearest" else Special.SPREADS,
        longest=1031,
        volume=9**4,
    )


# A cell is its number of gates and of states.
for _operator, _cell in {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}.items():
    add(
        _operator,
        FLOATS[:2],
        lambda x, steps=4, batch=3, width=5, hidden=3, direction="", given="bh", cell=_cell: [
            x(steps, batch, width),
            x(
                sides := 1 + (direction == "bidirectional"),
                cell[0] * hidden,
                width,
                scale=width**-0.5,
            ),
            x(sides, cell[0] * hidden, hidden, scale=0.5 * hidden**-0.5),
            x(sides, 2 * cell[0] * hidden) if "b" in given else None,
            (1 + x.indices(steps, batch) % steps).astype(np.int32) if "l" in given else None,
            *(x(sides, batch, hidden) if "h" in given else None for _ in range(cell[1])),
        ],
        attributes={"direction": "forward"},
        derived=lambda x, w, r, *rest: {"hidden_size": r.shape[-1]},
        options={
            "direction": ["reverse", "bidirectional"],
            "given": ["", "b", "bhl"],
            "cell": [],
            "linear_before_reset": [1] * (_operator == "GRU"),
        },
        free=[],
        results=[None] * (1 + _cell[1]),
        scale=2,
        longest=259,
        volume=17**4,
    )
add(
    "Attention",
    FLOATS[:2],
    lambda x, batch=2, heads=2, queries=5, keys=5, depth=4, group=1, mask=None: [
        x(batch, heads * group, queries, depth),
        x(batch, heads, keys, depth),
        x(batch, heads, keys, depth + 2),
        None if mask is None else x(*(batch, heads * group)[2 - mask :], queries, keys),
    ],
    options={"group": [2], "mask": [0, 2], "scale": [0.125], "is_causal": [1], "softcap": [1.5]},
    free=[2],
    **FILTERS | {"longest": 1031, "volume": 17**5},
)
add(
    "RotaryEmbedding",
    FLOATS[:2],
    lambda x, batch=2, heads=3, tokens=4, half=4: [
        x(batch, heads, tokens, 2 * half),
        *(x(tokens + 5, half) for _ in range(2)),
        x.indices(tokens + 5, batch, tokens) % (tokens + 5),
    ],
    options={"interleaved": [1]},
    free=[0],
    **FILTERS | {"longest": 4099, "volume": 17**4},
)
add(
    "com.microsoft.FastGelu com.microsoft.BiasGelu",
    FLOATS[:2],
    lambda x, batch=2, rows=5, columns=5: [x(batch, rows, columns), x(columns)],
    scale=1,
    special=Special.NAN_ONLY,
    volume=41**3,
)
add(
    "com.microsoft.SkipLayerNormalization",
    FLOATS[:2],
    lambda x, batch=2, rows=6, terms=6, bias=True: [
        *(x(batch, rows, terms) for _ in range(2)),
        *(x(terms) for _ in range(2)),
        x(terms) if bias else None,
    ],
    attributes={"epsilon": 2.0**-17},
    options={"epsilon": EPSILONS, "bias": [False]},
    volume=41**3,
    **NORMS,
)
