"""Linear attention and the operators around it, against onnxruntime and against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from ortcore.errors import InvalidArgument, NotImplemented
from ortcore.testing import assert_no_copies
from tests.support.contrib import (
    assert_all_close,
    assert_as_onnxruntime,
    contrib_model,
    normal,
    ours,
    reseed,
)
from tests.support.cpu import cpu_session, run_operator
from tests.support.in_place import bind_in_place
from tests.support.models import model, node, tensor
from tests.support.steps import step_names

BOTH = {"outputs": (0, 1)}


@pytest.fixture(autouse=True)
def _seeded():
    reseed()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def attention_inputs(tokens, heads=(2, 2, 2), depth=8, width=5, rule="gated_delta", wide=False):
    """`heads` counts those of Q, K and V. `wide` gives a decay for each row, and a single beta."""
    q, k = (normal(2, tokens, count * depth) / np.float32(depth**0.5) for count in heads[:2])
    decay = -sigmoid(normal(2, tokens, heads[2] * (depth if wide else 1)))
    beta = sigmoid(normal(2, tokens, 1 if wide else heads[2]))
    v, past = normal(2, tokens, heads[2] * width), normal(2, heads[2], depth, width)
    return [q, k, v, past, decay if "gated" in rule else None, beta if "delta" in rule else None]


def recurrence(q, k, v, past, decay, beta):
    """Return the output, the last state, and every state."""
    batch, heads, depth, width = past.shape
    tokens, outputs = q.shape[1], max(heads, q.shape[2] // depth)
    y, states = (
        np.zeros((batch, tokens, outputs, width)),
        np.zeros((batch, tokens, *past.shape[1:])),
    )
    state = past.astype(np.float64)

    def split(x, size, count):
        x = x.reshape(batch, -1, size)
        return x.repeat(count // x.shape[1], 1)

    for t in range(tokens):
        key, update = split(k[:, t], depth, heads), split(v[:, t], width, heads)
        if decay is not None:
            state = state * np.exp(decay[:, t]).reshape(batch, heads, -1, 1)
        if beta is not None:
            update = beta[:, t, :, None] * (update - np.einsum("bhd,bhdw->bhw", key, state))
        states[:, t] = state = state + key[..., None] * update[:, :, None]
        shared = state.repeat(outputs // heads, 1)
        y[:, t] = np.einsum("bhd,bhdw->bhw", split(q[:, t], depth, outputs), shared) / depth**0.5
    results = y.reshape(batch, tokens, outputs * width), state, states
    return [result.astype(np.float32) for result in results]


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("heads", [(2, 2, 2), (6, 2, 2), (2, 2, 4), (4, 1, 2)])
@pytest.mark.parametrize(("tokens", "width", "wide"), [(1, 5, False), (7, 85, True)])
def test_linear_attention(rule, heads, tokens, width, wide):
    inputs = attention_inputs(tokens, heads, 8, width, rule, wide)
    settings = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, **BOTH}
    assert_all_close(ours("LinearAttention", *inputs, **settings), recurrence(*inputs)[:2])
    assert_as_onnxruntime("LinearAttention", *inputs, **settings)


def test_no_past_state_a_scale_and_an_unused_gate():
    q, k, v, _, decay, beta = attention_inputs(3)
    settings = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "delta", "scale": 0.3, **BOTH}
    assert_as_onnxruntime("LinearAttention", q, k, v, None, decay, beta, **settings)


@pytest.mark.parametrize(("tokens", "outputs"), [(0, 3), (5, 3), (1030, 2)])
def test_standard_linear_attention_with_its_own_value_heads(tokens, outputs):
    inputs = attention_inputs(tokens, (2, 2, 4), width=70)
    settings = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "outputs": outputs}
    got = run_operator("LinearAttention", *inputs, **settings)
    assert_all_close(got, recurrence(*inputs)[:outputs])


def test_float16_activations_keep_a_float32_state():
    inputs = [x if i == 3 else x.astype(np.float16) for i, x in enumerate(attention_inputs(4))]
    y, state = run_operator("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=2, outputs=2)
    want = recurrence(*(x.astype(np.float32) for x in inputs))
    assert_all_close([y], [want[0].astype(np.float16)], 1e-3)
    assert_all_close([state], want[1:2])


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (2, 3, 15), "the query has a width of 15"),
        (1, (2, 4, 16), "the key has the shape"),
        (1, (2, 3, 24), "3 key heads do not divide 2"),
        (3, (2, 2, 5, 8), "past_state has the shape"),
        (4, (2, 3, 3), "decay has a width of 3 where 2 or 16"),
        (5, (2, 3, 3), "beta has a width of 3"),
    ],
)
def test_attention_operands_that_do_not_fit_are_refused(index, shape, message):
    inputs = attention_inputs(3)
    inputs[index] = normal(*shape)
    with pytest.raises(InvalidArgument, match=message):
        ours("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=2)


def test_a_missing_gate_and_a_window_of_states_are_refused():
    inputs, heads = attention_inputs(3), {"q_num_heads": 2, "kv_num_heads": 2}
    with pytest.raises(NotImplemented, match="needs the input beta"):
        ours("LinearAttention", *inputs[:5], **heads)
    with pytest.raises(NotImplemented, match="state_window is 2"):
        ours("LinearAttention", *inputs, **heads, state_window=2)


def convolve(x, weight, bias, past, dilation=1):
    joined, length = np.concatenate([past, x], 2), x.shape[2]
    starts = range(0, weight.shape[2] * dilation, dilation)
    y = sum(weight[..., tap] * joined[..., at : at + length] for tap, at in enumerate(starts))
    return [y + bias[:, None], joined[..., length:]]


@pytest.mark.parametrize(("channels", "length"), [(3, 0), (530, 1), (3, 2), (21, 40)])
@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (4, 1), (3, 2)])
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_causal_convolution(channels, length, taps, dilation, constant):
    x, past = normal(2, channels, length), normal(2, channels, (taps - 1) * dilation)
    inputs = x, normal(channels, 1, taps), normal(channels), past
    settings = {"dilation": dilation, "constant": constant}
    want = convolve(*inputs, dilation)
    assert_all_close(run_operator("CausalConvWithState", *inputs, outputs=2, **settings), want)
    if length:
        assert_as_onnxruntime("CausalConvWithState", *inputs, activation="silu", **settings, **BOTH)
        assert_as_onnxruntime("CausalConvWithState", *inputs[:2], dilation=dilation, **BOTH)


@pytest.mark.parametrize("channels", [(6,), (2, 3)])
@pytest.mark.parametrize("length", [1, 9])
def test_channels_last_convolution(channels, length):
    inputs = normal(2, length, *channels), normal(6, 1, 4), normal(6), normal(2, 3, *channels)
    assert_as_onnxruntime("CausalConvWithState", *inputs, channels_last=1, **BOTH)


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (1, (5, 1, 3), "the weight"),
        (1, (4, 1, 0), "one tap"),
        (2, (1,), "the bias has"),
        (3, (2, 4, 3), "past_state has"),
    ],
)
def test_convolution_operands_that_do_not_fit_are_refused(index, shape, message):
    inputs = [normal(2, 4, 5), normal(4, 1, 3), normal(4), normal(2, 4, 2)]
    inputs[index] = normal(*shape)
    with pytest.raises(InvalidArgument, match=message):
        ours("CausalConvWithState", *inputs)


def test_a_convolution_reads_through_a_transpose():
    x, weight, bias, past = normal(2, 7, 5), normal(5, 1, 3), normal(5), normal(2, 5, 2)
    nodes = [
        node("Transpose", ["x"], ["t"], perm=[0, 2, 1]),
        node("CausalConvWithState", ["t", "w", "b", "s"], ["y", "state"], domain="com.microsoft"),
    ]
    outputs = [tensor("y", None), tensor("state", None)]
    weights = {"w": weight, "b": bias, "s": past}
    proto = model(nodes, [tensor("x", x.shape)], outputs, domains=[("com.microsoft", 1)], **weights)
    assert step_names(proto) == ["CausalConvWithState"]
    want = convolve(x.swapaxes(1, 2), weight, bias, past)
    assert_all_close(cpu_session(proto).run(None, {"x": x}), want)


@pytest.mark.parametrize("op_type", ["LinearAttention", "CausalConvWithState"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_bound_state_is_updated_in_place(op_type, tokens):
    if op_type == "LinearAttention":
        inputs, oracle = attention_inputs(tokens, width=70), recurrence
        settings = {"q_num_heads": 2, "kv_num_heads": 2}
    else:
        inputs = [normal(2, 9, tokens), normal(9, 1, 4), normal(9), normal(2, 9, 3)]
        oracle, settings = convolve, {}
    proto, feed = contrib_model(op_type, inputs, **settings, **BOTH)
    session = cpu_session(proto)
    inputs[3] = inputs[3].copy()
    binding, _ = bind_in_place(session, feed, {"y1": "x3"})
    for _ in range(3):
        with assert_no_copies():
            session.run_with_iobinding(binding)
        y, inputs[3] = oracle(*inputs)[:2]
        assert_all_close([binding.get_outputs()[0].numpy(), feed["x3"]], [y, inputs[3]])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float16, 1e-3)])
def test_gates(dtype, tolerance):
    a, b = (10 * normal(2, 3, 5)).astype(dtype), normal(2, 3, 5).astype(dtype)
    inputs = a, normal(5), normal(5), b
    want = inputs[2] * np.logaddexp(0, a + inputs[1]), sigmoid(b.astype(np.float32))
    got = ours("LinearAttentionGate", *inputs, **BOTH)
    assert_all_close(got, [each.astype(dtype) for each in want], tolerance)
    assert_as_onnxruntime("LinearAttentionGate", *inputs, tolerance=tolerance, **BOTH)
    assert_as_onnxruntime("LinearAttentionGate", *inputs[:3], tolerance=tolerance)


@pytest.mark.parametrize("activation", ["silu", "swish", "sigmoid"])
def test_gated_normalization(activation):
    x, scale, gate = normal(2, 3, 38), normal(19), normal(2, 3, 38)
    heads = x.reshape(-1, 19)
    normalized = heads / np.sqrt((heads**2).mean(1, keepdims=True) + 0.1) * scale
    want = normalized.reshape(x.shape) * sigmoid(gate) * (1 if activation == "sigmoid" else gate)
    settings = {"activation": activation, "epsilon": 0.1}
    assert_all_close(ours("GatedRMSNorm", x, scale, gate, **settings), [want])
    assert_as_onnxruntime("GatedRMSNorm", x, scale, gate, **settings)
    with pytest.raises(InvalidArgument, match="does not divide"):
        ours("GatedRMSNorm", x, scale[:4], gate)
    with pytest.raises(InvalidArgument, match="the gate has the shape"):
        ours("GatedRMSNorm", x, scale, gate[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("p", "axis"), [(1, -1), (2, -1), (1, 0), (2, 1)])
def test_lp_normalization_keeps_zeros_and_does_not_overflow(dtype, p, axis):
    x = (normal(3, 9, 21) * np.float32([0, 1e30, 1e-30])[:, None, None]).astype(dtype)
    norms = np.linalg.norm(x.astype(np.float64), p, axis, keepdims=True)
    want = x.astype(np.float64) / np.where(norms, norms, 1)
    got = run_operator("LpNormalization", x, p=p, axis=axis)
    assert got.dtype == dtype
    np.testing.assert_allclose(
        got.astype(float), want, 4 * float(ml_dtypes.finfo(dtype).eps), 1e-37
    )
