"""The oracle's larger operators: windows, resizing, recurrence, attention and quantisation.

Each raises ValueError for operands that are invalid, or whose result runtimes disagree on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortcore_providers import Array

Sizes = Sequence[int]


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def log_softmax(x: Array, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def along(parameter: Array, x: Array, axis: int = 1) -> Array:
    """Shape a vector so that it broadcasts along one axis of `x`."""
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _taps(
    x: Array,
    fill: float,
    kernel: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield each place in the window, with what every output position reads there."""
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    amounts = [(0, 0), (0, 0)]
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::rank] or (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((size - 1) // stride * stride + span - size, -2)
            before = max(total + (auto_pad == "SAME_LOWER"), 0) // 2
            after = 0 if total == -1 else total - before
        room = before + size + after - span
        if min(room, after) < 0 or (ceil_mode and auto_pad != "NOTSET"):
            raise ValueError("the window does not fit")
        if ceil_mode and room + -room % stride < before + size:
            after += -room % stride
        amounts.append((before, after))
    x = np.pad(x.astype(np.float64), amounts, constant_values=fill)
    for tap in np.ndindex(*kernel):
        window = [
            slice(t * d, size - (k - 1 - t) * d, s)
            for t, k, s, d, size in zip(tap, kernel, strides, dilations, x.shape[2:], strict=True)
        ]
        yield tap, x[(slice(None), slice(None), *window)]


def _conv(x: Array, w: Array, bias: Array | None = None, group: int = 1, **window: Any) -> Any:
    y: Any = 0
    for tap, seen in _taps(x, 0, w.shape[2:], **window):
        filters = w.T[tap[::-1]].T.reshape(group, -1, w.shape[1])
        y = y + filters @ seen.reshape(len(x), group, w.shape[1], math.prod(seen.shape[2:]))
    y = y.reshape(len(x), len(w), *seen.shape[2:])
    return y if bias is None else y + along(bias, y)


def _conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    group: int = 1,
    strides: Sizes = (1, 1),
    pads: Sizes = (0, 0, 0, 0),
    dilations: Sizes = (1, 1),
    output_padding: Sizes = (0, 0),
) -> Any:
    """Convolve the input, spread out by the strides, with the flipped filters."""
    if any(np.greater_equal(output_padding, strides)):
        raise ValueError("output_padding must be less than the stride")
    spread = np.zeros((*x.shape[:2], *((np.array(x.shape[2:]) - 1) * strides + 1)))
    spread[..., :: strides[0], :: strides[1]] = x
    filters = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)[..., ::-1, ::-1]
    reach = (np.array(w.shape[2:]) - 1) * dilations
    full = [*reach, *(reach + output_padding)]
    filters = filters.reshape(-1, *filters.shape[2:])
    y = _conv(spread, filters, bias, group, pads=full, dilations=dilations)
    return y[..., pads[0] : y.shape[2] - pads[2], pads[1] : y.shape[3] - pads[3]]


def _pooled(x: Array, fill: float, kernel: Sizes, join: Any = np.add, **window: Any) -> Any:
    if any(np.greater_equal(window.get("pads", 0), [*kernel] * 2)):
        raise ValueError("a window may lie wholly in the padding")
    return functools.reduce(join, (seen for _, seen in _taps(x, fill, kernel, **window)))


def _average_pool(x: Array, kernel_shape: Sizes, count_include_pad: int = 0, **window: Any) -> Any:
    if count_include_pad and window.get("ceil_mode"):
        raise ValueError("runtimes disagree on the divisor")
    counts = _pooled(np.ones((1, 1, *x.shape[2:])), count_include_pad, kernel_shape, **window)
    return _pooled(x, 0, kernel_shape, **window) / counts


def _local_response(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Any:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (bias + alpha / size * total) ** beta


def _resize(
    x: Array,
    roi: None,
    scales: Array | None,
    sizes: Array | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    for axis, old in enumerate(x.shape):
        factor = scales[axis] if scales is not None else np.asarray(sizes)[axis] / old
        if factor == 1:
            continue
        new = int(old * factor + 1e-9)
        if new < 2 or abs(new - old * factor) > 1e-9:
            raise ValueError("runtimes disagree on the scale of a size that is rounded")
        index = np.arange(new)
        places = {
            "asymmetric": index / factor,
            "align_corners": index * (old - 1) / (new - 1),
        }.get(coordinate_transformation_mode, (index + 0.5) / factor - 0.5)
        low, part = np.divmod(places.clip(0, old - 1), 1)
        if mode == "nearest":
            up = {"floor": part > 1, "ceil": part > 0, "round_prefer_ceil": part >= 0.5}
            x = x.take((low + up.get(nearest_mode, part > 0.5)).astype(int), axis)
        else:
            a, b = (x.take(end.astype(int), axis) for end in (low, low + (part > 0)))
            x = a * along(1 - part, x, axis) + b * along(part, x, axis)
    return x


def _recurrent(cell: Callable[..., list[Array]], count: int) -> Callable[..., Any]:
    """Make a layer of a cell that has `count` states."""

    def layer(
        x: Array,
        w: Array,
        r: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        *initial: Array | None,
        hidden_size: int,
        direction: str = "forward",
        **options: int,
    ) -> list[Array]:
        steps, batch = x.shape[:2]
        y = np.zeros((steps, len(w), batch, hidden_size))
        given = [*initial, None, None][:count]
        states = [np.zeros(y.shape[1:]) if each is None else each.copy() for each in given]
        for side in range(len(w)):
            first, second = (0, 0) if bias is None else np.split(bias[side], 2)
            for step in range(steps)[:: -1 if side or direction == "reverse" else 1]:
                live = np.full(batch, True) if lengths is None else step < lengths
                old = [state[side] for state in states]
                new = cell(x[step] @ w[side].T + first, r[side].T, second, *old, **options)
                y[step, side, live] = new[0][live]
                for state, value in zip(old, new, strict=True):
                    state[live] = value[live]
        return [y, *states]

    return layer


def _lstm_cell(x: Array, r: Array, bias: Any, h: Array, c: Array) -> list[Array]:
    admit, show, keep, candidate = np.split(x + h @ r + bias, 4, -1)
    c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(candidate)
    return [sigmoid(show) * np.tanh(c), c]


def _gru_cell(x: Array, r: Array, bias: Any, h: Array, linear_before_reset: int = 0) -> list[Array]:
    keep, reset, _ = np.split(sigmoid(x + h @ r + bias), 3, -1)
    past = np.tile(reset, 3) * (h @ r + bias) if linear_before_reset else (reset * h) @ r + bias
    return [(1 - keep) * np.tanh(np.split(x + past, 3, -1)[2]) + keep * h]


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    scale: float | None = None,
    is_causal: int = 0,
    softcap: float = 0,
) -> Any:
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:]), scores, -np.inf)
    return np.exp(log_softmax(scores)) @ v


