"""Exact NumPy forms of the operators that shape arithmetic and constant folding use.

Results may be views of the operands, or broadcast, so they are for reading only. `Shape` and
`Size` look at nothing but their operand's shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore_providers._errors import InvalidArgument, OutOfMemory
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node

_Function = Callable[..., Any]

# These only move elements, and so serve every element type.
_MOVES: dict[str, _Function] = {}
# These compute, and serve the types that NumPy itself has.
_COMPUTES: dict[str, _Function] = {}
_ORDINARY = frozenset(
    ElementType.of(name)
    for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
)


def can_evaluate(node: Node) -> bool:
    """Whether `evaluate` knows this operator, for these types."""
    types = [value.element_type for value in (*node.reads, *node.writes)]
    if node.domain or None in types:
        return False
    return node.op_type in _MOVES or (node.op_type in _COMPUTES and _ORDINARY.issuperset(types))


def evaluate(node: Node, inputs: Sequence[Array | None]) -> Sequence[Array]:
    """Compute all of a node's outputs, or raise `InvalidArgument`."""
    function = _MOVES.get(node.op_type) or _COMPUTES[node.op_type]
    result = _call(function, node, inputs)
    return [np.asarray(array) for array in (result if isinstance(result, list) else [result])]


def result_size(node: Node, inputs: Sequence[Array | None]) -> int:
    """Bound the number of elements that `evaluate` would return, without making them."""
    return int(_call(_result_size, node, inputs))


def _concatenate(parts: Sequence[Array], axis: int) -> Array:
    """Join arrays. One with no length along `axis` is a placeholder, which may have any sizes."""
    axis = _axis(axis, parts[0].ndim)
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ValueError("the inputs must have one rank")
    return np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)


def _call(function: _Function, node: Node, inputs: Sequence[Array | None]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(node, *inputs)
    except (ValueError, IndexError, TypeError, ArithmeticError, MemoryError) as error:
        shapes = ", ".join("none" if x is None else str(list(x.shape)) for x in inputs)
        kind = OutOfMemory if isinstance(error, MemoryError) else InvalidArgument
        raise kind(f"{node} failed on inputs of shape {shapes}: {error}") from None


def _result_size(node: Node, *inputs: Any) -> int:
    match node.op_type:
        case "Shape" | "Size":
            return max(1, int(inputs[0].ndim))
        case "Expand" | "ConstantOfShape":
            return int(_MOVES[node.op_type](node, *inputs).size)
        case "Range":
            return _range_length(*inputs)
        case "Tile":
            return int(inputs[0].size) * math.prod(_integers(inputs[1]))
        case "Gather":
            axis = _axis(node.attributes["axis"], inputs[0].ndim)
            rest = inputs[0].shape[:axis] + inputs[0].shape[axis + 1 :]
            return math.prod(rest) * int(inputs[1].size)
        case "Concat":
            return sum(x.size for x in inputs)
        case op_type if op_type in _REDUCTIONS:
            return math.prod(max(size, 1) for size in inputs[0].shape)
        case op_type if op_type in _BROADCASTS:
            return math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
    return int(inputs[0].size)


def _defines(table: dict[str, _Function], op_type: str) -> Callable[[_Function], _Function]:
    return lambda function: table.setdefault(op_type, function)


def _integers(array: Array) -> list[int]:
    # Exporters give a scalar or a single row where ONNX wants a list, and runtimes accept it.
    if sum(size != 1 for size in array.shape) > 1:
        raise ValueError(f"a list of integers was expected, not a tensor of rank {array.ndim}")
    return [int(item) for item in array.ravel().tolist()]


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


_MOVES["Identity"] = lambda node, x: x
_MOVES["Size"] = lambda node, x: np.int64(x.size)
_MOVES["Concat"] = lambda node, *xs: _concatenate(xs, node.attributes["axis"])
_MOVES["Unsqueeze"] = lambda node, x, axes: np.expand_dims(x, tuple(_integers(axes)))
_MOVES["Transpose"] = lambda node, x: x.transpose(node.attributes.get("perm"))
_MOVES["Where"] = lambda node, condition, x, y: np.where(condition, x, y)


@_defines(_MOVES, "Shape")
def _shape(node: Node, x: Array) -> Array:
    return np.array(x.shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)


@_defines(_MOVES, "Gather")
def _gather(node: Node, x: Array, indices: Array) -> Array:
    axis = _axis(node.attributes["axis"], x.ndim)
    size = x.shape[axis]
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for axis {axis}, of size {size}")
    return np.asarray(x.take(indices, axis), x.dtype)


@_defines(_MOVES, "Slice")
def _slice(
    node: Node,
    x: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    chosen = range(starts.size) if axes is None else [_axis(a, x.ndim) for a in _integers(axes)]
    strides = [1] * starts.size if steps is None else _integers(steps)
    if not starts.size == ends.size == len(strides) == len(chosen) == len(set(chosen)):
        raise ValueError("starts, ends, axes and steps must have one entry for each distinct axis")
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        chosen, _integers(starts), _integers(ends), strides, strict=True
    ):
        # Going backwards from before the first element, ONNX starts at it; Python gives nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@_defines(_MOVES, "Reshape")
def _reshape(node: Node, x: Array, shape: Array) -> Array:
    sizes = _integers(shape)
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a size below -1")
    if not node.attributes.get("allowzero"):
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"the shape {sizes} copies an axis that the input lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@_defines(_MOVES, "Squeeze")
def _squeeze(node: Node, x: Array, axes: Array | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    return x.squeeze(tuple({_axis(axis, x.ndim) for axis in _integers(axes)}))


@_defines(_MOVES, "Flatten")
def _flatten(node: Node, x: Array) -> Array:
    axis = node.attributes["axis"]
    if axis != x.ndim:
        axis = _axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@_defines(_MOVES, "Expand")
def _expand(node: Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(_integers(shape))))


@_defines(_MOVES, "ConstantOfShape")
def _constant_of_shape(node: Node, shape: Array) -> Array:
    value = node.attributes.get("value")
    fill = np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    return np.broadcast_to(fill, _integers(shape))


@_defines(_MOVES, "Tile")
def _tile(node: Node, x: Array, repeats: Array) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"there are {repeats.size} repeats for {x.ndim} axes")
    return np.tile(x, _integers(repeats))


