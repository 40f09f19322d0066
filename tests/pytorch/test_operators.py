"""PyTorch's fast kernels, on the forms that `ortcore check` does not make."""

import itertools

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.pytorch.support import placed, torch_session
from tests.support.contrib import assert_all_close, contrib_model, normal, reseed, theirs
from tests.support.cpu import cpu_session
from tests.support.in_place import bind_in_place
from tests.support.models import model, node, tensor

pytestmark = pytest.mark.pytorch


@pytest.fixture(autouse=True)
def _same_values():
    reseed()


def run(op_type, *inputs, **settings):
    """Run one node, which must have a kernel of its own."""
    proto, feed = contrib_model(op_type, inputs, **settings)
    session = torch_session(proto)
    assert len(session.explain().nodes) == 1
    return session.run(None, feed)


def assert_as_onnxruntime(op_type, *inputs, **settings):
    assert_all_close(run(op_type, *inputs, **settings), theirs(op_type, *inputs, **settings), 1e-4)


@pytest.mark.parametrize("zeros", ["none", "packed", "float"])
@pytest.mark.parametrize(("bits", "k"), [(4, 64), (4, 77), (8, 40), (2, 96)])
def test_block_weights(bits, k, zeros, monkeypatch):
    monkeypatch.setattr("ortcore_torch._operators.matmul._CPU_CHUNK", 400)
    random, n, count = np.random.default_rng(0), 11, -(-k // 32)
    values = random.integers(0, 1 << bits, (n, count * 32))
    points = random.integers(0, 1 << bits, (n, count))

    def packed(x):
        x = np.pad(x, [(0, 0), (0, -x.shape[1] % (8 // bits))]).reshape(n, -1, 8 // bits)
        return (x << np.arange(0, 8, bits)).sum(2).astype(np.uint8)

    given = {"none": None, "packed": packed(points), "float": points.astype(np.float32)}[zeros]
    points = points if given is not None else np.full_like(points, 1 << bits - 1)
    a, scales, bias = normal(2, 3, k), normal(n, count) / (1 << bits), normal(n)
    w = (values - points.repeat(32, 1)) * scales.repeat(32, 1)
    inputs = a, packed(values).reshape(n, count, -1), scales, given, None, bias
    (y,) = run("MatMulNBits", *inputs, constant=range(1, 6), K=k, N=n, bits=bits, block_size=32)
    np.testing.assert_allclose(y, a @ w[:, :k].T + bias, atol=1e-4)


def attention_inputs(tokens, lengths, capacity, packed=False, positions=None):
    q, k, v = (normal(len(lengths), tokens, heads * 32) for heads in (4, 2, 2))
    qkv = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    caches = [normal(len(lengths), 2, capacity, 32) for _ in range(2)]
    sizes = np.int32(lengths) - 1, np.int32(max(lengths))
    return [*qkv, *caches, *sizes, normal(16, 16), normal(16, 16), positions]


HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": (0, 1, 2)}


@pytest.mark.parametrize(
    "settings",
    [{}, {"do_rotary": 1, "scale": 0.3}, {"do_rotary": 1, "rotary_interleaved": 1}]
    + [{"local_window_size": size} for size in (1, 3)],
    ids=str,
)
@pytest.mark.parametrize(
    ("tokens", "lengths", "capacity"),
    [(5, [5, 5], 0), (1, [8, 8], 7), (1, [8, 3], 7), (4, [9], 5), (1, [4], 12), (4, [4], 12)],
    ids=str,
)
def test_grouped_attention(tokens, lengths, capacity, settings):
    inputs = attention_inputs(tokens, lengths, capacity, packed=bool(settings))
    assert_as_onnxruntime("GroupQueryAttention", *inputs, **HEADS, **settings)


@pytest.mark.parametrize(("tokens", "positions"), [(1, [[9], [2]]), (6, [[3]])])
def test_grouped_attention_with_positions(tokens, positions):
    positions = np.arange(tokens) + np.array(positions)
    inputs = attention_inputs(tokens, [6] * len(positions), 6, positions=positions)
    assert_as_onnxruntime("GroupQueryAttention", *inputs, do_rotary=1, **HEADS)


def test_grouped_attention_on_a_padded_prompt_and_on_a_borrowed_cache():
    borrowed = attention_inputs(2, [6], 6)
    borrowed[1] = borrowed[2] = normal(1, 0, 64)
    for inputs in (attention_inputs(5, [5, 2], 0), borrowed):
        proto, feed = contrib_model("GroupQueryAttention", inputs, do_rotary=1, **HEADS)
        assert_all_close(torch_session(proto).run(None, feed), cpu_session(proto).run(None, feed))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (5, np.int32([4]), "seqlens_k holds 4, but the total is 4"),
        (5, np.int32([-1]), "seqlens_k holds -1"),
        (6, np.int32(9), "total_sequence_length is 9, with 3 past and 1 new"),
        (4, np.zeros((1, 2, 4, 32), np.float32), "each cache must have the shape"),
        (9, np.array([[16]]), "beyond the 16 cosines"),
    ],
)
def test_grouped_attention_refuses_what_does_not_fit(index, value, message):
    inputs = attention_inputs(1, [4], 3)
    inputs[index] = value
    with pytest.raises(InvalidArgument, match=message):
        run("GroupQueryAttention", *inputs, do_rotary=1, **HEADS)


def test_a_bound_cache_is_updated_in_place():
    inputs = attention_inputs(1, [4], 12)
    proto, feed = contrib_model("GroupQueryAttention", inputs, **HEADS)
    y, keys, _ = theirs("GroupQueryAttention", *inputs, **HEADS)
    session, before = torch_session(proto), feed["x3"].copy()
    binding, values = bind_in_place(session, feed, {"y1": "x3", "y2": "x4"}, place=placed)

    session.run_with_iobinding(binding)

    # A cache that is computed elsewhere has zeros after its last token.
    before[:, :, 3] = keys[:, :, 3]
    np.testing.assert_array_equal(values["x3"].numpy(), before)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], y, atol=1e-5)


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_fused_attention_keeps_nan_as_its_parts_do(zero_nan, spoiled, number):
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("IsNaN", ["weights"], ["bad"]),
        node("Where", ["bad", "zero", "weights"], ["safe"]),
        node("MatMul", ["safe" if zero_nan else "weights", "v"], ["y"]),
    ]
    feed = {name: normal(1, 2, 4, 4) for name in ("q", "k", "v", "mask")}
    feed["k"][..., 0] = 1  # So that an infinity in Q makes all of a row's scores infinite.
    feed[spoiled][0, 0, 1, : 4 if spoiled == "mask" else 1] = number
    inputs = [tensor(name, x.shape) for name, x in feed.items()]
    session = torch_session(model(nodes, inputs, [tensor("y")], zero=np.float32(0)))
    with np.errstate(all="ignore"):
        scores = feed["q"] @ feed["k"].mT + feed["mask"]
        weights = np.exp(scores - scores.max(3, keepdims=True))
        weights /= weights.sum(3, keepdims=True)
        want = (np.nan_to_num(weights) if zero_nan else weights) @ feed["v"]
    np.testing.assert_allclose(session.run(None, feed)[0], want, atol=1e-5)


