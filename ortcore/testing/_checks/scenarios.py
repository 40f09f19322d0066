"""For each operator that the oracle has, the operands that kernels most often get wrong.

Sizes are odd, and lie on both sides of vector widths and of common tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._compare import is_float
from ortcore_providers import Array, ElementType


@dataclass(frozen=True, slots=True)
class Scenario:
    """One node, and the operands of several runs, which have the same ranks."""

    name: str
    operands: Sequence[Sequence[Array]]
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: Sequence[Any] = ()
    """Operands that follow the others, and that are always initializers."""
    result: Any = None
    """The outputs' type, if it is not that of the numbers."""
    outputs: int = 1
    scale: float = 0.25
    """As in `Run`."""


Pairs = Sequence[tuple[tuple[int, ...], tuple[int, ...]]]
Maker = Callable[[RandomArrays], Iterator[Scenario]]
MAKERS: dict[str, tuple[Sequence[str], Maker]] = {}
"""By operator: the types to try, and its scenarios. Types after the first get one scenario."""

FLOATS = ("float32", "float16", "bfloat16", "float64")
SIGNED = (*FLOATS, "int32", "int64", "int8")
NUMBERS = (*SIGNED, "uint8")
WIDE = (*FLOATS, "int32", "int64")
MOVED = ("float32", "float16", "int64", "uint8", "bool")

_LENGTHS = [(3, 37), (1, 1), (2, 7), (1, 1025), (67, 129), (5, 16)]
_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0, 1e30, -1e30]
_BROADCASTS: dict[str, Pairs] = {
    "broadcast": [((3, 5), (1, 5)), ((5, 5), (5, 1)), ((5, 5), (1, 5)), ((7, 1), (1, 19))],
    "broadcast_ranks": [((2, 3, 17), (17,)), ((4, 4, 4), (4,)), ((2, 3, 5), (1,))],
    "broadcast_both": [((3, 1, 5), (2, 1, 4, 1)), ((1, 3, 3), (3, 3, 1, 3))],
    "broadcast_channels": [((2, 3, 5, 7), (3, 1, 1)), ((1, 4, 4, 4), (4, 1, 1))],
    "scalar_second": [((3, 11), ())],
    "scalar_first": [((), (3, 11))],
    "scalars": [((), ())],
    "empty": [((0, 3), (1, 3)), ((2, 3), (2, 3)), ((2, 0), (2, 1))],
}


def scenarios(operators: str, dtypes: Sequence[str], **options: Any) -> Callable[[Any], Any]:
    def register(maker: Any) -> Any:
        for operator in operators.split():
            MAKERS[operator] = dtypes, functools.partial(maker, **options)
        return maker

    return register


@scenarios("Ceil Floor Round Exp Tanh Sigmoid Erf Softplus", FLOATS)
@scenarios("Abs Neg Relu", SIGNED)
@scenarios("Log Sqrt Reciprocal", FLOATS, positive=True)
@scenarios("Sin Cos HardSwish", FLOATS, special=False)
@scenarios("Sign", SIGNED, special=False)
@scenarios("IsNaN IsInf", FLOATS, result=bool)
@scenarios("Not", ["bool"], special=False)
@scenarios("Gelu", FLOATS, special=False, variant={"approximate": "tanh"})
@scenarios("LeakyRelu Elu", FLOATS, variant={"alpha": 0.375})
@scenarios("HardSigmoid", FLOATS, special=False, variant={"alpha": 0.375, "beta": 0.25})
def _unary(
    x: RandomArrays,
    positive: bool = False,
    special: bool = True,
    variant: Any = None,
    result: Any = None,
) -> Iterator[Scenario]:
    make = functools.partial(Scenario, result=result)
    yield make("odd_sizes", [[x(*shape, scale=2, positive=positive)] for shape in _LENGTHS])
    yield make("scalar", [[x(positive=positive)]])
    yield make("empty", [[x(*shape, positive=positive)] for shape in [(0, 3), (2, 3), (3, 0)]])
    yield make("large", [[x(257, 515, positive=positive)]])
    if variant:
        yield make("attributes", [[x(3, 37, scale=2)]], variant)
    if special:
        yield make("nan_and_infinity", [[np.array(_SPECIAL * 3, x.dtype)]])


