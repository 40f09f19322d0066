"""Operators in plain NumPy, written from ONNX's definitions and shared with no provider.

Each takes its attributes as keywords. Floats come in as float64, and are rounded at the very end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from ortcore.testing._checks.oracle_layers import LAYERS, along, log_softmax, sigmoid
from ortcore.testing._compare import is_float
from ortcore_providers import Array, ElementType

# Attributes are float32, and so are their defaults.
_LEAK, _SLOPE, _EPSILON = np.array([0.01, 0.2, 1e-5], np.float32).tolist()

_SELU = 1.67326319217681884765625, 1.05070102214813232421875


def compute(
    operator: str, operands: Sequence[Array | None], attributes: Mapping[str, Any]
) -> list[Array]:
    """Return all of an operator's outputs. Floats are computed in float64."""
    wide = [a.astype(np.float64) if a is not None and is_float(a.dtype) else a for a in operands]
    while wide[-1] is None:
        wide.pop()
    with np.errstate(all="ignore"):
        result = ORACLE[operator](*wide, **attributes)
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


def _erf(x: Array) -> Any:
    distinct = np.unique(x)
    return np.array([math.erf(each) for each in distinct])[np.searchsorted(distinct, x)]


def _variadic(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(ufunc, operands)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        x: Array, axes: Array | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        chosen = () if axes is None else tuple(axes)
        every = None if not noop_with_empty_axes else ()
        return function(x, axis=chosen or every, keepdims=bool(keepdims))

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def find(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))

    return find


def _gemm(
    a: Array, b: Array, c: Any = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Any:
    a, b = a.T if flags.get("transA") else a, b.T if flags.get("transB") else b
    return alpha * (a @ b) + (0 if c is None else beta * np.broadcast_to(c, (len(a), b.shape[1])))


def _mean_square(x: Array, first_axis: int) -> Any:
    return np.mean(x * x, tuple(range(first_axis % x.ndim, x.ndim)), keepdims=True)


def _standardise(x: Array, first_axis: int, epsilon: float) -> Any:
    centred = x - x.mean(tuple(range(first_axis % x.ndim, x.ndim)), keepdims=True)
    return centred / np.sqrt(_mean_square(centred, first_axis) + epsilon)


def _layer_norm(
    x: Array, scale: Array, bias: Array | None = None, axis: int = -1, epsilon: float = _EPSILON
) -> Any:
    return _standardise(x, axis, epsilon) * scale + (0 if bias is None else bias)


def _group_norm(
    x: Array, scale: Array, bias: Array, num_groups: int = 0, epsilon: float = _EPSILON
) -> Any:
    y = _standardise(x.reshape(len(x), num_groups or len(scale), -1), 2, epsilon)
    return y.reshape(x.shape) * along(scale, x) + along(bias, x)


def _batch_norm(x: Array, *parameters: Array, epsilon: float = _EPSILON) -> Any:
    scale, bias, mean, variance = (along(each, x) for each in parameters)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _slice(x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        index[i if axes is None else axes[i]] = slice(start, end, 1 if steps is None else steps[i])
    return x[tuple(index)]


def _pad(x: Array, pads: Array, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    amounts = np.zeros((x.ndim, 2), int)
    amounts[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    reflects_twice = mode == "reflect" and any(amounts.max(1) >= x.shape)
    if mode != "constant" and (amounts.min() < 0 or reflects_twice):
        raise ValueError("runtimes disagree on these pads")
    y = np.pad(x, amounts.clip(0), mode)  # type: ignore[call-overload]
    if mode == "constant" and value is not None:
        y[np.pad(np.zeros(x.shape, bool), amounts.clip(0), constant_values=True)] = value
    return y[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in amounts)]


def _top(x: Array, k: Array, axis: int = -1, largest: int = 1) -> Any:
    if k[0] > x.shape[axis]:
        raise ValueError("there are too few elements")
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    places = np.argsort(keys, axis, stable=True).take(np.arange(k[0]), axis)
    return [np.take_along_axis(x, places, axis), places]


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Any:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batches, *np.moveaxis(indices, -1, 0))]


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, reduction: str = "none") -> Any:
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    else:
        joins = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
        joins[reduction].at(y, index, updates)
    return y


def _one_hot(indices: Array, depth: Array, values: Array, axis: int = -1) -> Any:
    hot = np.where(indices < 0, indices + depth, indices)[..., None] == np.arange(depth.item())
    return np.moveaxis(values[hot.astype(int)], -1, axis)


