"""A 4-bit Llama with generated weights, written as onnxruntime-genai's model builder writes it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.gpu.networks import Builder

_MICROSOFT = "com.microsoft"
_BLOCK = 32
_POSITIONS = 2048


def llama(
    dtype: Any,
    layers: int = 30,
    heads: int = 9,
    shared: int = 3,
    size: int = 64,
    wide: int = 1536,
    vocabulary: int = 49152,
) -> onnx.ModelProto:
    """By default at SmolLM2-135M's size.

    It takes `ids`, `mask`, and each layer's two caches. It gives the logits, and then the caches.
    """
    op, random, width = Builder(dtype), np.random.default_rng(0), heads * size

    def quantized(rows: int, depth: int) -> tuple[Any, Any]:
        packed = random.integers(0, 256, (rows, depth // _BLOCK, _BLOCK // 2), np.uint8)
        return packed, op.normal(rows, depth // _BLOCK, scale=0.2 * depth**-0.5)

    def linear(x: str, depth: int, columns: int) -> Any:
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": _BLOCK}
        return op("MatMulNBits", x, *quantized(columns, depth), domain=_MICROSOFT, **sizes)

    def add_and_normalize(x: str, skip: str) -> tuple[str, str]:
        gain = 1 + op.normal(width)
        name = "SkipSimplifiedLayerNormalization"
        y, _, _, total = op(name, x, skip, gain, outputs=4, domain=_MICROSOFT, epsilon=1e-5)
        return y, total

    lasts = op("Sub", op("ReduceSum", "mask", [1], keepdims=0), 1)
    total = op("Gather", op("Shape", "mask"), 1)
    lengths = [op("Cast", x, to=TensorProto.INT32) for x in (lasts, total)]
    angles = np.arange(_POSITIONS)[:, None] * 1e4 ** np.linspace(0, -1, size // 2)
    tables = [op("Identity", table) for table in (np.cos(angles), np.sin(angles))]
    packed, scales = quantized(vocabulary, width)
    table = packed.reshape(vocabulary, -1)
    blocks = {"bits": 4, "block_size": _BLOCK, "gather_axis": 0, "quantize_axis": 1}
    residual = op("GatherBlockQuantized", table, "ids", scales, domain=_MICROSOFT, **blocks)
    x = op("SimplifiedLayerNormalization", residual, 1 + op.normal(width), epsilon=1e-5)
    pasts, presents = [], []
    for layer in range(layers):
        pasts += [f"keys{layer}", f"values{layer}"]
        qkv = linear(x, width, width + 2 * shared * size)
        x, *caches = op(
            "GroupQueryAttention",
            *(qkv, "", "", *pasts[-2:], *lengths, *tables),
            outputs=3,
            domain=_MICROSOFT,
            num_heads=heads,
            kv_num_heads=shared,
            do_rotary=1,
        )
        presents += caches
        x, residual = add_and_normalize(residual, linear(x, width, width))
        gate = linear(x, width, wide)
        x = op("Mul", op("Mul", gate, op("Sigmoid", gate)), linear(x, width, wide))
        x, residual = add_and_normalize(residual, linear(x, wide, width))

    describe = helper.make_tensor_value_info
    model = op.model(
        linear(x, width, vocabulary),
        describe("ids", TensorProto.INT64, ["batch", "length"]),
        describe("mask", TensorProto.INT64, ["batch", "total"]),
        *[describe(name, op.element_type, ["batch", shared, "past", size]) for name in pasts],
    )
    model.graph.output.extend(describe(name, op.element_type, None) for name in presents)
    model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
    # The builder leaves out the mean and the deviation.
    for node in model.graph.node:
        if node.op_type == "SkipSimplifiedLayerNormalization":
            node.output[1:3] = "", ""
    return model


def empty_caches(model: onnx.ModelProto, capacity: int) -> dict[str, Any]:
    """Return zeros for each cache, at batch size 1."""
    caches = {}
    for info in model.graph.input[2:]:
        tensor = info.type.tensor_type
        shape = 1, tensor.shape.dim[1].dim_value, capacity, tensor.shape.dim[3].dim_value
        caches[info.name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return caches


def states(model: onnx.ModelProto) -> dict[str, str]:
    """Return the input that each cache's output continues."""
    pairs = zip(model.graph.output[1:], model.graph.input[2:], strict=True)
    return {present.name: past.name for present, past in pairs}