@scenarios("Add Mul Max Min", NUMBERS)
@scenarios("Sub", SIGNED)
@scenarios("Sum", FLOATS)
@scenarios("Div", NUMBERS, positive=1)
@scenarios("Pow", FLOATS, positive=0)
@scenarios("Equal Less Greater LessOrEqual GreaterOrEqual", NUMBERS, result=bool)
@scenarios("And Or Xor", ["bool"])
def _binary(x: RandomArrays, positive: int | None = None, result: Any = None) -> Iterator[Scenario]:
    def operands(*shapes: Sequence[int]) -> list[Array]:
        arrays = [x(*shape, positive=index == positive) for index, shape in enumerate(shapes)]
        # Comparisons need ties.
        return [np.asarray(np.round(a)).astype(x.dtype) for a in arrays] if result else arrays

    make = functools.partial(Scenario, result=result)
    mixed = [(shape, shape) for shape in _LENGTHS] + [((3, 37), (1, 37)), ((3, 37), (3, 1))]
    yield make("odd_sizes", [operands(*pair) for pair in mixed])
    for name, pairs in _BROADCASTS.items():
        yield make(name, [operands(*pair) for pair in pairs])
    yield make("large", [operands((257, 515), (515,))])
    if is_float(x.dtype) and positive != 0:
        a, b = np.meshgrid(*[np.array(_SPECIAL[:-2], x.dtype)] * 2)
        yield make("nan_and_infinity", [[a, b]])


@scenarios("Where", MOVED[:-1])
def _where(x: RandomArrays) -> Iterator[Scenario]:
    yield Scenario("odd_sizes", [[x.flags(*s), x(*s), x(*s)] for s in _LENGTHS])
    yield Scenario(
        "broadcast", [[x.flags(3, 1, 5), x(4, 1), x()], [x.flags(1, 3, 3), x(3, 3), x()]]
    )
    yield Scenario("empty", [[x.flags(0, 3), x(3), x(1, 3)]])
    yield Scenario("nan_not_chosen", [[np.ones(9, bool), x(9), np.full(9, np.nan, x.dtype)]])


@scenarios("PRelu", FLOATS)
def _prelu(x: RandomArrays) -> Iterator[Scenario]:
    yield Scenario("channels", [[x(2, 3, 5, 7), x(3, 1, 1)], [x(1, 4, 4, 4), x(4, 1, 1)]])


@scenarios("Clip", SIGNED)
def _clip(x: RandomArrays) -> Iterator[Scenario]:
    bounds = [np.array(-1, x.dtype), np.array(2, x.dtype)]
    yield Scenario("odd_sizes", [[x(*shape, scale=2), *bounds] for shape in _LENGTHS])


@scenarios("Cast", [*MOVED, "int32", "float64"])
def _cast(x: RandomArrays) -> Iterator[Scenario]:
    for name in ("float16", "float32", "int32", "int64", "bool", "float64"):
        if name != x.dtype.name:
            operands = [[x(*shape, scale=9)] for shape in _LENGTHS[:3]]
            yield Scenario(f"to_{name}", operands, {"to": int(ElementType.of(name))}, result=name)


