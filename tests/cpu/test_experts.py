"""MoE, QMoE and GatedAdd, against onnxruntime and against NumPy."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument, InvalidGraph, NotImplemented
from tests.support.contrib import (
    RANDOM,
    assert_all_close,
    assert_as_onnxruntime,
    contrib_model,
    normal,
    ours,
    reseed,
    theirs,
)
from tests.support.steps import step_names

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
QUANTIZED_WEIGHTS = (2, 3, 4, 5, 6, 7, 11, 12)


@pytest.fixture(autouse=True)
def _seeded():
    reseed()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(gate, up):
    return gate * sigmoid(gate) * up


def mixture(x, logits, first, first_bias, down, down_bias, k=2, activate=swiglu):
    """Run every expert on every token, and weigh the chosen ones by their logits' softmax."""
    projected = np.einsum("th,eih->tei", x.astype(np.float64), first) + first_bias
    hidden = activate(projected[..., ::2], projected[..., 1::2])
    results = np.einsum("tei,ehi->teh", hidden, down) + down_bias
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -k, None])
    return np.einsum("te,teh->th", shares / shares.sum(1, keepdims=True), results).astype(x.dtype)


def pack(values, bits):
    per_byte = 8 // bits
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % per_byte)])
    groups = values.reshape(*values.shape[:-1], -1, per_byte)
    return (groups << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def quantized(shape, bits, block_size, has_zeros):
    """Return packed weights, scales and zero points, and the numbers that they stand for."""
    values = RANDOM.integers(0, 2**bits, shape)
    blocks = (*shape[:2], shape[2] // block_size) if block_size else shape[:2]
    scales = normal(*blocks) / 2**bits / 2
    zeros = RANDOM.integers(0, 2**bits, blocks) if has_zeros else np.full(blocks, 2 ** (bits - 1))

    def spread(x):
        return x.repeat(block_size, 2) if block_size else x[..., None]

    real = (values - spread(zeros)) * spread(scales)
    return pack(values, bits), scales, pack(zeros, bits) if has_zeros else None, real


def quantized_case(tokens, width=64, inner=96, bits=(4, 4), block_size=32, has_zeros=False):
    """Return QMoE's inputs, its attributes, and its result."""
    x, logits = normal(tokens, width), normal(tokens, 5)
    first = quantized((5, 2 * inner, width), bits[0], block_size, has_zeros)
    down = quantized((5, width, inner), bits[1], block_size, has_zeros)
    biases = normal(5, 2 * inner), normal(5, width)
    inputs = [x, logits, *first[:2], biases[0], *down[:2], biases[1], *[None] * 3]
    settings = {**SWIGLU, "expert_weight_bits": bits[0], "constant": QUANTIZED_WEIGHTS}
    settings |= {"block_size": block_size} if block_size else {}
    settings |= {"fc2_expert_weight_bits": bits[1]} if bits[1] != bits[0] else {}
    want = mixture(x, logits, first[3], biases[0], down[3], biases[1])
    return [*inputs, first[2], down[2]], settings, want


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_experts(activation, normalize):
    settings = {"k": 2, "activation_type": activation, "normalize_routing_weights": normalize}
    if gated := activation == "swiglu":
        settings |= {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7}
        settings |= {"activation_beta": 1.0}
    width = 12 if gated else 6
    layers = normal(4, width, 8), normal(4, width), normal(4, 8, 6), normal(4, 8)
    assert_as_onnxruntime("MoE", normal(2, 5, 8), normal(10, 4), *layers, **settings)


@pytest.mark.parametrize(
    ("index", "shape"), [(0, (4, 1, 8)), (1, (6,)), (1, (4, 1)), (2, (4, 1, 6)), (3, (8, 8))]
)
def test_the_layers_of_experts_are_not_broadcast(index, shape):
    layers = [normal(4, 6, 8), normal(4, 6), normal(4, 8, 6), normal(4, 8)]
    layers[index] = normal(*shape)
    with pytest.raises(InvalidArgument, match=f"FC{index // 2 + 1}'s .* must be"):
        ours("MoE", normal(5, 8), normal(5, 4), *layers)


def test_the_three_layouts_of_swiglu_agree():
    x, logits, down = normal(5, 8), normal(5, 3), normal(3, 8, 6)
    gate, linear = normal(3, 6, 8), normal(3, 6, 8)
    gated = {"activation_type": "swiglu"}
    interleaved = np.stack([gate, linear], 2).reshape(3, 12, 8)
    want = theirs("MoE", x, logits, interleaved, None, down, swiglu_fusion=1, **gated)
    joined = np.concatenate([gate, linear], 1)
    assert_all_close(ours("MoE", x, logits, joined, None, down, swiglu_fusion=2, **gated), want)
    for name in ("swiglu", "silu"):
        got = ours("MoE", x, logits, gate, None, down, None, linear, activation_type=name)
        assert_all_close(got, want)


def geglu(gate, up):
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def limited_afterwards(gate, up):
    return np.minimum(gate * sigmoid(gate), 0.5) * up.clip(-0.5, 0.5)


@pytest.mark.parametrize("tokens", [0, 1, 70])
@pytest.mark.parametrize(
    ("activate", "settings"),
    [
        (swiglu, {}),
        (geglu, {"activation_type": "geglu"}),
        (limited_afterwards, {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1}),
    ],
)
def test_gated_activations(tokens, activate, settings):
    layers = normal(5, 70, 40) / 4, normal(5, 70), normal(5, 40, 35) / 4, normal(5, 40)
    inputs = normal(tokens, 40), normal(tokens, 5), *layers
    got = ours("MoE", *inputs, **{**SWIGLU, **settings}, normalize_routing_weights=1)
    assert_all_close(got, [mixture(*inputs, activate=activate)])


def test_squared_relu():
    x, identity = normal(3, 4), np.eye(4, dtype=np.float32)[None]
    got = ours("MoE", x, normal(3, 1), identity, None, identity, activation_type="relu2")
    assert_all_close(got, [np.maximum(x, 0) ** 2])


@pytest.mark.parametrize("k", [1, 2, 4])
def test_tied_logits_choose_the_experts_that_onnxruntime_does(k):
    logits = RANDOM.integers(0, 2, (20, 5)).astype(np.float32)
    assert_as_onnxruntime("MoE", normal(20, 8), logits, normal(5, 6, 8), None, normal(5, 8, 6), k=k)
    (x, _, *layers), settings, _ = quantized_case(20)
    assert_as_onnxruntime("QMoE", x, logits, *layers, **settings | {"k": k}, tolerance=1e-4)


def test_only_the_chosen_experts_reach_a_token():
    x, weights = normal(3, 4), np.stack([np.eye(4, dtype=np.float32)] * 3)
    weights[1] = np.nan
    logits = np.float32([[2, 1, 0], [0, -np.inf, 1], [0, 1, np.nan]])
    settings = {"activation_type": "identity", "normalize_routing_weights": 1}
    (y,) = ours("MoE", x, logits, weights, None, weights, **settings)
    np.testing.assert_array_equal(y, [x[0], x[1], [np.nan] * 4])


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block_size", [0, 16, 32])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantized_experts(tokens, bits, block_size, has_zeros):
    inputs, settings, want = quantized_case(tokens, 64, 96, (bits, bits), block_size, has_zeros)
    assert_all_close(ours("QMoE", *inputs, **settings), [want], 1e-4)
    # For some of these formats, onnxruntime quantises the activations whatever the accuracy level.
    assert_mostly_equal(theirs("QMoE", *inputs, **settings)[0], want)


def assert_mostly_equal(got, want):
    """Rounding to int8 costs under 1% of the result in each of the two layers."""
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize("constant", [QUANTIZED_WEIGHTS, ()])
def test_layers_of_odd_sizes_and_different_widths(constant):
    inputs, settings, want = quantized_case(9, 20, 7, (4, 8), 0, has_zeros=True)
    assert_all_close(ours("QMoE", *inputs, **{**settings, "constant": constant}), [want], 1e-4)


def test_accuracy_level_four_allows_int8():
    inputs, settings, want = quantized_case(23)
    assert_mostly_equal(ours("QMoE", *inputs, **settings, accuracy_level=4)[0], want)


def test_quantized_experts_with_a_third_layer_in_float16():
    x, logits = normal(6, 32).astype(np.float16), normal(6, 3).astype(np.float16)
    layers = [quantized((3, 32, 32), 4, 16, has_zeros=False) for _ in range(3)]
    operands = [each for w, s, *_ in layers for each in (w, s.astype(np.float16), None)]
    settings = {"activation_type": "silu", "k": 2, "block_size": 16, "constant": range(2, 11)}
    (gate, down, up) = (layer[3] for layer in layers)
    want = mixture(x, logits, np.stack([gate, up], 2).reshape(3, 64, 32), 0, down, 0)
    assert_all_close(ours("QMoE", x, logits, *operands, **settings), [want], 5e-3)


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("has_router_weights", [False, True])
def test_routing_weights_of_quantized_experts(normalize, has_router_weights):
    inputs, settings, _ = quantized_case(7)
    inputs += [None, np.exp(normal(7, 5))] * has_router_weights
    settings |= {"normalize_routing_weights": normalize, "tolerance": 1e-4}
    assert_as_onnxruntime("QMoE", *inputs, **settings)


def test_quantized_experts_are_one_native_step():
    inputs, settings, _ = quantized_case(1)
    assert step_names(contrib_model("QMoE", inputs, **settings)[0]) == ["MoE"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_size": 16}, NotImplemented, r"FC1's scales must be \[5, 192, 4\]"),
        ({"block_size": 2**40}, NotImplemented, "cannot form blocks"),
        ({"expert_weight_bits": 3}, NotImplemented, "3 bits"),
        ({"quant_type": "fp4"}, NotImplemented, "quant_type is 'fp4'"),
        ({"weights_prepacked": 1}, NotImplemented, "another device"),
        ({"k": 6}, InvalidArgument, "k is 6, but must be from 1 to 5"),
        ({"swiglu_fusion": 0}, InvalidArgument, "either FC3"),
    ],
)
def test_quantized_experts_that_cannot_run_are_refused(changes, error, message):
    inputs, settings, _ = quantized_case(1)
    with pytest.raises(error, match=message):
        ours("QMoE", *inputs, **{**settings, **changes})


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 2e-3)])
def test_gated_add(dtype, tolerance):
    x, y, gate = (normal(2, 3, width).astype(dtype) for width in (5, 5, 1))
    assert_as_onnxruntime("GatedAdd", x, y, gate, tolerance=tolerance)
    weight = normal(5, 1).astype(dtype)
    assert_all_close(
        ours("GatedAdd", x, y, y, weight), [x + y * sigmoid(y @ weight)], 2 * tolerance
    )
    with pytest.raises(InvalidGraph, match="the gate must have shape"):
        ours("GatedAdd", x, y, y)