@_defines(_MOVES, "Split")
def _split(node: Node, x: Array, split: Array | None = None) -> list[Array]:
    axis, count = _axis(node.attributes["axis"], x.ndim), len(node.outputs)
    size = x.shape[axis]
    if split is None:
        count = node.attributes.get("num_outputs", count)
        if not len(node.outputs) <= count <= max(size + 1, len(node.outputs)):
            raise ValueError(f"a size of {size} cannot be split in {count}")
        part = -(-size // count)
        sizes = [part] * (count - 1) + [size - part * (count - 1)]
    else:
        sizes = _integers(split)
    if len(sizes) < len(node.outputs) or min(sizes) < 0 or sum(sizes) != size:
        raise ValueError(f"a size of {size} cannot be split as {sizes}, for {count} outputs")
    return list(np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis))[: len(node.outputs)]


@_defines(_COMPUTES, "Trilu")
def _trilu(node: Node, x: Array, k: Array | None = None) -> Array:
    if x.ndim < 2:
        raise ValueError("the input must have at least two axes")
    if not x.size:
        return x
    diagonal = 0 if k is None else min(max(k.item(), -x.shape[-2]), x.shape[-1])
    return np.triu(x, diagonal) if node.attributes["upper"] else np.tril(x, diagonal)


_COMPUTES["Cast"] = lambda node, x: x.astype(ElementType(node.attributes["to"]).dtype, copy=False)
_COMPUTES["CastLike"] = lambda node, x, like: x.astype(like.dtype, copy=False)


def _range_length(start: Array, limit: Array, delta: Array) -> int:
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("delta is 0")
    return max(
        0,
        math.ceil((last - first) / step) if start.dtype.kind == "f" else -((first - last) // step),
    )


@_defines(_COMPUTES, "Range")
def _range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    length = _range_length(start, limit, delta)
    if length > np.iinfo(np.int64).max // 8:
        raise MemoryError(f"the range has {length} elements")
    steps = np.arange(length, dtype=np.float64 if start.dtype.kind == "f" else np.int64)
    return np.asarray(start.item() + steps * delta.item()).astype(start.dtype, copy=False)


def _check_divisor(b: Array) -> None:
    if b.dtype.kind != "f" and not b.all():
        raise ZeroDivisionError("integer division by zero")


@_defines(_COMPUTES, "Div")
def _divide(node: Node, a: Array, b: Array) -> Any:
    _check_divisor(b)
    # ONNX rounds an integer quotient towards zero; NumPy rounds it down.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@_defines(_COMPUTES, "Mod")
def _modulo(node: Node, a: Array, b: Array) -> Any:
    _check_divisor(b)
    return np.fmod(a, b) if node.attributes["fmod"] else np.mod(a, b)


@_defines(_COMPUTES, "Pow")
def _power(node: Node, x: Array, y: Array) -> Any:
    if "f" in (x.dtype.kind, y.dtype.kind):
        return np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    exponent = np.where(y < 0, y & 1, y).astype(np.uint64)
    result = np.power(x.astype(np.uint64), exponent).astype(x.dtype)
    return np.where((y < 0) & (np.abs(x) != 1), x.dtype.type(0), result)


@_defines(_COMPUTES, "Clip")
def _clip(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


def _reduce(ufunc: np.ufunc, node: Node, x: Array, axes: Array | None = None) -> Any:
    given = [] if axes is None else _integers(axes)
    chosen = tuple({_axis(axis, x.ndim or 1) for axis in given})[: x.ndim]  # A scalar takes 0.
    if not chosen and node.attributes["noop_with_empty_axes"]:
        return x
    initial: Any = ufunc.identity
    if initial is None:
        ends: tuple[Any, Any] = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        initial = ends[ufunc is np.minimum]
    wide = np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype
    keepdims = bool(node.attributes["keepdims"])
    return ufunc.reduce(x, chosen or None, wide, keepdims=keepdims, initial=initial).astype(x.dtype)


def _apply(ufunc: np.ufunc, node: Node, *operands: Array) -> Any:
    return ufunc(*operands) if ufunc.nin == 1 else functools.reduce(ufunc, operands)


def _in_float64(ufunc: np.ufunc, node: Node, x: Array) -> Any:
    """Round once, so that the result does not depend on which of NumPy's kernels this CPU gets."""
    return ufunc(x, dtype=np.float64).astype(x.dtype)


_TRANSCENDENTALS = {"Cos": np.cos, "Exp": np.exp, "Log": np.log, "Sin": np.sin, "Tanh": np.tanh}
_REDUCTIONS: dict[str, np.ufunc] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
    "ReduceProd": np.multiply,
    "ReduceSum": np.add,
}
_ELEMENTWISE: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}
_BROADCASTS = {*_ELEMENTWISE, "Div", "Mod", "Pow", "Where"}
_COMPUTES.update({name: functools.partial(_reduce, f) for name, f in _REDUCTIONS.items()})
_COMPUTES.update({name: functools.partial(_apply, f) for name, f in _ELEMENTWISE.items()})
_COMPUTES.update({name: functools.partial(_in_float64, f) for name, f in _TRANSCENDENTALS.items()})