@scenarios("ReduceSum", WIDE, empty=True)
@scenarios("ReduceMax ReduceMin", WIDE)
@scenarios("ReduceMean ReduceL2", FLOATS)
def _reduce(x: RandomArrays, empty: bool = False) -> Iterator[Scenario]:
    shapes = [(3, 5, 37), (1, 1, 1), (4, 4, 4), (2, 67, 9)]
    choices = {"last": [-1], "first": [0], "middle": [1], "outer": [2, 0], "inner": [1, 2]}
    for index, (name, axes) in enumerate(choices.items()):
        keep = {"keepdims": index % 2}
        yield Scenario(f"{name}_axes", [[x(*shape)] for shape in shapes], keep, [axes], scale=4)
    yield Scenario("all_axes", [[x(*shape)] for shape in shapes], scale=8)
    yield Scenario("negative_numbers", [[-x(3, 37, positive=True)]], {}, [[1]])
    yield Scenario("long_rows", [[x(3, 4099)]], {}, [[1]], scale=32)
    yield Scenario("empty_result", [[x(0, 5)]], {}, [[1]])
    if empty:
        yield Scenario("empty_axis", [[x(3, 0)]], {}, [[1]])


@scenarios("ArgMax ArgMin", WIDE)
def _position(x: RandomArrays) -> Iterator[Scenario]:
    for axis, last in ((-1, 0), (1, 1), (0, 0)):
        tied = [[np.round(x(*shape)).astype(x.dtype)] for shape in [(3, 5, 37), (2, 67, 1)]]
        attributes = {"axis": axis, "select_last_index": last, "keepdims": last}
        yield Scenario(f"ties_axis_{axis % 3}", tied, attributes, result=np.int64)


@scenarios("CumSum", WIDE)
def _cumulative(x: RandomArrays) -> Iterator[Scenario]:
    for axis, flag in ((1, 0), (0, 1)):
        attributes = {"exclusive": flag, "reverse": flag}
        yield Scenario(f"axis_{axis}", [[x(3, 37)], [x(19, 1)]], attributes, [axis], scale=4)


@scenarios("Softmax", FLOATS, scale=0.01)
@scenarios("LogSoftmax", FLOATS, scale=1)
def _softmax(x: RandomArrays, scale: float) -> Iterator[Scenario]:
    make = functools.partial(Scenario, scale=scale)
    yield make("odd_sizes", [[x(*shape, scale=2)] for shape in _LENGTHS])
    for axis in (0, 1):
        yield make(f"axis_{axis}", [[x(3, 5, 7)], [x(4, 4, 4)]], {"axis": axis})
    yield make("large_numbers", [[x(3, 37) + 1000], [x(3, 37) - 1000]], scale=100 * scale)
    yield make("masked", [[np.where(np.tri(9, 21), x(9, 21), -np.inf).astype(x.dtype)]])
    yield make("empty", [[x(0, 5)]])


@scenarios("MatMul", WIDE)
def _matmul(x: RandomArrays) -> Iterator[Scenario]:
    sizes = [(7, 19, 13), (1, 1, 1), (1, 67, 33), (33, 3, 1), (16, 16, 16), (37, 131, 71)]
    groups: dict[str, Pairs] = {
        "odd_sizes": [((m, k), (k, n)) for m, k, n in sizes],
        "batches": [((3, 5, 7), (3, 7, 9)), ((1, 5, 7), (2, 7, 3)), ((2, 5, 7), (1, 7, 3))],
        "broadcast": [((2, 1, 5, 7), (3, 7, 4)), ((3, 3, 4, 4), (3, 4, 4))],
        "batch_by_matrix": [((2, 5, 35), (35, 67)), ((1, 1, 35), (35, 67))],
        "vector_first": [((7,), (2, 7, 5))],
        "vector_second": [((2, 5, 7), (7,))],
        "vectors": [((37,), (37,))],
        "empty": [((0, 5), (5, 3)), ((3, 5), (5, 0))],
        "empty_sum": [((3, 0), (0, 5))],
        "deep": [((13, 1031), (1031, 19))],
    }
    for name, pairs in groups.items():
        operands = [[x(*a), x(*b)] for a, b in pairs]
        yield Scenario(name, operands, scale=32 if name == "deep" else 4)


