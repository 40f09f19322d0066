"""A small encoder with random weights, as an ONNX model and again in float64 NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortcore_providers import Array

LAYERS, HEADS, WIDTH, HIDDEN, VOCABULARY = 2, 4, 128, 512, 1000

_HEAD_WIDTH = WIDTH // HEADS
_EPSILON = 1e-5
_DENSE_SHAPES = {
    **dict.fromkeys(["query", "key", "value", "merge"], (WIDTH, WIDTH)),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}


def random_weights(random: np.random.Generator) -> dict[str, Array]:
    weights = {"embedding": random.normal(size=(VOCABULARY, WIDTH))}
    for layer in range(LAYERS):
        for name, (rows, columns) in _DENSE_SHAPES.items():
            weights[f"{layer}.{name}.weight"] = random.normal(0, rows**-0.5, (rows, columns))
            weights[f"{layer}.{name}.bias"] = random.normal(0, 0.1, columns)
        for name in ("norm1", "norm2"):
            weights[f"{layer}.{name}.weight"] = random.normal(1, 0.1, WIDTH)
            weights[f"{layer}.{name}.bias"] = random.normal(0, 0.1, WIDTH)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def as_onnx(weights: dict[str, Array]) -> bytes:
    nodes: list[NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def dense(x: str, name: str) -> str:
        return add("Add", add("MatMul", x, f"{name}.weight"), f"{name}.bias")

    def heads(x: str, name: str, *perm: int) -> str:
        return add("Transpose", add("Reshape", dense(x, name), "split"), perm=perm)

    def norm(x: str, residual: str, name: str) -> str:
        total = add("Add", x, residual)
        return add("LayerNormalization", total, f"{name}.weight", f"{name}.bias", epsilon=_EPSILON)

    x = add("Gather", "embedding", "tokens")
    for n in range(LAYERS):
        query, key = heads(x, f"{n}.query", 0, 2, 1, 3), heads(x, f"{n}.key", 0, 2, 3, 1)
        attention = add("Softmax", add("Mul", add("MatMul", query, key), "scale"))
        mixed = add("MatMul", attention, heads(x, f"{n}.value", 0, 2, 1, 3))
        joined = add("Reshape", add("Transpose", mixed, perm=(0, 2, 1, 3)), "join")
        x = norm(dense(joined, f"{n}.merge"), x, f"{n}.norm1")
        x = norm(dense(add("Gelu", dense(x, f"{n}.up")), f"{n}.down"), x, f"{n}.norm2")
    nodes[-1].output[0] = "states"

    constants = {
        **weights,
        "scale": np.array(_HEAD_WIDTH**-0.5, np.float32),
        "split": np.array([0, 0, HEADS, _HEAD_WIDTH], np.int64),
        "join": np.array([0, 0, WIDTH], np.int64),
    }
    graph = helper.make_graph(
        nodes,
        "tiny transformer",
        [helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", "length"])],
        [helper.make_tensor_value_info("states", TensorProto.FLOAT, ["batch", "length", WIDTH])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString()


def in_numpy(weights: dict[str, Array], tokens: Array) -> Array:
    def dense(x: Array, name: str) -> Array:
        return np.asarray(x @ weights[f"{name}.weight"] + weights[f"{name}.bias"])

    def norm(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + _EPSILON)
        return np.asarray(x * weights[f"{name}.weight"] + weights[f"{name}.bias"])

    x = weights["embedding"][tokens].astype(np.float64)
    for n in range(LAYERS):
        query, key, value = (
            dense(x, f"{n}.{name}").reshape(*tokens.shape, HEADS, _HEAD_WIDTH)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(_HEAD_WIDTH))
        mixed = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), value)
        x = norm(x + dense(mixed.reshape(x.shape), f"{n}.merge"), f"{n}.norm1")
        hidden = dense(x, f"{n}.up")
        hidden *= (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
        x = norm(x + dense(hidden, f"{n}.down"), f"{n}.norm2")
    return x
