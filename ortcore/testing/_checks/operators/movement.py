"""The forms of operators that move, select or generate elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from ortcore.testing._checks.forms import Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators.table import (
    MOVED,
    RANKS,
    add,
    image,
    ints,
)
from ortcore_providers import Array

_HIGHEST = 2**63 - 1
_TAILS = [(2, 3), (2, 1, 2, 2, 2)]
"""Trailing axes. They take the operand to rank 8, and leave the work on its outermost axes."""


def _move(operators: str, operands: Callable[..., Any], **fields: Any) -> None:
    add(operators, MOVED, operands, **{"data": 1, "exact": True} | fields)


def _longer(shape: Sequence[int], axis: int, more: int) -> list[int]:
    return [size + more * (i == axis % len(shape)) for i, size in enumerate(shape)]


_move(
    "Transpose",
    lambda x, batch=4, rows=4, columns=4, perm=None: [
        x(batch, rows, columns, *[2, 3, 1, 2, 2][: len(perm or "abc") - 3])
    ],
    attributes={"perm": [0, 2, 1]},
    options={
        "perm": [
            *[None, [0, 1, 2], [1, 0, 2], [1, 2, 0], [2, 0, 1], [0, 2, 3, 1], [0, 3, 1, 2]],
            *[[1, 0, 3, 2], [0, 2, 1, 3], [3, 0, 4, 2, 1], [0, 5, 1, 3, 4, 2]],
            [6, 4, 7, 2, 0, 5, 3, 1],
        ]
    },
)
_move(
    "Slice",
    lambda x, batch=7, rows=7, columns=7, cut=([1], [10**9], [1], [1]), kind="int64", tail=(): [
        x(batch, rows, columns, *tail),
        *(None if each is None else np.array(each).astype(kind) for each in cut),
    ],
    options={
        "cut": [
            *[([start], [start + 3], [axis], [1]) for axis in (1, -1, 0) for start in (0, 2)],
            *[([0], [6], [1], [2]), ([5], [2], [1], [-1]), ([-5], [-2], [-2], [1])],
            *[
                ([-1], [-_HIGHEST - 1], [2], [-1]),
                ([99], [-99], [0], [-3]),
                ([-99], [99], [1], [4]),
            ],
            *[([1], [2**32 + 2], [1], [1]), ([-(2**32) + 3], [5], [2], [1]), ([4], [4], [0], [1])],
            ([1], [_HIGHEST], [1], [1]),
            *[([1], [6], [1], [2**32 + 1]), ([1, 2], [4, 7], [2, 0], [1, 2]), ([1, 2], [4, 7])],
            ([1, 6, 0], [6, 1, 7], None, [2, -2, 3]),
        ],
        "kind": [],
        "tail": _TAILS,
    },
)
_move(
    "Concat",
    lambda x, outer=4, length=4, inner=4, axis=1, extra=(0, 1), tail=(): [
        x(*_longer((outer, length, inner, *tail), axis, more)) for more in extra
    ],
    attributes={"axis": 1},
    options={
        "axis": [0, 2, -1, -2],
        "extra": [(0,), (0, 0), (1, 0), (1, -4, 0), (0, -3, 1) * 7],
        "tail": _TAILS,
    },
    data=None,
    volume=67**3,
)
_move(
    "Split",
    lambda x, outer=4, length=4, inner=4, axis=1, first=(1, 2), tail=(): [
        x(*(shape := _longer((outer, length, inner, *tail), axis, 3))),
        ints(first and [*first, shape[axis] - sum(first)]),
    ],
    attributes={"axis": 1},
    derived=lambda x, sizes: {"num_outputs": 3} if sizes is None else {},
    options={"axis": [0, 2, -1], "first": [(2, 1), (4, 2), (0, 3), None], "tail": _TAILS},
    results=[None] * 3,
)
_move(
    "Expand",
    lambda x, batch=3, rows=4, columns=5, ones=(1,), shape=None, tail=(): [
        x(*[1 if i in ones else size for i, size in enumerate((batch, rows, columns))], *tail),
        ints([*(shape or (batch, rows, columns)), *tail]),
    ],
    options={
        "ones": [(0,), (2,), (0, 2), (0, 1, 2), ()],
        "shape": [[4, 1], [2, 1, 4, 1], [1]],
        "tail": _TAILS,
    },
)
_move(
    "Tile",
    lambda x, batch=3, rows=3, columns=3, repeats=(1, 2, 1), tail=(): [
        x(batch, rows, columns, *tail),
        ints([*repeats, *tail[::-1]]),
    ],
    options={"repeats": [[2, 1, 1], [1, 1, 2], [2, 3, 2], [1, 1, 1], [1, 0, 2]], "tail": _TAILS},
)
_move(
    "Pad",
    lambda x, batch=4, rows=4, columns=4, amounts=([0, 1, 1, 0, 0, 1], None), value=None: [
        x(batch, rows, columns),
        ints(amounts[0]),
        None if value is None else np.array(value).astype(x.dtype),
        ints(amounts[1]),
    ],
    options={
        "mode": ["reflect", "edge", "wrap"],
        "value": [2.5, -np.inf],
        "amounts": [
            *[([0, 0, 1, 0, 1, 1], None), ([1, 2, 3, 3, 1, 2], None), ([0] * 6, None)],
            *[([0, -1, 2, 0, 1, -2], None), ([1, 2], [-1]), ([1, 2], [0]), ([1, 0, 2, 3], [2, 0])],
        ],
    },
)
_move(
    "Pad",
    lambda x, rows=3, columns=4: [x(rows, columns), ints([1, 0, 0, 2]), x()],
    name="value",
    free=[0, 2],
    is_main=False,
)
_move(
    "Pad",
    lambda x, rows=2, columns=3, tail=(): [
        x(rows, columns, *tail),
        ints([5, 0, 1, 7]),
        None,
        ints([0, 1]),
    ],
    name="wider_than_the_axis",
    options={"mode": ["edge", "wrap"], "tail": _TAILS},
    is_main=False,
)
_move(
    "Trilu",
    lambda x, batch=2, rows=5, columns=6, k=1, lead=(): [x(*lead, batch, rows, columns), ints(k)],
    options={"upper": [0], "k": [None, 0, -2, 9, -9, 2**32], "lead": RANKS[1:2]},
)
_move(
    "Reshape",
    lambda x, batch=2, rows=3, columns=4, shape=(0, -1): [x(batch, rows, columns), ints(shape)],
    options={"shape": [[-1], [4, 6], [6, 4], [-1, 0, 2], [0, 0, 2, 1, 2]]},
)
_move("Flatten", image, options={"axis": [0, 2, 4, -1]}, longest=1031, volume=10_000)
for _operator in ("Squeeze", "Unsqueeze"):
    _move(
        _operator,
        lambda x, rows=3, columns=4, axes=(0,): [x(1, rows, 1, columns), ints(axes)],
        options={"axes": [[2], [-2], [2, 0], [-4, -2]]},
        volume=10_000,
    )
_move(
    "DepthToSpace",
    lambda x, batch=2, channels=2, height=3, width=4, blocksize=2: [
        x(batch, channels * blocksize**2, height, width)
    ],
    attributes={"blocksize": 2},
    options={"blocksize": [3], "mode": ["CRD"]},
    longest=4099,
    volume=19**4,
)
_move(
    "SpaceToDepth",
    lambda x, batch=2, channels=2, height=3, width=4, blocksize=2: [
        x(batch, channels, height * blocksize, width * blocksize)
    ],
    attributes={"blocksize": 2},
    options={"blocksize": [3]},
    longest=4099,
    volume=19**4,
)
_INDEXED: dict[str, Any] = {"data": None, "free": [0]}
_move(
    "Gather",
    lambda x, outer=4, rows=4, inner=4, count=6, axis=1, lead=(), kind="int64", tail=(): [
        x(*(shape := (outer, rows, inner, *tail))),
        x.indices(shape[axis], *lead, count).astype(kind),
    ],
    attributes={"axis": 1},
    options={
        "axis": [0, 2, -1, -3],
        "lead": [(2,), (2, 1, 3)],
        "kind": ["int32"],
        "tail": _TAILS[:1],
    },
    **_INDEXED,
)
_move(
    "Gather",
    lambda x, rows=11, width=5, count=7: [x(rows, width), x.indices(rows, 2, count)],
    name="embedding",
    **_INDEXED,
)
_move(
    "GatherElements",
    lambda x, outer=4, rows=4, inner=4, axis=1, less=0, kind="int64", tail=(): [
        x(*(shape := (outer, rows, inner, *tail))),
        x.indices(shape[axis], outer - less, rows, inner - less, *tail).astype(kind),
    ],
    attributes={"axis": 1},
    options={"axis": [0, 2, -1], "less": [1], "kind": ["int32"], "tail": _TAILS},
    volume=41**3,
    **_INDEXED,
)
_move(
    "GatherND",
    lambda x, rows=4, columns=5, inner=3, count=6, depth=2, batch_dims=0: [
        x(rows, columns, inner),
        np.stack(
            [x.indices(n, rows, count) for n in (rows, columns, inner)[batch_dims:][:depth]], -1
        ),
    ],
    attributes={"batch_dims": 0},
    options={"depth": [1, 3], "batch_dims": [1]},
    volume=17**4,
    **_INDEXED,
)


def _targets(x: RandomArrays, size: int, axis: int, shape: Sequence[int], repeat: Any) -> Array:
    """Indices of both signs. They repeat along `axis` only where there is a reduction."""
    if repeat:
        return x.indices(size, *shape)
    places = x.generator.random(
        [size if i == axis % len(shape) else n for i, n in enumerate(shape)]
    )
    distinct = places.argsort(axis).take(np.arange(shape[axis]), axis)
    return np.asarray(distinct - size * x.flags(*shape))


for _reduction in (None, "add", "max"):
    _SCATTERS: dict[str, Any] = {
        "name": _reduction or "plain",
        "free": [0, 2],
        "sums": _reduction == "add",
        "overflows": _reduction == "add",
        "longest": 4099 if _reduction else 65_543,
        # ONNX's own reference drops a NaN here in ScatterElements, and keeps it in ScatterND.
        "special": Special.OPEN if _reduction == "max" else Special.EXACT,
        "volume": 19**3,
        "is_main": _reduction != "max",
    }
    _OTHERS = {"reduction": ["mul", "min"] if _reduction == "max" else []}
    add(
        "ScatterElements",
        MOVED[:-1],
        lambda x, outer=4, rows=4, inner=4, axis=1, less=0, reduction=None: [
            x(*(shape := (outer + 1, rows + 1, inner))),
            _targets(x, shape[axis], axis, (outer, rows, inner - less), reduction),
            x(outer, rows, inner - less),
        ],
        attributes={"axis": 1, "reduction": _reduction},
        options={"axis": [0, -1], "less": [1], **_OTHERS},
        **_SCATTERS,
    )
    add(
        "ScatterND",
        MOVED[:-1],
        lambda x, rows=5, columns=4, inner=3, depth=1, reduction=None: [
            x(rows + 1, columns, inner),
            np.stack(
                [_targets(x, rows + 1, 0, [rows], reduction)]
                + [x.indices(size, rows) for size in (columns, inner)[: depth - 1]],
                -1,
            ),
            x(rows, *(columns, inner)[depth - 1 :]),
        ],
        attributes={"reduction": _reduction},
        options={"depth": [2, 3], **_OTHERS},
        **_SCATTERS,
    )
add(
    "OneHot",
    MOVED[:-1],
    lambda x, rows=3, columns=4, depth=5: [x.indices(depth + 2, rows, columns), ints(depth), x(2)],
    options={"axis": [0, 1, -2]},
    data=1,
    free=[2],
    special=Special.OPEN,
    longest=4099,
    volume=41**3,
)
add(
    "NonZero",
    MOVED,
    lambda x, rows=5, columns=7, lead=(): [x(*lead, rows, columns) * x.flags(rows, columns)],
    options={"lead": RANKS[:2]},
    results=["int64"],
    volume=20_000,
)
add(
    "Range",
    ("int64", "float32", "int32"),
    lambda x, count=7, start=2, delta=3, short=1: [
        ints(each, x.dtype) for each in (start, start + count * delta - short, delta)
    ],
    options={"start": [-9, 2**31 - 5, 2**55 + 1], "delta": [-2, 1, 2**33], "short": [0]},
    free=[],
    volume=10_000,
)
for _value in (np.array([-2.5], np.float32), np.array([2**55 + 1]), np.array([1 / 3])):
    add(
        "ConstantOfShape",
        [_value.dtype.name],
        lambda x, rows=3, columns=4: [ints([rows, columns])],
        name=_value.dtype.name,
        is_main=_value.itemsize == 4,
        attributes={"value": numpy_helper.from_array(_value)},
        free=[],
        exact=True,
    )
