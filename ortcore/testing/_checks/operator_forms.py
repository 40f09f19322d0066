"""The forms of each operator that the oracle has. A size named `terms` is one that is summed."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.forms import Form, Special
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.samples import Sample
from ortcore.testing._compare import is_float
from ortcore.testing._harness import Harness
from ortcore_providers import Array, ElementType

FORMS: dict[str, list[Form]] = collections.defaultdict(list)

FLOATS = ("float32", "float16", "bfloat16", "float64")
SIGNED = ("int64", "int32", "int16", "int8")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
WIDE = (*FLOATS, "int64", "int32", "uint32", "uint64")
MOVED = ("float32", "float16", "float64", "int64", "int32", "uint8", "bool")

_HIGHEST = 2**63 - 1
_RANKS = [(1,), (2, 3, 2), (2, 1, 2, 2, 1, 2)]
"""Leading axes, which take a matrix to rank 8."""
_BIG = 2**24 + 40_000
"""More elements than 65,535 groups of 256 threads reach."""


def form_batches(
    group: str, check: Callable[[Form, Harness], None], pooled: bool = False
) -> Iterator[Batch]:
    """Yield a batch for each operator, with a case for each of its forms."""

    def cases(operator: str) -> Iterator[Case]:
        for form in FORMS[operator]:
            name = f"{group}/{operator}/{form.name}"
            yield Case(name, functools.partial(check, form), pooled, operator)

    for operator in sorted(FORMS):
        yield Batch(f"{group}/{operator}", functools.partial(cases, operator))


def _add(
    operators: str, dtypes: Sequence[str], operands: Callable[..., Any], **fields: Any
) -> None:
    for operator in operators.split():
        FORMS[operator].append(Form(operator, dtypes, operands, **fields))


def _ints(values: Any, dtype: Any = np.int64) -> Array | None:
    return None if values is None else np.array(values, dtype)


# Elementwise operators.


def _unary(
    operators: str,
    dtypes: Sequence[str] = FLOATS,
    values: Callable[[Array], Any] = lambda a: a,
    options: Any = None,
    **fields: Any,
) -> None:
    def operands(x: RandomArrays, rows: int = 5, columns: int = 19, lead: Any = ()) -> Any:
        return [values(x(*lead, rows, columns, scale=2)).astype(x.dtype)]

    _add(operators, dtypes, operands, options={"lead": _RANKS[1:], **(options or {})}, **fields)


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
_unary("Shrink", options={"bias": [0.375], "lambd": [1.5]}, special=Special.OPEN)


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
        **({} if _target in ("float16", "int32") else {"longest": 1031, "volume": 10_000}),
    )

# Which axes each operand has, of the result's last three. A 0 is an axis of size 1.
_BROADCASTS = [
    *[("abc", other) for other in ("c", "b0", "a00", "a0c", "bc", "ab0", "", "0000")],
    *[(other, "abc") for other in ("c", "b0", "a0c", "")],
    ("a0c", "b0"),
    ("0b0", "a0c"),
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
    _add(operators, dtypes, operands, options=choices, **fields)


def _divisible(a: Array, b: Array) -> Any:
    return a, np.where(b == 0, 3, b)


_binary("Add", NUMBERS, overflows=True, volume=_BIG // 4)
_binary("Sub Mul", NUMBERS, overflows=True)
_binary("Div", NUMBERS, _divisible)
_binary("Mod", INTEGERS, _divisible, {"fmod": [1]})
_binary("Mod", NUMBERS, _divisible, name="fmod", attributes={"fmod": 1}, special=Special.NAN_ONLY)
_binary("Max Min", NUMBERS, exact=True)
_binary("Sum Mean", FLOATS, sums=True)
_binary("Pow", FLOATS, lambda a, b: (np.abs(a) + 0.25, b), special=Special.NAN_ONLY, free=[0])
_binary(
    "Equal Less Greater LessOrEqual GreaterOrEqual",
    NUMBERS,
    lambda a, b: (np.round(a), np.round(b)),
    results=[bool],
)
_binary("And Or Xor", ["bool"])
_binary("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS)
_add(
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
_add(
    "BitShift",
    UNSIGNED,
    FORMS["BitShift"][0].operands,
    name="right",
    attributes={"direction": "RIGHT"},
    free=[0],
)
_add(
    "Pow",
    (*FLOATS, "int64", "int32"),
    lambda x, rows=5, columns=19, power=None, kind=None: [
        x(rows, columns),
        x.choice(range(4), columns) if power is None else np.array(power, kind or x.dtype),
    ],
    name="negative_base",
    options={"power": [0, 1, 2, 3, 5, -1, -2, 0.5], "kind": ["int64"]},
    free=[0],
    overflows=True,
)
_add(
    "Max Min Sum Mean",
    FLOATS,
    lambda x, rows=5, columns=7, count=3: [
        x(*[(rows, 1), (columns,), (rows, columns)][i % 3]) for i in range(count)
    ],
    name="several",
    options={"count": [1, 4, 17]},
    sums=True,
    volume=10_000,
)
_add(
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
        "lead": _RANKS[1:],
    },
    free=[1, 2],
    exact=True,
)
_add(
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
_add(
    "Clip",
    NUMBERS,
    lambda x, rows=5, columns=19, low=1, high=3: [
        x(rows, columns, scale=3),
        _ints(low, x.dtype),
        _ints(high, x.dtype),
    ],
    options={"low": [None, 0, -1.5, 4], "high": [None, 0, 6]},
    data=1,
    exact=True,
)
_add(
    "Clip",
    NUMBERS,
    lambda x, rows=5, columns=19, side=0: [
        x(rows, columns, scale=3),
        *[None, x()][side:],
    ],
    name="one_bound",
    options={"side": [1]},
    exact=True,
    special=Special.OPEN,
)

# Reductions, and other operators along an axis.

_AXES = [[0], [2], [-1], [-3], [0, 1], [2, 1], [-1, 0], [0, 1, 2], None]


def _reduce(operators: str, dtypes: Sequence[str], values: Any = None, **fields: Any) -> None:
    def source(x: RandomArrays) -> Any:
        return functools.partial(values, x) if values else x

    _add(
        operators,
        dtypes,
        lambda x, outer=4, terms=4, inner=4, axes=(1,), lead=(): [
            source(x)(*lead, outer, terms, inner),
            _ints(axes),
        ],
        options={"axes": _AXES, "keepdims": [0], "lead": [(2, 3), (2, 1, 2, 2, 2)]},
        data=1,
        **fields,
    )
    _add(
        operators,
        dtypes,
        lambda x, rows=5, terms=19, axes=(-1,): [source(x)(rows, terms), _ints(axes)],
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


_SUMS: dict[str, Any] = {"sums": True, "special": Special.SUMMED, "scale": 1}
_reduce("ReduceSum ReduceL1 ReduceSumSquare", WIDE, overflows=True, **_SUMS)
_reduce("ReduceMean ReduceL2", FLOATS, **_SUMS)
_reduce("ReduceLogSumExp", FLOATS, sums=True, special=Special.NAN_ONLY)
_reduce("ReduceLogSum", FLOATS, lambda x, *shape: x(*shape, positive=True), free=[], **_SUMS)
_reduce("ReduceProd", WIDE, _factors, overflows=True, special=Special.SUMMED)
_reduce("ReduceMax ReduceMin", (*WIDE, "int8", "uint8", "bool"), exact=True)


def _along_axis(
    operators: str,
    dtypes: Sequence[str],
    rest: Callable[[int], list[Any]] = lambda terms: [],
    options: Any = None,
    **fields: Any,
) -> None:
    _add(
        operators,
        dtypes,
        lambda x, outer=4, terms=4, inner=4, lead=(): [x(*lead, outer, terms, inner), *rest(terms)],
        attributes={"axis": 1},
        options={"axis": [0, 2, -1, -2, -3, None], "lead": _RANKS[1:2], **(options or {})},
        data=1,
        **fields,
    )
    _add(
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
_along_axis("LpNormalization", FLOATS, options={"p": [1]}, special=Special.NAN_ONLY)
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
    lambda terms: [_ints([min(terms, 3 + terms // 30)])],
    {"largest": [0]},
    results=[None, "int64"],
    special=Special.OPEN,
    exact=True,
)
_add(
    "TopK",
    NUMBERS,
    lambda x, rows=5, terms=19, k=2: [x(rows, terms), _ints([k])],
    name="smallest",
    attributes={"largest": 0},
    options={"k": [1, 7, 19], "largest": [1]},
    data=1,
    results=[None, "int64"],
    special=Special.OPEN,
    volume=20_000,
)
_add(
    "CumSum",
    WIDE,
    lambda x, outer=4, terms=4, inner=4, along=1: [x(outer, terms, inner), _ints(along)],
    options={"along": [0, 2, -1, -2], "exclusive": [1], "reverse": [1]},
    data=1,
    overflows=True,
    **_SUMS,
)
_add(
    "CumSum",
    WIDE,
    lambda x, rows=5, terms=19: [x(rows, terms), _ints(-1, np.int32)],
    name="exclusive",
    attributes={"exclusive": 1},
    data=1,
    overflows=True,
    volume=20_000,
    **_SUMS,
)

# Matmuls.

_PRODUCTS: dict[str, Any] = {**_SUMS, "scale": 2, "overflows": True}
_add(
    "MatMul",
    WIDE,
    lambda x, rows=5, terms=7, columns=6: [x(rows, terms), x(terms, columns)],
    volume=261**3,
    **_PRODUCTS,
)
_add(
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
_add(
    "Gemm",
    FLOATS,
    lambda x, rows=6, terms=6, columns=6, transA=0, transB=0, bias="b": [  # noqa: N803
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
_add(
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

# Convolutions and pools.

_WINDOWS: dict[str, list[Any]] = {
    "strides": [[2, 2], [1, 2], [3, 1]],
    "dilations": [[2, 2], [1, 2]],
    "pads": [None, [0, 0, 1, 1], [1, 0, 0, 1], [2, 1, 0, 2], [0, 1, 0, 1]],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"],
}
_KERNELS = [(1, 1), (2, 2), (1, 3), (4, 1), (5, 5), (7, 7)]
_PADDED = {"pads": [1, 1, 1, 1]}
_FILTERS: dict[str, Any] = {"sums": True, "scale": 2, "special": Special.SPREADS, "volume": 19**5}
_add(
    "Conv",
    FLOATS,
    lambda x, batch=2, terms=3, filters=4, height=8, width=7, kernel=(3, 3), group=1, bias=True: [
        x(batch, terms * group, height, width),
        x(filters * group, terms, *kernel),
        x(filters * group) if bias else None,
    ],
    attributes={**_PADDED, "group": 1},
    options={**_WINDOWS, "kernel": _KERNELS, "group": [2, 3], "bias": [False]},
    **_FILTERS,
)
_add(
    "Conv",
    FLOATS,
    lambda x, batch=2, channels=5, height=8, width=7, kernel=(3, 3), multiplier=1, bias=True: [
        x(batch, channels, height, width),
        x(channels * multiplier, 1, *kernel),
        x(channels * multiplier) if bias else None,
    ],
    name="depthwise",
    attributes=_PADDED,
    derived=lambda image, *rest: {"group": image.shape[1]},
    options={**_WINDOWS, "kernel": _KERNELS[::2], "multiplier": [2, 3], "bias": [False]},
    **_FILTERS | {"longest": 1031, "volume": 19**4},
)
_add(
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
    **_FILTERS,
)
_add(
    "Conv",
    FLOATS,
    lambda x, batch=2, terms=3, filters=4, length=11, kernel=3, group=1: [
        x(batch, terms * group, length),
        x(filters * group, terms, kernel),
    ],
    name="one_axis",
    attributes={"pads": [2, 0], "group": 1},
    options={
        **{"strides": [[2]], "dilations": [[3]], "auto_pad": _WINDOWS["auto_pad"]},
        **{"kernel": [1, 4, 13], "group": [2]},
    },
    **_FILTERS | {"longest": 4099, "volume": 19**4},
)
_add(
    "ConvTranspose",
    FLOATS,
    lambda x, batch=2, terms=3, filters=3, height=4, width=5, kernel=(3, 3), group=1, bias=True: [
        x(batch, terms * group, height, width),
        x(terms * group, filters, *kernel),
        x(filters * group) if bias else None,
    ],
    attributes={"strides": [2, 2], "group": 1},
    options={
        **{"strides": [None, [3, 2]], "dilations": [[2, 1]], "output_padding": [[1, 0], [1, 1]]},
        **{"pads": [[1, 1, 1, 1], [0, 1, 2, 0]], "kernel": _KERNELS[:3]},
        **{"group": [2], "bias": [False]},
    },
    **_FILTERS | {"longest": 1031, "volume": 9**5},
)


def _image(
    x: RandomArrays, batch: int = 2, channels: int = 3, height: int = 8, width: int = 7
) -> Any:
    return [x(batch, channels, height, width)]


def _pool(operator: str, dtypes: Sequence[str], options: Any, **fields: Any) -> None:
    kernels = [[2, 2], [3, 2], [1, 3], [5, 5]]
    _add(
        operator,
        dtypes,
        _image,
        attributes={"kernel_shape": [3, 3], "strides": [2, 2], **_PADDED},
        options={**_WINDOWS, "strides": [None, [1, 2], [3, 3]], "kernel_shape": kernels, **options},
        **{"volume": 19**4} | fields,
    )


_pool("MaxPool", (*FLOATS, "int8", "uint8"), {"ceil_mode": [1]}, exact=True)
_pool("AveragePool", FLOATS, {"ceil_mode": [1], "count_include_pad": [1]}, **_SUMS)
_pool("LpPool", FLOATS, {"p": [1, 3]}, longest=1031, **_SUMS)
for _operator, _fields in (("GlobalAveragePool", _SUMS), ("GlobalMaxPool", {"exact": True})):
    _add(
        _operator,
        FLOATS,
        lambda x, batch=2, channels=3, terms=5, more=(3,): [x(batch, channels, terms, *more)],
        options={"more": [(), (1,), (2, 3)]},
        **_fields,
        volume=67**3,
    )
_add(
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
    _add(
        "Resize",
        FLOATS[:2] + (("uint8", "int32") if _mode == "nearest" else ()),
        # Powers of two keep the coordinates exact, so that no rounding moves a nearest pixel.
        lambda x, batch=2, channels=3, height=4, width=8, scales=(2, 2), by_size=False: [
            x(batch, channels, height, width),
            None,
            None if by_size else np.array([1, 1, *scales], np.float32),
            _ints([batch, channels, height * scales[0], width * scales[1]] if by_size else None),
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

# Normalisations.

_NORMS: dict[str, Any] = {"scale": 2, "special": Special.NAN_ONLY}
_EPSILONS = [0.25, 2.0**-9]
for _operator, _biases in (("LayerNormalization", [True, False]), ("RMSNormalization", [False])):
    _add(
        _operator,
        FLOATS,
        lambda x, batch=3, rows=6, terms=6, axis=-1, bias=_biases[0]: [
            x(batch, rows, terms),
            x(*(batch, rows, terms)[axis:]),
            x(*(batch, rows, terms)[axis:]) if bias else None,
        ],
        attributes={"axis": -1},
        options={"axis": [0, 1, 2, -2], "epsilon": _EPSILONS, "bias": _biases[1:]},
        **_NORMS,
    )
for _operator in ("InstanceNormalization", "BatchNormalization"):
    _add(
        _operator,
        FLOATS,
        lambda x, batch=4, channels=4, terms=4, more=(4,), count=2 + 2 * (_operator[0] == "B"): [
            x(batch, channels, terms, *more),
            *(x(channels, positive=index == 3) for index in range(count)),
        ],
        options={"more": [(), (2, 3)], "epsilon": _EPSILONS, "count": []},
        free=[0, 2],
        volume=41**3,
        **_NORMS,
    )
_add(
    "GroupNormalization",
    FLOATS,
    lambda x, batch=2, channels=2, terms=5, num_groups=3: [
        x(batch, channels * num_groups, terms, 3),
        *(x(channels * num_groups) for _ in range(2)),
    ],
    attributes={"num_groups": 3},
    options={"num_groups": [1, 2], "epsilon": _EPSILONS},
    free=[0, 2],
    longest=4099,
    volume=35**3,
    **_NORMS,
)

# Operators that move elements.


def _move(operators: str, operands: Callable[..., Any], **fields: Any) -> None:
    _add(operators, MOVED, operands, **{"data": 1, "exact": True} | fields)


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
    lambda x, batch=7, rows=7, columns=7, cut=([1], [_HIGHEST], [1], [1]), kind="int64": [
        x(batch, rows, columns),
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
            *[([1], [6], [1], [2**32 + 1]), ([1, 2], [4, 7], [2, 0], [1, 2]), ([1, 2], [4, 7])],
            ([1, 6, 0], [6, 1, 7], None, [2, -2, 3]),
        ],
        "kind": [],
    },
)
_move(
    "Concat",
    lambda x, outer=4, length=4, inner=4, axis=1, extra=(0, 1): [
        x(*[size + more * (i == axis % 3) for i, size in enumerate((outer, length, inner))])
        for more in extra
    ],
    attributes={"axis": 1},
    options={"axis": [0, 2, -1, -2], "extra": [(0,), (0, 0), (1, 0), (1, -4, 0), (0, -3, 1) * 7]},
    data=None,
    volume=67**3,
)
_move(
    "Split",
    lambda x, outer=4, length=4, inner=4, axis=1, first=(1, 2): [
        x(*[size + 3 * (i == axis % 3) for i, size in enumerate((outer, length, inner))]),
        _ints(first and [*first, (outer, length, inner)[axis] + 3 - sum(first)]),
    ],
    attributes={"axis": 1},
    derived=lambda x, sizes: {"num_outputs": 3} if sizes is None else {},
    options={"axis": [0, 2, -1], "first": [(2, 1), (4, 2), (0, 3), None]},
    results=[None] * 3,
)
_move(
    "Expand",
    lambda x, batch=3, rows=4, columns=5, ones=(1,), shape=None: [
        x(*[1 if i in ones else size for i, size in enumerate((batch, rows, columns))]),
        _ints((batch, rows, columns) if shape is None else shape),
    ],
    options={"ones": [(0,), (2,), (0, 2), (0, 1, 2), ()], "shape": [[4, 1], [2, 1, 4, 1], [1]]},
)
_move(
    "Tile",
    lambda x, batch=3, rows=3, columns=3, repeats=(1, 2, 1): [
        x(batch, rows, columns),
        _ints(repeats),
    ],
    options={"repeats": [[2, 1, 1], [1, 1, 2], [2, 3, 2], [1, 1, 1], [1, 0, 2]]},
)
_move(
    "Pad",
    lambda x, batch=4, rows=4, columns=4, amounts=([0, 1, 1, 0, 0, 1], None), value=None: [
        x(batch, rows, columns),
        _ints(amounts[0]),
        None if value is None else np.array(value).astype(x.dtype),
        _ints(amounts[1]),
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
    lambda x, rows=3, columns=4: [x(rows, columns), _ints([1, 0, 0, 2]), x()],
    name="value",
    free=[0, 2],
    longest=259,
    volume=1000,
)
_move(
    "Trilu",
    lambda x, batch=2, rows=5, columns=6, k=1: [x(batch, rows, columns), _ints(k)],
    options={"upper": [0], "k": [None, 0, -2, 9, -9, 2**32]},
)
_move(
    "Reshape",
    lambda x, batch=2, rows=3, columns=4, shape=(0, -1): [x(batch, rows, columns), _ints(shape)],
    options={"shape": [[-1], [4, 6], [6, 4], [-1, 0, 2], [0, 0, 2, 1, 2]]},
)
_move("Flatten", _image, options={"axis": [0, 2, 4, -1]}, longest=1031, volume=10_000)
for _operator in ("Squeeze", "Unsqueeze"):
    _move(
        _operator,
        lambda x, rows=3, columns=4, axes=(0,): [x(1, rows, 1, columns), _ints(axes)],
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
    lambda x, outer=4, rows=4, inner=4, count=6, axis=1, lead=(), kind="int64": [
        x(outer, rows, inner),
        x.indices((outer, rows, inner)[axis], *lead, count).astype(kind),
    ],
    attributes={"axis": 1},
    options={"axis": [0, 2, -1, -3], "lead": [(2,), (2, 1, 3)], "kind": ["int32"]},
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
    lambda x, outer=4, rows=4, inner=4, axis=1, less=0, kind="int64": [
        x(outer, rows, inner),
        x.indices((outer, rows, inner)[axis], outer - less, rows, inner - less).astype(kind),
    ],
    attributes={"axis": 1},
    options={"axis": [0, 2, -1], "less": [1], "kind": ["int32"]},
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
        "volume": 19**3,
    }
    _OTHERS = {"reduction": ["mul", "min"] if _reduction == "max" else []}
    _add(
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
    _add(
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
_add(
    "OneHot",
    MOVED[:-1],
    lambda x, rows=3, columns=4, depth=5: [x.indices(depth + 2, rows, columns), _ints(depth), x(2)],
    options={"axis": [0, 1, -2]},
    data=1,
    free=[2],
    special=Special.OPEN,
    longest=4099,
    volume=41**3,
)
_add(
    "NonZero",
    MOVED,
    lambda x, rows=5, columns=7, lead=(): [x(*lead, rows, columns) * x.flags(rows, columns)],
    options={"lead": _RANKS[:2]},
    results=["int64"],
    volume=20_000,
)
_add(
    "Range",
    ("int64", "float32", "int32"),
    lambda x, count=7, start=2, delta=3, short=1: [
        _ints(each, x.dtype) for each in (start, start + count * delta - short, delta)
    ],
    options={"start": [-9, 2**31 - 5, 2**55 + 1], "delta": [-2, 1, 2**33], "short": [0]},
    free=[],
    volume=10_000,
)

# Quantisation.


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
        _add(
            "QuantizeLinear",
            ["float32"],
            # Multiples of half a step, so that many are ties.
            lambda x, outer=4, rows=4, inner=4, axis=1, zero=_zero, per=_per: [
                np.round(x(outer, rows, inner, scale=128)) / np.float32(32),
                *_quantisation(x, (outer, rows, inner), axis, per, zero),
            ],
            options={"axis": [0, -1], "zero": [None] * (_zero == "uint8"), "per": []},
            results=[_zero],
            **_QUANTISED | {"name": f"{_QUANTISED['name']}_{_zero}"},
        )
    _add(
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
_add(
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
_add(
    "ConvInteger",
    _BYTES,
    lambda x, batch=2, terms=3, filters=4, height=6, width=5, group=1, zeros="ab": [
        x.quantised(batch, terms * group, height, width),
        x.quantised(filters * group, terms, 3, 3),
        *(x.quantised() // 4 if letter in zeros else None for letter in "ab"),
    ],
    attributes={**_PADDED, "group": 1},
    options={**_WINDOWS, "group": [2], "zeros": ["", "a", "b"]},
    free=[0],
    results=["int32"],
    longest=1031,
    volume=9**5,
)
_add(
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
_add(
    "QLinearConv",
    _BYTES,
    lambda x, batch=2, terms=3, filters=4, height=6, width=5, group=1, each=False: [
        *_operand(x, batch, terms * group, height, width),
        *_operand(x.of("int8"), filters * group, terms, 3, 3, each=(filters * group,) * each),
        np.array(0.1 * terms**0.75, np.float32),
        x(),
        x.of("int32")(filters * group) * 999,
    ],
    attributes={**_PADDED, "group": 1},
    options={**_WINDOWS, "group": [2], "each": [True]},
    free=[0],
    excuse=_one_step,
    longest=1031,
    volume=9**5,
)
_add(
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
    **_FILTERS | {"longest": 1031, "volume": 35**3},
)

# Layers of sequence models.

for _operator, _gates, _states in (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)):
    _add(
        _operator,
        FLOATS[:2],
        lambda x, steps=4, batch=3, width=5, hidden=3, direction="", given="bh", cell=(_gates, _states): [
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
            **{"direction": ["reverse", "bidirectional"], "given": ["", "b", "bhl"], "cell": []},
            "linear_before_reset": [1] * (_operator == "GRU"),
        },
        free=[],
        results=[None] * (1 + _states),
        scale=2,
        longest=259,
        volume=17**4,
    )
_add(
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
    **_FILTERS | {"longest": 1031, "volume": 17**5},
)
_add(
    "RotaryEmbedding",
    FLOATS[:2],
    lambda x, batch=2, heads=3, tokens=4, half=4: [
        x(batch, heads, tokens, 2 * half),
        *(x(tokens + 5, half) for _ in range(2)),
        x.indices(tokens + 5, batch, tokens) % (tokens + 5),
    ],
    options={"interleaved": [1]},
    free=[0],
    **_FILTERS | {"longest": 4099, "volume": 17**4},
)
_add(
    "com.microsoft.FastGelu com.microsoft.BiasGelu",
    FLOATS[:2],
    lambda x, batch=2, rows=5, columns=5: [x(batch, rows, columns), x(columns)],
    scale=1,
    special=Special.NAN_ONLY,
    volume=41**3,
)
_add(
    "com.microsoft.SkipLayerNormalization",
    FLOATS[:2],
    lambda x, batch=2, rows=6, terms=6, bias=True: [
        *(x(batch, rows, terms) for _ in range(2)),
        *(x(terms) for _ in range(2)),
        x(terms) if bias else None,
    ],
    attributes={"epsilon": 2.0**-17},
    options={"epsilon": _EPSILONS, "bias": [False]},
    volume=41**3,
    **_NORMS,
)
