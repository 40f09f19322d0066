"""Operators in plain NumPy, written from ONNX's definitions and shared with no provider.

Each takes its attributes as keywords. Floats come in as float64, and are rounded at the very end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortcore_providers import Array

Sizes = Sequence[int]

# Attributes are float32, and so are their defaults.
_LEAK, _SLOPE, _EPSILON = np.array([0.01, 0.2, 1e-5], np.float32).tolist()

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _variadic(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(ufunc, operands)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.trunc(a / b)


def _gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, axes: Array | None = None, keepdims: int = 1) -> Any:
        return function(x, axis=None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def find(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))

    return find


def _log_softmax(x: Array, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _gemm(a: Array, b: Array, c: Any = 0, alpha: float = 1, beta: float = 1, **flags: int) -> Any:
    a, b = a.T if flags.get("transA") else a, b.T if flags.get("transB") else b
    return alpha * (a @ b) + beta * c


def _taps(
    x: Array,
    fill: float,
    kernel: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield each place in the window, with what every output position reads there."""
    rank = len(kernel)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    amounts = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    x = np.pad(x.astype(np.float64), amounts, constant_values=fill)
    for tap in np.ndindex(*kernel):
        window = [
            slice(t * d, size - (k - 1 - t) * d, s)
            for t, k, s, d, size in zip(tap, kernel, strides, dilations, x.shape[2:], strict=True)
        ]
        yield tap, x[(slice(None), slice(None), *window)]


def _by_channel(parameter: Array, x: Array) -> Array:
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


def _conv(x: Array, w: Array, bias: Array | None = None, group: int = 1, **window: Sizes) -> Any:
    y: Any = 0
    for tap, seen in _taps(x, 0, w.shape[2:], **window):
        filters = w.T[tap[::-1]].T.reshape(group, -1, w.shape[1])
        grouped = seen.reshape(len(x), group, w.shape[1], *seen.shape[2:])
        y = y + np.einsum("gmc,ngc...->ngm...", filters, grouped)
    y = y.reshape(len(x), len(w), *y.shape[3:])
    return y if bias is None else y + _by_channel(bias, y)


def _max_pool(x: Array, kernel_shape: Sizes, **window: Sizes) -> Any:
    return np.max([seen for _, seen in _taps(x, -np.inf, kernel_shape, **window)], 0)


def _average_pool(
    x: Array, kernel_shape: Sizes, count_include_pad: int = 0, **window: Sizes
) -> Any:
    def total(of: Array, fill: float) -> Any:
        return sum(seen for _, seen in _taps(of, fill, kernel_shape, **window))

    return total(x, 0) / total(np.ones_like(x), count_include_pad)


def _standardise(x: Array, first_axis: int, epsilon: float) -> Any:
    axes = tuple(range(first_axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axes, keepdims=True) + epsilon)


def _batch_norm(x: Array, *parameters: Array, epsilon: float = _EPSILON) -> Any:
    scale, bias, mean, variance = (_by_channel(each, x) for each in parameters)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


def _slice(x: Array, starts: Array, ends: Array, axes: Array, steps: Array) -> Any:
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _cumulative_sum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Any:
    flip = functools.partial(np.flip, axis=int(axis)) if reverse else np.asarray
    return flip(np.cumsum(flip(x), int(axis))) - exclusive * x


ORACLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Ceil", "Floor", "Sign", "Sqrt", "Exp")},
    **{name: getattr(np, name.lower()) for name in ("Log", "Sin", "Cos", "Tanh", "IsNaN", "IsInf")},
    **{name: getattr(np, name.lower()) for name in ("Add", "Equal", "Less", "Greater", "Where")},
    **{name: getattr(np, name.lower()) for name in ("MatMul", "Reciprocal", "Tile")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    "Neg": np.negative,
    "Round": np.rint,
    "Erf": _erf,
    "Gelu": _gelu,
    "Identity": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "LeakyRelu": lambda x, alpha=_LEAK: np.where(x < 0, alpha * x, x),
    "Elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
    "HardSigmoid": lambda x, alpha=_SLOPE, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Clip": np.clip,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Sum": _variadic(np.add),
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "CumSum": _cumulative_sum,
    "Softmax": lambda x, axis=-1: np.exp(_log_softmax(x, axis)),
    "LogSoftmax": _log_softmax,
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": lambda x, scale, bias=0, axis=-1, epsilon=_EPSILON: (
        _standardise(x, axis, epsilon) * scale + bias
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=_EPSILON: (
        _standardise(x, 2, epsilon) * _by_channel(scale, x) + _by_channel(bias, x)
    ),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Split": lambda x, sizes, axis=0: np.split(x, np.cumsum(sizes)[:-1], axis),
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Pad": lambda x, pads, mode="constant": np.pad(x, pads.reshape(2, -1).T, mode),
    "Trilu": lambda x, k, upper=1: (np.triu if upper else np.tril)(x, int(k)),
    "Reshape": lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Flatten": lambda x: x.reshape(len(x), math.prod(x.shape[1:])),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Cast": lambda x, to: x,
}