def _rotary(x: Array, cos: Array, sin: Array, positions: Array, interleaved: int = 0) -> Any:
    cos, sin, half = cos[positions][:, None], sin[positions][:, None], cos.shape[-1]
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    y = np.empty_like(x)
    y[..., first] = cos * x[..., first] - sin * x[..., second]
    y[..., second] = sin * x[..., first] + cos * x[..., second]
    return y


def _spread(parameter: Array | None, x: Array, axis: int, block_size: int = 0) -> Any:
    """Give each element of `x` its scale or zero point."""
    if parameter is None or not parameter.ndim:
        return 0.0 if parameter is None else float(parameter)
    if block_size:
        return parameter.astype(float).take(np.arange(x.shape[axis]) // block_size, axis)
    return along(parameter.astype(float), x, axis)


def _dequantize(x: Array, scale: Array, zero: Array | None = None, axis: int = 1, **k: int) -> Any:
    return (x - _spread(zero, x, axis, **k)) * _spread(scale, x, axis, **k)


def _quantize(x: Array, scale: Array, zero: Array | None = None, axis: int = 1, **k: int) -> Any:
    limits = np.iinfo(np.uint8 if zero is None else zero.dtype)
    y = np.rint(x / _spread(scale, x, axis, **k)) + _spread(zero, x, axis, **k)
    return y.clip(limits.min, limits.max).astype(limits.dtype)


def _centred(x: Array, zero: Array | None, axis: int) -> Any:
    return x - _spread(zero, x, axis)


def _linear_matmul(a: Array, a_scale: Array, a_zero: Array, *rest: Array) -> Any:
    b, b_scale, b_zero, y_scale, y_zero = rest
    product = _dequantize(a, a_scale, a_zero) @ _dequantize(b, b_scale, b_zero, -1)
    return _quantize(product, y_scale, y_zero)


def _linear_conv(x: Array, x_scale: Array, x_zero: Array, *rest: Array, **window: Any) -> Any:
    w, w_scale, w_zero, y_scale, y_zero, bias = rest
    real = _dequantize(x, x_scale, x_zero), _dequantize(w, w_scale, w_zero, 0)
    return _quantize(_conv(*real, bias * x_scale * w_scale, **window), y_scale, y_zero)


def _matmul_4_bits(a: Array, b: Array, scales: Array, zeros: Array | None = None, **k: int) -> Any:
    def unpacked(packed: Array) -> Array:
        return np.stack([packed & 15, packed >> 4], -1).reshape(len(b), -1).astype(float)

    blocks = np.arange(k["K"]) // k["block_size"]
    centred = unpacked(b)[:, : k["K"]] - (8 if zeros is None else unpacked(zeros)[:, blocks])
    return a @ (centred * scales[:, blocks]).T


LAYERS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, kernel_shape, **k: _pooled(x, -np.inf, kernel_shape, np.maximum, **k),
    "AveragePool": _average_pool,
    "LpPool": lambda x, kernel_shape, p=2, **k: (
        _pooled(np.abs(x) ** p, 0, kernel_shape, **k) ** (1 / p)
    ),
    "LRN": _local_response,
    "Resize": _resize,
    "RNN": _recurrent(lambda x, r, bias, h: [np.tanh(x + h @ r + bias)], 1),
    "GRU": _recurrent(_gru_cell, 1),
    "LSTM": _recurrent(_lstm_cell, 2),
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "MatMulInteger": lambda a, b, a_zero=None, b_zero=None: (
        _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    ),
    "ConvInteger": lambda x, w, x_zero=None, w_zero=None, **window: _conv(
        _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window
    ),
    "QLinearMatMul": _linear_matmul,
    "QLinearConv": _linear_conv,
    "com.microsoft.MatMulNBits": _matmul_4_bits,
}
