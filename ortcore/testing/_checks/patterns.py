"""The patterns that providers fuse or simplify, as exporters write them.

Their sizes are equal wherever that is possible, so that a wrong axis or operand still fits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore_providers import Array, ElementType

Pattern = Callable[[ModelBuilder, RandomArrays], object]
"""Adds nodes to a graph. The results that no node reads are the outputs."""
PATTERNS: dict[str, Pattern] = {}

_MATRIX, _CUBE, _IMAGE = (8, 8), (4, 4, 4), (4, 4, 4, 4)
_PADS = [1, 1, 1, 1]


def _on(name: str, shape: tuple[int, ...], body: Callable[..., object]) -> None:
    """Register `body(net, x, a)`, where `a` is an input of the given shape."""
    PATTERNS[name] = lambda n, x: body(n, x, n.fed(x(*shape, scale=1.5)))


def _gelu(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    gate = n("Add", n("Erf", n("Div", a, math.sqrt(2))), 1.0)
    return n("Mul", n("Mul", a, gate), 0.5)


def _tanh_gelu(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    inner = n("Add", a, n("Mul", n("Pow", a, 3.0), 0.044715))
    gate = n("Add", n("Tanh", n("Mul", inner, math.sqrt(2 / math.pi))), 1.0)
    return n("Mul", n("Mul", a, 0.5), gate)


def _layer_norm(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    centred = n("Sub", a, n("ReduceMean", a, [-1]))
    deviation = n("Sqrt", n("Add", n("ReduceMean", n("Pow", centred, 2.0), [-1]), 1e-5))
    return n("Add", n("Mul", n("Div", centred, deviation), x(4)), x(4))


def _rms_norm(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    root = n("Sqrt", n("Add", n("ReduceMean", n("Pow", a, 2.0), [-1]), 1e-5))
    return n("Mul", n("Div", a, root), x(4))


def _softmax(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    powers = n("Exp", n("Sub", a, n("ReduceMax", a, [-1])))
    return n("Div", powers, n("ReduceSum", powers, [-1]))


def _attention(n: ModelBuilder, x: RandomArrays, q: str) -> str:
    k, v, mask = n.fed(x(*_IMAGE)), n.fed(x(*_IMAGE)), n.fed(x(4, 1, 1, 4))
    scores = n("Mul", n("MatMul", q, n("Transpose", k, perm=[0, 1, 3, 2])), 0.5)
    return n("MatMul", n("Softmax", n("Add", scores, mask), axis=-1), v)


def _rotary(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    low, high = n("Slice", a, [0], [2], [-1]), n("Slice", a, [2], [4], [-1])
    turned = n("Concat", n("Neg", high), low, axis=-1)
    return n("Add", n("Mul", a, n.fed(x(4, 4))), n("Mul", turned, n.fed(x(4, 4))))


def _conv(n: ModelBuilder, x: RandomArrays, a: str, bias: bool = True, pads: Any = _PADS) -> str:
    return n("Conv", a, x(4, 4, 3, 3, scale=0.3), x(4) if bias else None, pads=pads)


def _batch_norm(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    return n("BatchNormalization", a, x(4), x(4), x(4), x(4, positive=True))


def _pad(n: ModelBuilder, a: str) -> str:
    return n("Pad", a, [0, 0, 1, 1, 0, 0, 1, 1], 0.0)


def _shuffle(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    groups = n("Reshape", a, [4, 2, 2, 4, 4])
    return n("Reshape", n("Transpose", groups, perm=[0, 2, 1, 3, 4]), [4, 4, 4, 4])


def _equal_weights(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    """Two weights with the same bytes and other shapes."""
    row = x(1, 8)
    return n("Mul", n("Add", a, row), row.T)


_on("gelu", _MATRIX, _gelu)
_on("tanh_gelu", _MATRIX, _tanh_gelu)
_on("swish", _MATRIX, lambda n, x, a: n("Mul", a, n("Sigmoid", a)))
_on("quick_gelu", _MATRIX, lambda n, x, a: n("Mul", a, n("Sigmoid", n("Mul", a, 1.702))))
_on("mish", _MATRIX, lambda n, x, a: n("Mul", a, n("Tanh", n("Softplus", a))))
_on("softsign", _MATRIX, lambda n, x, a: n("Div", a, n("Add", n("Abs", a), 1.0)))
_on("hard_swish", _MATRIX, lambda n, x, a: n("Mul", a, n("HardSigmoid", a, alpha=1 / 6)))
_on(
    "clipped_swish",
    _MATRIX,
    lambda n, x, a: n("Div", n("Mul", a, n("Clip", n("Add", a, 3.0), 0.0, 6.0)), 6.0),
)
_on("leaky_relu", _MATRIX, lambda n, x, a: n("Max", a, n("Mul", a, 0.75)))
_on("select", _MATRIX, lambda n, x, a: n("Where", n("Greater", a, 0.0), a, 0.0))
_on("clamp", _MATRIX, lambda n, x, a: n("Min", n("Max", a, 0.0), 1.0))
_on("relu_clip", _MATRIX, lambda n, x, a: n("Clip", n("Relu", a), -1.0, 1.0))
_on("multiply_add", _CUBE, lambda n, x, a: n("Add", n("Mul", a, n.fed(x(*_CUBE))), x(4)))
_on("affine", _CUBE, lambda n, x, a: n("Mul", n("Add", n("Mul", a, 2.0), 0.5), 3.0))
_on("neutral", _MATRIX, lambda n, x, a: n("Relu", n("Add", n("Mul", a, 1.0), 0.0)))
_on("add_relu", _CUBE, lambda n, x, a: n("Relu", n("Add", a, n.fed(x(*_CUBE)))))
_on("inverse_root", _MATRIX, lambda n, x, a: n("Div", 1.0, n("Sqrt", n("Abs", a))))
_on("layer_norm", _CUBE, _layer_norm)
_on("rms_norm", _CUBE, _rms_norm)
_on(
    "skip_layer_norm",
    _CUBE,
    lambda n, x, a: n("LayerNormalization", n("Add", a, n.fed(x(*_CUBE))), x(4), x(4)),
)
_on("softmax", _CUBE, _softmax)
_on("log_softmax", _CUBE, lambda n, x, a: n("Log", n("Softmax", a)))
_on("masked_softmax", _CUBE, lambda n, x, a: n("Softmax", n("Add", n("Div", a, 2.0), x(4))))
_on("attention", _IMAGE, _attention)
_on("rotary", _IMAGE, _rotary)
_on("dense", _MATRIX, lambda n, x, a: n("Relu", n("Add", n("MatMul", a, x(8, 8)), x(8))))
_on(
    "dense_residual",
    _CUBE,
    lambda n, x, a: n("Add", n("Add", n("MatMul", a, x(4, 4)), x(4)), n.fed(x(*_CUBE))),
)
_on("gemm", _MATRIX, lambda n, x, a: n("Relu", n("Add", n("Gemm", a, x(8, 8), x(8)), x(8))))
_on("gemm_activation", _MATRIX, lambda n, x, a: n("LeakyRelu", n("Gemm", a, x(8, 8), x(8))))
_on("scaled_matmul", _MATRIX, lambda n, x, a: n("Mul", n("MatMul", a, x(8, 8)), 0.5))
_on(
    "transposed_matmul",
    _CUBE,
    lambda n, x, a: n("MatMul", a, n("Transpose", n.fed(x(*_CUBE)), perm=[0, 2, 1])),
)
_on(
    "transposed_matrix",
    _MATRIX,
    lambda n, x, a: n("MatMul", n("Transpose", a, perm=[1, 0]), n.fed(x(8, 8))),
)
_on("parallel_matmuls", _MATRIX, lambda n, x, a: [n("MatMul", a, x(8, 8)) for _ in range(2)])
_on("conv_relu", _IMAGE, lambda n, x, a: n("Relu", _conv(n, x, a)))
_on("conv_clip", _IMAGE, lambda n, x, a: n("Clip", _conv(n, x, a), 0.0, 6.0))
_on("conv_bias", _IMAGE, lambda n, x, a: n("Add", _conv(n, x, a, False), x(4, 1, 1)))
_on("conv_scale", _IMAGE, lambda n, x, a: n("Mul", _conv(n, x, a), x(4, 1, 1)))
_on("conv_residual", _IMAGE, lambda n, x, a: n("Relu", n("Add", _conv(n, x, a), a)))
_on("conv_batch_norm", _IMAGE, lambda n, x, a: n("Relu", _batch_norm(n, x, _conv(n, x, a))))
_on(
    "grouped_batch_norm",
    _IMAGE,
    lambda n, x, a: _batch_norm(n, x, n("Conv", a, x(4, 2, 1, 1), group=2)),
)
_on(
    "transposed_batch_norm",
    _IMAGE,
    lambda n, x, a: _batch_norm(n, x, n("ConvTranspose", a, x(4, 4, 2, 2), x(4))),
)
_on("batch_norm_conv", _IMAGE, lambda n, x, a: _conv(n, x, _batch_norm(n, x, a), pads=[0] * 4))
_on("pad_conv", _IMAGE, lambda n, x, a: _conv(n, x, _pad(n, a), pads=[0] * 4))
_on("pad_max_pool", _IMAGE, lambda n, x, a: n("MaxPool", _pad(n, a), kernel_shape=[2, 2]))
_on("pad_average", _IMAGE, lambda n, x, a: n("AveragePool", _pad(n, a), kernel_shape=[2, 2]))
_on("spatial_mean", _IMAGE, lambda n, x, a: n("Flatten", n("ReduceMean", a, [2, 3])))
_on(
    "transposes",
    _CUBE,
    lambda n, x, a: n("Transpose", n("Transpose", a, perm=[1, 2, 0]), perm=[2, 0, 1]),
)
_on(
    "layout",
    _CUBE,
    lambda n, x, a: n("Softmax", n("Add", n("Transpose", a, perm=[0, 2, 1]), x(4)), axis=1),
)
_on("shuffle", _IMAGE, _shuffle)
_on(
    "slices",
    _MATRIX,
    lambda n, x, a: n("Slice", n("Slice", a, [1], [7], [1], [1]), [1], [4], [1], [1]),
)
_on(
    "rejoined",
    _CUBE,
    lambda n, x, a: n("Concat", *n.several(2, "Split", a, [2, 2], axis=1), axis=1),
)
_on("sliced_operand", _MATRIX, lambda n, x, a: n("Relu", n("Slice", a, [3], [6], [0], [1])))
_on(
    "expanded_operand",
    (1, 1, 4),
    lambda n, x, a: n("Mul", n("Expand", a, [*_CUBE]), n.fed(x(*_CUBE))),
)
_on(
    "tiled_operand",
    (1, 1, 4),
    lambda n, x, a: n("Add", n("Tile", a, [4, 4, 1]), n.fed(x(*_CUBE))),
)
_on("equal_weights", _MATRIX, _equal_weights)
_on("twins", _CUBE, lambda n, x, a: n("Add", n("Softmax", a, axis=1), n("Softmax", a, axis=1)))
_on(
    "casts",
    _MATRIX,
    lambda n, x, a: n("Cast", n("Cast", a, to=int(ElementType.INT32)), to=int(ElementType.FLOAT)),
)

# A constant before or after a layer is folded into its weights, its bias or its attributes.

_LAYERS: dict[str, tuple[tuple[int, ...], Callable[..., str]]] = {
    "gemm": (_MATRIX, lambda n, x, a: n("Gemm", a, x(8, 8), x(8))),
    "conv": (_IMAGE, _conv),
    "conv_transpose": (_IMAGE, lambda n, x, a: n("ConvTranspose", a, x(4, 4, 2, 2), x(4))),
    "batch_norm": (_IMAGE, _batch_norm),
    "layer_norm": (_CUBE, lambda n, x, a: n("LayerNormalization", a, x(4), x(4))),
}


def _between(operator: str, layer: Any, n: ModelBuilder, x: RandomArrays, a: str) -> str:
    return n(operator, layer(n, x, n(operator, a, 0.5)), 1.5)


for _name, (_shape, _layer) in _LAYERS.items():
    _on(f"scaled_{_name}", _shape, functools.partial(_between, "Mul", _layer))
    _on(f"shifted_{_name}", _shape, functools.partial(_between, "Add", _layer))

# QDQ groups. Their inputs and outputs are quantised, as an NPU's are.


def _dequantised(n: ModelBuilder, x: RandomArrays, *shape: int, scale: float = 1 / 64) -> str:
    zero = np.array(120 if x.dtype.kind == "u" else -7, x.dtype)
    return n("DequantizeLinear", n.fed(x.quantised(*shape)), scale, zero)


def _weight(n: ModelBuilder, x: RandomArrays, *shape: int, axis: int = 1) -> str:
    values: Array = x.of("int8").quantised(*shape)
    return n("DequantizeLinear", values, 1 / 256, np.array(0, np.int8), axis=axis)


def _bias(n: ModelBuilder, x: RandomArrays, size: int) -> str:
    return n("DequantizeLinear", x.of("int32")(size) * 1999, 1 / 64 / 256, axis=0)


def _group(body: Any, shape: Any, dtype: str, step: float, n: ModelBuilder, x: RandomArrays) -> str:
    x = x.of(dtype)
    y = body(n, x, _dequantised(n, x, *shape))
    return n("QuantizeLinear", y, step, np.array(120 if dtype == "uint8" else -7, dtype))


def _qdq(name: str, shape: tuple[int, ...], body: Any, step: float, *dtypes: str) -> None:
    for dtype in ("uint8", *dtypes):
        PATTERNS[f"qdq_{name}_{dtype}"] = functools.partial(_group, body, shape, dtype, step)


def _qdq_conv(n: ModelBuilder, x: RandomArrays, a: str) -> str:
    return n("Conv", a, _weight(n, x, 4, 4, 3, 3, axis=0), _bias(n, x, 4), pads=_PADS)


_qdq("conv", _IMAGE, _qdq_conv, 0.05, "int8")
_qdq("conv_relu", _IMAGE, lambda n, x, a: n("Relu", _qdq_conv(n, x, a)), 0.05)
_qdq("matmul", _MATRIX, lambda n, x, a: n("MatMul", a, _weight(n, x, 8, 8)), 0.03, "int8")
_qdq("gemm", _MATRIX, lambda n, x, a: n("Gemm", a, _weight(n, x, 8, 8), _bias(n, x, 8)), 0.03)
_qdq(
    "add", _CUBE, lambda n, x, a: n("Add", a, _dequantised(n, x, *_CUBE, scale=0.01)), 0.03, "int8"
)
_qdq("mul", _CUBE, lambda n, x, a: n("Mul", a, _dequantised(n, x, *_CUBE)), 0.03)
_qdq("concat", _CUBE, lambda n, x, a: n("Concat", a, _dequantised(n, x, *_CUBE), axis=1), 1 / 64)
_qdq("relu", _CUBE, lambda n, x, a: n("Relu", a), 1 / 64)
_qdq("sigmoid", _CUBE, lambda n, x, a: n("Sigmoid", a), 1 / 128)
_qdq("softmax", _CUBE, lambda n, x, a: n("Softmax", a), 1 / 128)
_qdq("max_pool", _IMAGE, lambda n, x, a: n("MaxPool", a, kernel_shape=[2, 2]), 1 / 64)
_qdq("average", _IMAGE, lambda n, x, a: n("AveragePool", a, kernel_shape=[3, 3]), 1 / 64)
_qdq("transpose", _CUBE, lambda n, x, a: n("Transpose", a, perm=[0, 2, 1]), 1 / 64)
_qdq("requantise", _CUBE, lambda n, x, a: a, 1 / 64)
_on("quantised_weights", _MATRIX, lambda n, x, a: n("MatMul", a, _weight(n, x, 8, 8)))
_on(
    "fake_quantise",
    _CUBE,
    lambda n, x, a: n(
        "DequantizeLinear",
        n("QuantizeLinear", a, 1 / 64, np.array(120, np.uint8)),
        1 / 64,
        np.array(120, np.uint8),
    ),
)