@scenarios("Gemm", FLOATS)
def _gemm(x: RandomArrays) -> Iterator[Scenario]:
    for first, second in np.ndindex(2, 2):
        operands = [
            [x(*(m, k)[:: 1 - 2 * first]), x(*(k, n)[:: 1 - 2 * second]), x(*bias)]
            for m, k, n, bias in [(7, 19, 13, (1, 13)), (5, 5, 5, (5, 1)), (2, 67, 33, (2, 33))]
        ]
        attributes = {"transA": first, "transB": second, "alpha": 0.5, "beta": 1.5}
        yield Scenario(f"transposed_{first}{second}", operands, attributes, scale=4)
    yield Scenario("no_bias", [[x(7, 19), x(19, 13)]], scale=4)
    yield Scenario("vector_bias", [[x(5, 19), x(5, 19), x(5)]], {"transB": 1}, scale=4)
    yield Scenario("empty_sum", [[x(3, 0), x(0, 5), x(5)]])


@scenarios("Conv", FLOATS)
def _conv(x: RandomArrays) -> Iterator[Scenario]:
    table: dict[str, tuple[int, tuple[int, ...], dict[str, Any]]] = {
        "padded": (3, (5, 3, 3, 3), {"pads": [1, 1, 1, 1]}),
        "pointwise": (19, (35, 19, 1, 1), {}),
        "many_channels": (32, (48, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
        "strided": (3, (7, 3, 3, 2), {"strides": [2, 3], "pads": [0, 1, 2, 0]}),
        "dilated": (2, (3, 2, 2, 3), {"dilations": [3, 2]}),
        "grouped": (6, (9, 2, 3, 3), {"group": 3}),
        "depthwise": (11, (11, 1, 3, 3), {"group": 11, "pads": [1, 1, 1, 1]}),
        "one_axis": (3, (5, 3, 4), {"pads": [2, 1]}),
        "three_axes": (2, (3, 2, 2, 3, 2), {}),
    }
    for name, (channels, w, attributes) in table.items():
        images = [(2, channels, 9, 11, 5), (1, channels, 14, 7, 3)]
        rest = [x(*w)] if name == "dilated" else [x(*w), x(w[0])]
        operands = [[x(*image[: len(w)]), *rest] for image in images]
        yield Scenario(name, operands, attributes, scale=2 * float(np.prod(w[1:])) ** 0.5)


@scenarios("MaxPool", FLOATS[:2], extra={"dilations": [2, 1]})
@scenarios("AveragePool", FLOATS[:2], extra={"count_include_pad": 1})
def _pool(x: RandomArrays, extra: dict[str, Any]) -> Iterator[Scenario]:
    images = [[x(2, 3, 9, 11) - x.dtype.type(2)], [x(1, 19, 7, 6)]]
    padded = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}
    yield Scenario("padded", images, padded)
    yield Scenario("uneven", images, {"kernel_shape": [2, 3], "pads": [0, 2, 1, 0]})
    yield Scenario(next(iter(extra)), images, padded | extra)
    yield Scenario("one_axis", [[x(2, 3, 37)]], {"kernel_shape": [4], "strides": [3]})


@scenarios("GlobalAveragePool", FLOATS)
def _global_pool(x: RandomArrays) -> Iterator[Scenario]:
    yield Scenario("odd_sizes", [[x(2, 3, 7, 5)], [x(1, 19, 1, 1)], [x(1, 2, 33, 35)]])


@scenarios("LayerNormalization", FLOATS)
def _layer_norm(x: RandomArrays) -> Iterator[Scenario]:
    make = functools.partial(Scenario, scale=2)
    yield make("odd_sizes", [[x(m, n), x(n), x(n)] for m, n in _LENGTHS if n > 1])
    yield make("two_axes", [[x(2, 3, 5), x(3, 5)]], {"axis": 1, "epsilon": 0.25})
    # Subtracting the square of the mean from the mean square loses every digit of this.
    yield make("far_from_zero", [[x(3, 67) + 1000, x(67), x(67)]], scale=200)
    yield make("empty", [[x(0, 5), x(5), x(5)]])


@scenarios("BatchNormalization", FLOATS, count=4)
@scenarios("InstanceNormalization", FLOATS, count=2)
def _channel_norm(x: RandomArrays, count: int) -> Iterator[Scenario]:
    shapes = [(2, 3, 5, 7), (1, 19, 3, 3), (4, 4, 4, 4)]
    operands = [[x(*s), *(x(s[1], positive=i == 3) for i in range(count))] for s in shapes]
    yield Scenario("odd_sizes", operands, {"epsilon": 0.125}, scale=2)


def _moves(operator: str, **table: tuple[Any, ...]) -> None:
    """Each entry is the shapes of the first operand, the attributes, then constant operands."""

    def maker(x: RandomArrays) -> Iterator[Scenario]:
        for name, (shapes, attributes, *constants) in table.items():
            outputs = len(constants[0]) if operator == "Split" else 1
            operands = [[x(*shape)] for shape in shapes]
            yield Scenario(name, operands, attributes, constants, outputs=outputs)

    scenarios(operator, MOVED)(maker)


_CUBES = [(3, 5, 7), (4, 4, 4), (2, 33, 19)]
_moves(
    "Transpose",
    rotated=(_CUBES, {"perm": [1, 2, 0]}),
    last_axes=(_CUBES, {"perm": [0, 2, 1]}),
    heads=([(2, 5, 3, 7), (1, 1, 4, 16)], {"perm": [0, 2, 1, 3]}),
    reversed=([(67, 129), (1, 9), (0, 3)], {}),
)
_moves(
    "Slice",
    stepped=(_CUBES, {}, [1, -3], [99, -1], [1, 2], [2, 1]),
    backwards=(_CUBES, {}, [-1], [-99], [-1], [-2]),
    empty=(_CUBES, {}, [2], [1], [1], [1]),
)
_moves("Split", uneven=([(3, 7, 5), (1, 7, 33)], {"axis": 1}, [2, 1, 4]))
_moves("Expand", both_ways=([(3, 1, 1), (1, 5, 1)], {}, [2, 1, 5, 7]))
_moves("Tile", every_axis=(_CUBES[:2], {}, [2, 1, 3]))
_moves("Trilu", upper=(_CUBES, {}, 1), lower=(_CUBES, {"upper": 0}, -1))
_moves("Reshape", inferred=(_CUBES, {}, [0, -1]))
_moves(
    "Pad",
    **{m: (_CUBES, {"mode": m}, [0, 2, 1, 1, 0, 3]) for m in ("constant", "reflect", "edge")},
)


@scenarios("Concat", MOVED)
def _concat(x: RandomArrays) -> Iterator[Scenario]:
    yield Scenario("last_axis", [[x(3, 5), x(3, 1), x(3, 19)], [x(1, 2)] * 3], {"axis": -1})
    yield Scenario("middle_axis", [[x(2, 3, 5), x(2, 4, 5)], [x(3, 3, 3)] * 2], {"axis": 1})
    yield Scenario("empty_part", [[x(0, 5), x(3, 5)], [x(2, 5), x(0, 5)]], {"axis": 0})


@scenarios("Gather", MOVED)
def _gather(x: RandomArrays) -> Iterator[Scenario]:
    yield Scenario("rows", [[x(11, 37), x.indices(11, 2, 5)], [x(3, 1), x.indices(3, 1, 9)]])
    yield Scenario("middle_axis", [[x(3, 5, 7), x.indices(5, 4).astype(np.int32)]], {"axis": 1})
    yield Scenario("scalar_index", [[x(3, 5, 7), x.indices(7)]], {"axis": -1})
    yield Scenario("no_indices", [[x(3, 5), x.indices(3, 0)]])