def _depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        y = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(x: Array, blocksize: int) -> Any:
    (n, c, h, w), b = x.shape, blocksize
    y = x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4)
    return y.reshape(n, c * b**2, h // b, w // b)


def _split(x: Array, sizes: Array | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    if sizes is None:
        sizes = np.full(num_outputs, -(-x.shape[axis] // num_outputs))
    elif sizes.min() < 0 or sizes.sum() != x.shape[axis]:
        raise ValueError("the parts do not make up the axis")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _range(start: Array, limit: Array, delta: Array) -> Any:
    count = -((start.item() - limit.item()) // delta.item())
    return start + delta * np.arange(max(int(count), 0), dtype=start.dtype)


def _log_sum_exp(x: Array, axis: Any, keepdims: bool) -> Any:
    top = x.max(axis, keepdims=True)
    y = top + np.log(np.exp(x - top).sum(axis, keepdims=True))
    return y if keepdims else y.squeeze(axis)


def _cumulative_sum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Any:
    flip = functools.partial(np.flip, axis=int(axis)) if reverse else np.asarray
    sums = np.cumsum(flip(x), int(axis), x.dtype)
    if exclusive:
        sums = np.roll(sums, 1, int(axis))
        np.moveaxis(sums, int(axis), 0)[:1] = 0
    return flip(sums)


ORACLE: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **{name: getattr(np, name.lower()) for name in ("Abs", "Ceil", "Floor", "Sign", "Sqrt", "Exp")},
    **{name: getattr(np, name.lower()) for name in ("Log", "Sin", "Cos", "Tanh", "IsNaN", "Tan")},
    **{name: getattr(np, name.lower()) for name in ("Add", "Equal", "Less", "Greater", "Where")},
    **{
        name: getattr(np, name.lower()) for name in ("MatMul", "Reciprocal", "Tile", "Sinh", "Cosh")
    },
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{n}": getattr(np, f"bitwise_{n.lower()}") for n in ("And", "Or", "Xor", "Not")},
    "Neg": np.negative,
    "Round": np.rint,
    "IsInf": lambda x, detect_positive=1, detect_negative=1: (
        np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))
    ),
    "Erf": _erf,
    "Gelu": _gelu,
    "Identity": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Swish": lambda x, alpha=1: x * sigmoid(alpha * x),
    "LeakyRelu": lambda x, alpha=_LEAK: np.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda x, alpha=1: np.where(x > alpha, x, 0),
    "Elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
    "Celu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x / alpha), x),
    "Selu": lambda x, alpha=_SELU[0], gamma=_SELU[1]: gamma * ORACLE["Elu"](x, alpha),
    "Shrink": lambda x, bias=0, lambd=0.5: np.where(np.abs(x) > lambd, x - np.sign(x) * bias, 0),
    "HardSigmoid": lambda x, alpha=_SLOPE, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Clip": _clip,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: (np.fmod if fmod else np.mod)(a, b),
    "Pow": np.power,
    "BitShift": lambda a, b, direction: a << b if direction == "LEFT" else a >> b,
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Sum": _variadic(np.add),
    "Mean": lambda *operands: sum(operands) / len(operands),
    "ReduceSum": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceL1": _reduction(lambda x, **how: np.sum(np.abs(x), **how)),
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    "ReduceSumSquare": _reduction(lambda x, **how: np.sum(x * x, **how)),
    "ReduceLogSum": _reduction(lambda x, **how: np.log(np.sum(x, **how))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Hardmax": lambda x, axis=-1: (
        along(np.arange(x.shape[axis]), x, axis) == x.argmax(axis, keepdims=True)
    ),
    "TopK": _top,
    "CumSum": _cumulative_sum,
    "Softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "LogSoftmax": log_softmax,
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: np.einsum(equation, *operands),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=_EPSILON: (
        x / np.sqrt(_mean_square(x, axis) + epsilon) * scale
    ),
    "LpNormalization": lambda x, axis=-1, p=2: (
        x / np.maximum(np.linalg.norm(x, p, axis, keepdims=True), 1e-300)
    ),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: x[_element_index(indices, axis)],
    "GatherND": _gather_nd,
    "ScatterElements": lambda x, indices, updates, axis=0, **how: _scatter(
        x, _element_index(indices, axis), updates, **how
    ),
    "ScatterND": lambda x, indices, updates, **how: _scatter(
        x, tuple(np.moveaxis(indices, -1, 0)), updates, **how
    ),
    "OneHot": _one_hot,
    "NonZero": lambda x: np.array(np.nonzero(x)),
    "Range": _range,
    "ConstantOfShape": lambda shape, value: np.full(shape, numpy_helper.to_array(value)[0]),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Pad": _pad,
    "Trilu": lambda x, k=None, upper=1: (np.triu if upper else np.tril)(x, int(k or 0)),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Reshape": lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Cast": lambda x, to: x.astype(ElementType(to).dtype),
    "com.microsoft.FastGelu": lambda x, bias: _gelu(x + bias, "tanh"),
    "com.microsoft.BiasGelu": lambda x, bias: _gelu(x + bias),
    "com.microsoft.SkipLayerNormalization": lambda x, skip, scale, shift, bias=0, *, epsilon: (
        _layer_norm(x + skip + bias, scale, shift, -1, epsilon)
    ),
}
