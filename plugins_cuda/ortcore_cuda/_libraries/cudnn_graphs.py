"""The graphs of operations that we ask cuDNN to run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortcore_cuda._libraries.cudnn import Cudnn, Descriptor
from ortcore_cuda._libraries.cudnn_constants import Constants as _C
from ortcore_providers import ElementType, Window

Shape = tuple[int, ...]

_TYPES = {
    ElementType.FLOAT: _C.CUDNN_DATA_FLOAT,
    ElementType.FLOAT16: _C.CUDNN_DATA_HALF,
    ElementType.BFLOAT16: _C.CUDNN_DATA_BFLOAT16,
}
ALIGNMENT = 16
"""Of the addresses that tensor-core engines take."""


@dataclass(frozen=True)
class Convolution:
    """Y = Relu(X * W + residual + bias). Its tensors are numbered X, W, bias, residual, Y.

    Shapes have their channels second, wherever those are in memory.
    """

    element_type: ElementType
    x: Shape
    w: Shape
    y: Shape
    window: Window
    channels_last: bool = False
    has_bias: bool = False
    has_residual: bool = False
    relu: bool = False
    alignment: int = ALIGNMENT

    def describe(self, cudnn: Cudnn) -> list[Descriptor]:
        def tensor(uid: int, shape: Shape) -> Descriptor:
            strides = _strides(shape, self.channels_last)
            return _tensor(cudnn, uid, self.element_type, shape, strides, self.alignment).finalize()

        # In the order that cuDNN's precompiled fusions have.
        steps: list[tuple[int, Descriptor | None]] = []
        if self.has_residual:
            steps.append((_C.CUDNN_POINTWISE_ADD, tensor(4, self.y)))
        if self.has_bias:
            shape = (1, self.y[1]) + (1,) * (len(self.y) - 2)
            steps.append((_C.CUDNN_POINTWISE_ADD, tensor(3, shape)))
        if self.relu:
            steps.append((_C.CUDNN_POINTWISE_RELU_FWD, None))
        strides = _strides(self.y, self.channels_last)
        results = [
            _tensor(cudnn, 6 + index, ElementType.FLOAT, self.y, strides, self.alignment)
            .set("TENSOR_IS_VIRTUAL", "BOOLEAN", True)
            .finalize()
            for index in range(len(steps))
        ]
        results.append(tensor(5, self.y))
        operations = [self._convolve(cudnn, tensor(1, self.x), tensor(2, self.w), results[0])]
        for (mode, operand), (x, y) in zip(steps, itertools.pairwise(results), strict=True):
            operations.append(_pointwise(cudnn, mode, x, operand, y))
        return operations

    def _convolve(self, cudnn: Cudnn, x: Descriptor, w: Descriptor, y: Descriptor) -> Descriptor:
        window = self.window
        settings = Descriptor(cudnn, "CONVOLUTION")
        settings.set("CONVOLUTION_COMP_TYPE", "DATA_TYPE", _C.CUDNN_DATA_FLOAT)
        settings.set("CONVOLUTION_CONV_MODE", "CONVOLUTION_MODE", _C.CUDNN_CROSS_CORRELATION)
        settings.set("CONVOLUTION_SPATIAL_DIMS", "INT64", len(window.kernel))
        settings.set("CONVOLUTION_PRE_PADDINGS", "INT64", *window.before)
        settings.set("CONVOLUTION_POST_PADDINGS", "INT64", *window.after)
        settings.set("CONVOLUTION_DILATIONS", "INT64", *window.dilations)
        settings.set("CONVOLUTION_FILTER_STRIDES", "INT64", *window.strides).finalize()
        stem = "OPERATION_CONVOLUTION_FORWARD"
        operation = Descriptor(cudnn, stem)
        for name, part in {"X": x, "W": w, "Y": y, "CONV_DESC": settings}.items():
            operation.link(f"{stem}_{name}", part)
        return operation.set(f"{stem}_ALPHA", "FLOAT", 1).set(f"{stem}_BETA", "FLOAT", 0).finalize()


@dataclass(frozen=True)
class Attention:
    """Its tensors are numbered Q, K, V, the scale (a float on the host) and Y.

    The shapes and strides are those of Q, K, V and Y, as [batch, heads, length, head size].
    """

    element_type: ElementType
    shapes: Sequence[Shape]
    strides: Sequence[Shape]

    def describe(self, cudnn: Cudnn) -> list[Descriptor]:
        operation = Descriptor(cudnn, "OPERATION_SDPA_FWD")
        for name, uid, shape, strides in zip(
            "QKVO", (1, 2, 3, 5), self.shapes, self.strides, strict=True
        ):
            tensor = _tensor(cudnn, uid, self.element_type, shape, strides, ALIGNMENT)
            operation.link(f"OPERATION_SDPA_FWD_{name}DESC", tensor.finalize())
        scale = _tensor(cudnn, 4, ElementType.FLOAT, (1,) * 4, (1,) * 4, ALIGNMENT)
        scale.set("TENSOR_IS_BY_VALUE", "BOOLEAN", True).finalize()
        return [operation.link("OPERATION_SDPA_FWD_SCALEDESC", scale).finalize()]


def _strides(shape: Shape, channels_last: bool) -> Shape:
    if not channels_last:
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    spatial = [shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape))]
    return math.prod(shape[1:]), 1, *spatial


def _tensor(
    cudnn: Cudnn, uid: int, element_type: ElementType, shape: Shape, strides: Shape, alignment: int
) -> Descriptor:
    tensor = Descriptor(cudnn, "TENSOR").set("TENSOR_UNIQUE_ID", "INT64", uid)
    tensor.set("TENSOR_DATA_TYPE", "DATA_TYPE", _TYPES[element_type])
    tensor.set("TENSOR_DIMENSIONS", "INT64", *shape).set("TENSOR_STRIDES", "INT64", *strides)
    return tensor.set("TENSOR_BYTE_ALIGNMENT", "INT64", alignment)


def _pointwise(
    cudnn: Cudnn, mode: int, x: Descriptor, operand: Descriptor | None, y: Descriptor
) -> Descriptor:
    settings = Descriptor(cudnn, "POINTWISE").set("POINTWISE_MODE", "POINTWISE_MODE", mode)
    settings.set("POINTWISE_MATH_PREC", "DATA_TYPE", _C.CUDNN_DATA_FLOAT)
    if mode == _C.CUDNN_POINTWISE_RELU_FWD:
        settings.set("POINTWISE_NAN_PROPAGATION", "NAN_PROPOGATION", _C.CUDNN_PROPAGATE_NAN)
    operation = Descriptor(cudnn, "OPERATION_POINTWISE")
    operation.link("OPERATION_POINTWISE_PW_DESCRIPTOR", settings.finalize())
    operation.link("OPERATION_POINTWISE_XDESC", x).link("OPERATION_POINTWISE_YDESC", y)
    operation.set("OPERATION_POINTWISE_ALPHA1", "FLOAT", 1)
    if operand is not None:
        operation.set("OPERATION_POINTWISE_ALPHA2", "FLOAT", 1)
        operation.link("OPERATION_POINTWISE_BDESC", operand)
    return operation.finalize()
