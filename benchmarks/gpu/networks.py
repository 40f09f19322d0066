"""Real architectures with generated weights, written as exporters write them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []

    def __call__(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node. A float operand becomes a constant of the model's type."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        results = [f"v{len(self._nodes)}.{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def normal(self, *shape: int, scale: float = 0.1) -> Any:
        return self._random.standard_normal(shape, np.float32) * scale

    def linear(self, x: str, inputs: int, outputs: int) -> Any:
        product = self("MatMul", x, self.normal(inputs, outputs, scale=inputs**-0.5))
        return self("Add", self.normal(outputs), product)

    def layer_norm(self, x: str, width: int) -> Any:
        return self("LayerNormalization", x, 1 + self.normal(width), self.normal(width))

    def attend(self, qkv: Sequence[str], mask: str, width: int, heads: int) -> Any:
        q, k, v = (
            self("Transpose", self("Reshape", x, [0, 0, heads, width // heads]), perm=perm)
            for x, perm in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self("Div", self("MatMul", q, k), math.sqrt(width // heads))
        mixed = self("MatMul", self("Softmax", self("Add", scores, mask), axis=-1), v)
        joined = self("Reshape", self("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
        return self.linear(joined, width, width)

    def embed(self, vocabulary: int, width: int) -> tuple[str, str]:
        """Return the embeddings of the input `ids`, and its positions."""
        positions = self("Range", 0, self("Gather", self("Shape", "ids"), 1), 1)
        words = self("Gather", self.normal(vocabulary, width), "ids")
        return self("Add", words, self("Gather", self.normal(512, width), positions)), positions

    def model(self, y: str, *inputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        output = helper.make_tensor_value_info(y, self.element_type, None)
        graph = helper.make_graph(self._nodes, "network", inputs, [output], self._weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])


def _tokens(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])


def encoder(
    dtype: Any, layers: int = 6, width: int = 384, heads: int = 12, vocabulary: int = 30522
) -> onnx.ModelProto:
    """BERT, by default at MiniLM's size. It takes `ids` and `mask`."""
    op = Builder(dtype)
    x = op.layer_norm(op.embed(vocabulary, width)[0], width)
    present = op("Cast", op("Unsqueeze", "mask", [1, 2]), to=op.element_type)
    mask = op("Mul", op("Sub", 1.0, present), -10000.0)
    for _ in range(layers):
        attended = op.attend([op.linear(x, width, width) for _ in "qkv"], mask, width, heads)
        x = op.layer_norm(op("Add", attended, x), width)
        wide = op("Gelu", op.linear(x, width, 4 * width))
        x = op.layer_norm(op("Add", op.linear(wide, 4 * width, width), x), width)
    return op.model(x, _tokens("ids"), _tokens("mask"))


def decoder(
    dtype: Any, layers: int = 12, width: int = 768, heads: int = 12, vocabulary: int = 50257
) -> onnx.ModelProto:
    """GPT-2, without a cache of keys and values. It takes `ids`."""
    op = Builder(dtype)
    x, positions = op.embed(vocabulary, width)
    is_future = op("Greater", positions, op("Unsqueeze", positions, [1]))
    mask = op("Where", is_future, -math.inf, 0.0)
    for _ in range(layers):
        joined = op.linear(op.layer_norm(x, width), width, 3 * width)
        qkv = op("Split", joined, [width] * 3, axis=2, outputs=3)
        x = op("Add", x, op.attend(qkv, mask, width, heads))
        wide = op("Gelu", op.linear(op.layer_norm(x, width), width, 4 * width), approximate="tanh")
        x = op("Add", x, op.linear(wide, 4 * width, width))
    logits = op("MatMul", op.layer_norm(x, width), op.normal(width, vocabulary))
    return op.model(logits, _tokens("ids"))


def resnet(
    dtype: Any, blocks: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000
) -> onnx.ModelProto:
    """By default, ResNet-50. It takes `images`."""
    op = Builder(dtype)

    def conv(x: str, inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
        w = op.normal(outputs, inputs, size, size, scale=(inputs * size * size) ** -0.5)
        y = op("Conv", x, w, strides=[stride] * 2, pads=[size // 2] * 4)
        scale, bias, mean, variance = (offset + op.normal(outputs) for offset in (1, 0, 0, 1))
        return op("BatchNormalization", y, scale, bias, mean, variance)

    x, channels = op("Relu", conv("images", 3, width, 7, 2)), width
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        for block in range(count):
            narrow, stride = width << stage, 2 if stage and not block else 1
            y = op(
                "Relu", conv(op("Relu", conv(x, channels, narrow, 1)), narrow, narrow, 3, stride)
            )
            y = conv(y, narrow, 4 * narrow, 1)
            shortcut = x if block else conv(x, channels, 4 * narrow, 1, stride)
            x, channels = op("Relu", op("Add", y, shortcut)), 4 * narrow
    pooled = op("Flatten", op("GlobalAveragePool", x))
    y = op("Gemm", pooled, op.normal(classes, channels), op.normal(classes), transB=1)
    images = helper.make_tensor_value_info("images", op.element_type, ["batch", 3, "h", "w"])
    return op.model(y, images)
