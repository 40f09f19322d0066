"""Fused integer products against the plain ones, and whole quantised models."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import ortcore
from tests.support.cpu import assert_close, cpu_session, sample
from tests.support.models import (
    from_hub,
    minilm_feed,
    minilm_path,
    model,
    node,
    relative_error,
    tensor,
)


def projection(name, columns, by_column=True):
    """Nodes and weights for `name` = x @ w + bias, as onnxruntime's quantiser writes that."""
    w, zero, scale, bias, sums, real, factor, product = (f"{name}{i}" for i in range(8))
    shape = (columns,) if by_column else ()
    weights = {
        w: sample((19, columns), np.int8, ord(name[0])),
        zero: sample(shape, np.int8),
        scale: sample(shape) / 256,
        bias: sample(columns),
    }
    nodes = [
        node("MatMulInteger", ["codes", w, "x_zero", zero], [sums]),
        node("Cast", [sums], [real], to=1),
        node("Mul", ["x_scale", scale], [factor]),
        node("Mul", [real, factor], [product]),
        node("Add", [bias, product], [name]),
    ]
    return nodes, weights


def fused_and_plain(nodes, feed, weights, tmp_path, steps):
    """Return both results, once the fused graph is seen to run as `steps`."""
    nodes = [node("DynamicQuantizeLinear", ["x"], ["codes", "x_scale", "x_zero"]), *nodes]
    inputs = [tensor(name, [None, None, 19] if name == "x" else None) for name in feed]
    proto = model(nodes, inputs, [tensor("y")], 23, **weights)
    options = ortcore.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ortcore.InferenceSession(proto, options, providers=["CPUExecutionProvider"])
    (fused,) = session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [e["args"]["op_name"] for e in events if "op_name" in e.get("args", {})] == steps
    return fused, cpu_session(proto, optimize=False).run(None, feed)[0]


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("residual", [(2, 35, 77), (35, 1), (3, 1, 1, 77)])
def test_scales_bias_residual_and_activation_are_one_step(by_column, residual, tmp_path):
    nodes, weights = projection("p", 77, by_column)
    nodes += [node("Add", ["p", "z"], ["sum"]), node("Gelu", ["sum"], ["y"])]
    feed = {"x": sample((2, 35, 19)), "z": sample(residual, seed=1)}
    steps = ["DynamicQuantizeLinear", "IntegerMatMul"]

    np.testing.assert_array_equal(*fused_and_plain(nodes, feed, weights, tmp_path, steps))


def test_the_projections_of_an_attention_are_one_step(tmp_path):
    nodes, weights = [], {"heads": np.array([0, 0, 3, -1]), "joined": np.array([0, 0, -1])}
    for name, perm in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]:
        more, own = projection(name, 75)
        nodes += [*more, node("Reshape", [name, "heads"], [f"{name}_split"])]
        nodes.append(node("Transpose", [f"{name}_split"], [f"{name}_heads"], perm=perm))
        weights |= own
    nodes += [
        node("MatMul", ["q_heads", "k_heads"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v_heads"], ["mixed"]),
        node("Transpose", ["mixed"], ["by_token"], perm=[0, 2, 1, 3]),
        node("Reshape", ["by_token", "joined"], ["y"]),
    ]
    steps = ["DynamicQuantizeLinear", "IntegerMatMul", "FusedAttention"]

    results = fused_and_plain(nodes, {"x": sample((2, 9, 19)) / 4}, weights, tmp_path, steps)

    assert_close(*results, ulps=256)  # The softmax adds up in another order.


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = [feed]

    def get_next(self):
        return self.feeds.pop() if self.feeds else None


@pytest.mark.parametrize("form", list(quantization.QuantFormat), ids=str)
def test_a_network_from_onnxruntimes_quantiser(form, tmp_path):
    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], pads=[1, 1, 1, 1]),
        node("Relu", ["c"], ["r"]),
        node("Conv", ["r", "depthwise"], ["d"], pads=[1, 1, 1, 1], group=8),
        node("Sigmoid", ["d"], ["s"]),
        node("Add", ["s", "r"], ["sum"]),
        node("MaxPool", ["sum"], ["m"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Concat", ["m", "m"], ["both"], axis=1),
        node("GlobalAveragePool", ["both"], ["g"]),
        node("Flatten", ["g"], ["f"]),
        node("Gemm", ["f", "dense", "offset"], ["y"], transB=1),
    ]
    shapes = {"w": (8, 3, 3, 3), "b": 8, "depthwise": (8, 1, 3, 3), "dense": (10, 16), "offset": 10}
    weights = {name: sample(shape) / 3 for name, shape in shapes.items()}
    feed, path = {"x": sample((4, 3, 12, 12), seed=1)}, tmp_path / "quantized.onnx"
    proto = model(nodes, [tensor("x", [4, 3, 12, 12])], [tensor("y", [4, 10])], 17, **weights)
    settings = {
        "per_channel": True,
        "reduce_range": True,
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(proto, path, Calibration(feed), form, **settings)
    step = next(t for t in onnx.load(path).graph.initializer if t.name == "y_scale")

    (got,) = cpu_session(path).run(None, feed)

    (want,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert np.abs(got - want).max() < 1.5 * onnx.numpy_helper.to_array(step)


def test_minilm_is_as_near_its_float_model_as_on_onnxruntime():
    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    feeds = [minilm_feed([48], seed) for seed in range(6)]
    exact, ours, theirs = (
        np.stack([session.run(None, feed)[0] for feed in feeds])
        for session in (
            onnxruntime.InferenceSession(minilm_path()),
            cpu_session(path),
            onnxruntime.InferenceSession(path),
        )
    )
    assert relative_error(ours, exact) < 1.1 * relative_error(theirs, exact)
