"""Reductions, softmax and normalisations."""

from __future__ import annotations

import math
from collections.abc import Collection

from ortcore_cuda._kernels.launch import (
    BLOCK,
    C_TYPES,
    FLOATS,
    WARP,
    Launch,
    Shape,
    Step,
    Walk,
    planned,
)
from ortcore_providers import Axis, Call, Node, ReducedAxes, Tensor, strides_of

_BUSY_THREADS = 1 << 16  # About what a large GPU needs to hide the latency of memory.

# Combine, what each element x becomes, and what the total x of `count` elements becomes.
_REDUCTIONS = {
    "ReduceSum": ("Plus", "x", "x"),
    "ReduceMean": ("Plus", "x", "x / Value(count)"),
    "ReduceSumSquare": ("Plus", "x * x", "x"),
    "ReduceL1": ("Plus", "x < 0 ? -x : x", "x"),
    "ReduceL2": ("Plus", "x * x", "sqrtf(x)"),
    "ReduceLogSum": ("Plus", "x", "logf(x)"),
    "ReduceProd": ("Times", "x", "x"),
    "ReduceMax": ("Larger", "x", "x"),
    "ReduceMin": ("Smaller", "x", "x"),
}
_REDUCTIONS["GlobalAveragePool"] = _REDUCTIONS["ReduceMean"]
_REDUCTIONS["GlobalMaxPool"] = _REDUCTIONS["ReduceMax"]
_FLOATS_ONLY = ("ReduceMean", "ReduceL2", "ReduceLogSum", "GlobalAveragePool", "GlobalMaxPool")


def _lanes(rows: int, length: int, contiguous: bool = True) -> int:
    """How many threads share a row. Neighbouring threads should read neighbouring elements."""
    if length < 16 or (not contiguous and rows >= _BUSY_THREADS):
        return 1
    return BLOCK if length >= BLOCK and (length >= 2048 or rows * WARP < _BUSY_THREADS) else WARP


def _walk(shape: Shape, axes: Collection[int]) -> Walk:
    strides = strides_of(shape)
    return Walk.over([shape[axis] for axis in axes], [strides[axis] for axis in axes])


def _rows(shape: Shape, axis: int) -> tuple[Walk, int, int]:
    """Return the walk over the rows that lie along `axis`, and their length and stride."""
    others = [other for other in range(len(shape)) if other != axis]
    return _walk(shape, others), shape[axis], math.prod(shape[axis + 1 :])


def accumulator(x: Tensor) -> str:
    """Return the type in which to combine elements. A warp can exchange none below 32 bits."""
    if x.element_type in FLOATS:
        return "float"
    return "int" if x.dtype.itemsize < 4 else C_TYPES[x.element_type]


@planned("Softmax", "LogSoftmax")
def softmax(call: Call[Axis], x: Tensor) -> Step:
    rows, length, stride = _rows(x.shape, call.geometry)
    lanes, log = _lanes(rows.size, length, stride == 1), int(call.node.op_type == "LogSoftmax")
    kernel = f"Softmax<{C_TYPES[x.element_type]}, {lanes}, {log}, {rows.type}>"
    return Launch(call, "rows", kernel, 2, [length, stride, *rows.words], rows.size * lanes)


def _normalize(call: Call, x: Tensor, length: int, scale: Shape, bias: Shape) -> Step:
    rows, centred = x.size // length, int(call.node.op_type != "RMSNormalization")
    lanes = _lanes(rows, length)
    walk = Walk.over(x.shape, strides_of(scale, x.shape), strides_of(bias, x.shape))
    types = f"{C_TYPES[x.element_type]}, {C_TYPES[call.output.element_type]}"
    kernel = f"Normalize<{types}, {lanes}, {centred}, {walk.type}>"
    words = [rows, length, float(call.attributes["epsilon"]), *walk.words]
    launch = Launch(call, "rows", kernel, 4, words, rows * lanes)
    has_bias = call.node.input(2) is not None
    return lambda call, x, scale, *others: launch(
        call, x, scale, others[0] if has_bias else None, call.output
    )


def _mixed(node: Node) -> str | None:
    same = all(v is None or v.element_type is node.writes[0].element_type for v in node.inputs[1:])
    return None if same else "the scale and bias do not have the result's type"


@planned("LayerNormalization", "RMSNormalization", decline=_mixed)
def layer_norm(call: Call[Axis], x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Step:
    length = math.prod(x.shape[call.geometry :])
    return _normalize(call, x, length, scale.shape, (bias or scale).shape)


@planned("InstanceNormalization", "GroupNormalization", decline=_mixed)
def group_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Step:
    channels = x.shape[1:2] + (1,) * (len(x.shape) - 2)
    length = math.prod(x.shape[1:]) // call.attributes.get("num_groups", x.shape[1])
    return _normalize(call, x, length, channels, channels)


@planned(*_FLOATS_ONLY)
@planned(*[name for name in _REDUCTIONS if name not in _FLOATS_ONLY], dtypes=C_TYPES)
def reduce(call: Call[ReducedAxes], x: Tensor) -> Step:
    combine, mapped, finished = _REDUCTIONS[call.node.op_type]
    items = _walk(x.shape, call.geometry)
    rows = _walk(x.shape, [axis for axis in range(len(x.shape)) if axis not in call.geometry])
    lanes = _lanes(rows.size, items.size, len(x.shape) - 1 in call.geometry)
    highest, lowest = "infinity()", "-infinity()"
    if x.dtype.kind == "i":
        highest = str((1 << x.element_type.bits - 1) - 1)
        lowest = f"-{highest} - 1"
    elif x.dtype.kind in "ub":
        highest, lowest = f"({C_TYPES[x.element_type]})~0ull", "0"
    start = {"Plus": "0", "Times": "1", "Larger": lowest, "Smaller": highest}[combine]
    rule = (
        f"struct Rule {{ using Value = {accumulator(x)}; using Combine = {combine};\n"
        f"__device__ static Value start() {{ return {start}; }}\n"
        f"__device__ static Value map(Value x) {{ return {mapped}; }}\n"
        f"__device__ static Value finish(Value x, i64 count) {{ return {finished}; }} }};"
    )
    kernel = f"Reduce<{C_TYPES[x.element_type]}, Rule, {lanes}, {rows.type}, {items.type}>"
    words = [*rows.words, *items.words]
    return Launch(call, "rows", kernel, 2, words, rows.size * lanes, definitions=rule)


@planned("ArgMax", "ArgMin", dtypes=C_TYPES)
def arg_best(call: Call[Axis], x: Tensor) -> Step:
    rows, length, stride = _rows(x.shape, call.geometry)
    lanes = _lanes(rows.size, length, stride == 1)
    rule = f"{accumulator(x)}, {'Larger' if call.node.op_type == 'ArgMax' else 'Smaller'}"
    kernel = f"ArgBest<{C_TYPES[x.element_type]}, {rule}, {lanes}, {rows.type}>"
    words = [length, stride, call.attributes["select_last_index"], *rows.words]
    return Launch(call, "rows", kernel, 2, words, rows.size * lanes)


@planned("CumSum", dtypes=C_TYPES)
def cumulative_sum(call: Call[Axis], x: Tensor) -> Step:
    rows, length, stride = _rows(x.shape, call.geometry)
    kernel = f"CumSum<{C_TYPES[x.element_type]}, {accumulator(x)}, {rows.type}>"
    words = [length, stride, call.attributes["exclusive"], call.attributes["reverse"], *rows.words]
    return Launch(call, "rows", kernel, 2, words, rows.size)
