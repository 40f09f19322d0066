"""MatMulNBits and MatMulBnb4: their int8 activations, their fusions and their exact zeros."""

import numpy as np
import pytest

from tests.support.contrib import assert_as_onnxruntime, contrib_model, theirs
from tests.support.cpu import cpu_session, run_operator, sample
from tests.support.models import model, node, tensor
from tests.support.steps import step_names
from tests.support.windows import assert_near

MICROSOFT = "com.microsoft"


def quantized(depth, columns, bits=4, size=32, seed=0):
    """Return the weights, the scales, and the matrix that they stand for."""
    count = -(-depth // size)
    b = sample((columns, count, size * bits // 8), np.uint8, seed)
    scales = sample((columns, count, 1), seed=seed + 1) / np.float32(2**bits)
    steps = (b[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(columns, count, size)
    return b, scales.ravel(), ((steps - 2 ** (bits - 1)) * scales).reshape(columns, -1).T[:depth]


class Layers:
    """Builds a model of MatMulNBits nodes that read `x`, and keeps their float matrices."""

    def __init__(self):
        self.weights, self.matrices = {}, {}

    def matmul(self, y, x="x", columns=40, size=32):
        b, scales, self.matrices[y] = quantized(64, columns, 4, size, seed=len(self.weights))
        self.weights |= {f"{y}_b": b, f"{y}_scales": scales}
        settings = {"K": 64, "N": columns, "block_size": size, "domain": MICROSOFT}
        return node("MatMulNBits", [x, f"{y}_b", f"{y}_scales"], [y], **settings)

    def model(self, nodes, feed, outputs=("y",)):
        inputs = [tensor(name, array.shape) for name, array in feed.items()]
        results = [tensor(name) for name in outputs]
        return model(nodes, inputs, results, domains=[(MICROSOFT, 1)], **self.weights)


@pytest.mark.parametrize(("bits", "byte", "weight"), [(2, 0xAA, 2), (4, 0x88, 8), (8, 0x80, 128)])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_an_outlier_reaches_only_the_columns_that_weigh_it(bits, byte, weight, rows):
    b = sample((4, 1, 4 * bits), np.uint8)
    b[:3, 0, 0] = byte  # The default zero point, so these columns ignore the first input.
    b[3, 0, 0] = 0
    settings = {"K": 32, "N": 4, "bits": bits, "block_size": 32, "domain": "com.microsoft"}

    def multiply(first):
        a = sample((rows, 32), seed=1)
        a[:, 0] = first
        return run_operator("MatMulNBits", a, b, np.ones(4, "f"), constant=(1, 2), **settings)

    np.testing.assert_array_equal(multiply(1e9)[:, :3], multiply(0)[:, :3])
    np.testing.assert_allclose(multiply(1e9)[:, 3], -1e9 * weight, rtol=1e-5)
    assert (multiply(np.inf)[:, 3] == -np.inf).all()


@pytest.mark.parametrize(("bits", "size"), [(4, 16), (4, 32), (4, 128), (8, 32), (2, 64)])
def test_only_accuracy_level_four_rounds_the_activations(bits, size):
    b, scales, real = quantized(200, 70, bits, size)
    a = sample((9, 200), seed=5)
    settings = {"K": 200, "N": 70, "bits": bits, "block_size": size, "constant": (1, 2)}

    def error(level):
        y = run_operator(
            "MatMulNBits", a, b, scales, domain=MICROSOFT, accuracy_level=level, **settings
        )
        return np.linalg.norm(y - a @ real) / np.linalg.norm(a @ real)

    assert max(map(error, range(4))) < 1e-6
    # Rounding is uniform within a step, which is 1/127 of about 2.4 standard deviations.
    assert error(4) < 7e-3


@pytest.mark.parametrize("magnitude", [1e-35, 1e35])
def test_int8_activations_are_accurate_at_any_magnitude(magnitude):
    b, scales, real = quantized(64, 40)
    a = sample((3, 64), seed=5)
    settings = {"K": 64, "N": 40, "block_size": 32, "accuracy_level": 4, "constant": (1, 2)}
    y = run_operator("MatMulNBits", a * magnitude, b, scales, domain=MICROSOFT, **settings)
    assert np.linalg.norm(y / magnitude - a @ real) < 7e-3 * np.linalg.norm(a @ real)


def test_int8_activations_are_no_less_accurate_than_onnxruntimes():
    b, scales, real = quantized(256, 64)
    a = sample((20, 256), seed=5) ** 3  # Heavy tails, as in a language model.
    settings = {"K": 256, "N": 64, "block_size": 32, "accuracy_level": 4, "constant": (1, 2)}
    got = run_operator("MatMulNBits", a, b, scales, domain=MICROSOFT, **settings)
    (peer,) = theirs("MatMulNBits", a, b, scales, **settings)
    assert np.linalg.norm(got - a @ real) <= 1.01 * np.linalg.norm(peer - a @ real)


@pytest.mark.parametrize("low_bits", [0, 1])
def test_scales_are_narrowed_only_if_that_is_exact(low_bits):
    b, scales, _ = quantized(32, 3)
    scales = (scales.view(np.uint32) & 0xFFFF0000 | low_bits).view(np.float32)
    b[...] = 0x99  # One step above the zero point.
    settings = {"K": 32, "N": 3, "block_size": 32, "domain": MICROSOFT, "constant": (1, 2)}
    y = run_operator("MatMulNBits", np.eye(1, 32, dtype="f"), b, scales, **settings)
    np.testing.assert_array_equal(y[0], scales)


@pytest.mark.parametrize("residual_shape", [(5, 40), (1, 40), (2, 5, 40)], ids=str)
def test_a_bias_a_residual_and_an_activation_are_fused(residual_shape):
    layers, feed = Layers(), {"x": sample((5, 64)), "r": sample(residual_shape, seed=1)}
    nodes = [layers.matmul("m"), node("Add", ["m", "bias"], ["n"]), node("Add", ["r", "n"], ["s"])]
    bias = layers.weights["bias"] = sample(40, seed=2)
    proto = layers.model([*nodes, node("Tanh", ["s"], ["y"])], feed)

    assert step_names(proto) == ["BlockMatMul"]
    want = np.tanh(feed["x"] @ layers.matrices["m"] + bias + feed["r"])
    assert_near(cpu_session(proto).run(None, feed)[0], want)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(
    ("up", "outputs", "matmuls"),
    [
        ({}, ["y"], 1),
        ({"x": "other"}, ["y"], 2),
        ({"size": 64}, ["y"], 2),
        ({"columns": 1}, ["y"], 2),
        ({}, ["y", "up"], 2),
    ],
    ids=["alike", "another input", "other blocks", "broadcast", "read twice"],
)
def test_swiglu_is_one_step_if_its_matrices_match(rows, up, outputs, matmuls):
    layers, feed = Layers(), {"x": sample((rows, 64)), "other": sample((rows, 64), seed=1)}
    nodes = [
        *(layers.matmul("gate"), layers.matmul("up", **up), node("Sigmoid", ["gate"], ["s"])),
        *(node("Mul", ["gate", "s"], ["swish"]), node("Mul", ["up", "swish"], ["y"])),
    ]
    proto = layers.model(nodes, feed, outputs)

    assert step_names(proto).count("BlockMatMul") == matmuls
    gate = feed["x"] @ layers.matrices["gate"]
    want = gate / (1 + np.exp(-gate)) * (feed[up.get("x", "x")] @ layers.matrices["up"])
    assert_near(cpu_session(proto).run(["y"], feed)[0], want)


def test_q_k_and_v_are_one_step():
    layers, feed = Layers(), {"x": sample((2, 5, 64))}
    nodes = []
    for name, perm in zip("qkv", [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)], strict=True):
        nodes += [layers.matmul(name), node("Reshape", [name, "heads"], [f"{name}4"])]
        nodes += [node("Transpose", [f"{name}4"], [f"{name}t"], perm=perm)]
    nodes += [node("MatMul", ["qt", "kt"], ["s"]), node("Softmax", ["s"], ["p"])]
    nodes += [
        node("MatMul", ["p", "vt"], ["o"]),
        node("Transpose", ["o"], ["t"], perm=(0, 2, 1, 3)),
    ]
    layers.weights |= {"heads": np.array([2, 5, 2, 20]), "merged": np.array([2, 5, 40])}
    proto = layers.model([*nodes, node("Reshape", ["t", "merged"], ["y"])], feed)

    assert step_names(proto).count("BlockMatMul") == 1
    q, k, v = ((feed["x"] @ layers.matrices[n]).reshape(2, 5, 2, 20).swapaxes(1, 2) for n in "qkv")
    scores = np.exp(q @ k.swapaxes(2, 3))
    want = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 5, 40)
    assert_near(cpu_session(proto).run(None, feed)[0], want)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "size"), [(128, 64), (96, 64), (48, 256)])
@pytest.mark.parametrize("rows", [1, 9])
def test_four_bit_floats_stay_compressed(kind, depth, size, rows):
    count = depth * 37
    inputs = sample((rows, depth)), sample(count // 2, np.uint8), sample(-(-count // size), seed=1)
    settings = {"K": depth, "N": 37, "block_size": size, "quant_type": kind, "constant": (1, 2)}
    assert_as_onnxruntime("MatMulBnb4", *inputs, **settings)
    assert step_names(contrib_model("MatMulBnb4", inputs, **settings)[0]) == ["BlockMatMul"]