WINDOWS = [
    {"pads": list(pads), "strides": [stride, 1]}
    for pads, stride in itertools.product([(1, 1, 1, 1), (2, 0, 0, 2), (0, 1, 2, 1)], [1, 2, 5])
] + [{"auto_pad": "SAME_LOWER", "strides": [2, 2]}]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_windows(window):
    x, pool = normal(2, 4, 8, 7), {"domain": "", "kernel_shape": [3, 3], **window}
    assert_as_onnxruntime("Conv", x, normal(6, 2, 3, 3), normal(6), group=2, **pool)
    assert_as_onnxruntime("ConvTranspose", x, normal(4, 3, 3, 3), normal(6), group=2, **pool)
    assert_as_onnxruntime("AveragePool", x, count_include_pad=1, **pool)
    for op_type, ceil_mode in itertools.product(["MaxPool", "AveragePool"], [0, 1]):
        assert_as_onnxruntime(op_type, x, ceil_mode=ceil_mode, **pool)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_integers_on_both_sides_of_the_top_bit(dtype):
    most = np.iinfo(dtype).max
    b = np.array([0, 1, most // 2, most // 2 + 1, most], dtype)
    ufuncs = {"Sub": np.subtract, "Mul": np.multiply, "Less": np.less, "Max": np.maximum}
    for op_type, ufunc in ufuncs.items():
        (y,) = run(op_type, b[:, None], b, domain="")
        np.testing.assert_array_equal(y, ufunc(b[:, None], b), strict=True)
