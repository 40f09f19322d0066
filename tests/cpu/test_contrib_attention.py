"""onnxruntime's attention operators and its rotary embedding."""

import numpy as np
import pytest

import ortcore
from tests.support.contrib import (
    assert_all_close,
    assert_as_onnxruntime,
    normal,
    ours,
    reseed,
    theirs,
)

setup_function = reseed


def masks(queries, keys):
    raw = np.ones((2, queries, keys), np.int32)
    raw[0, :, -2:] = raw[1, -1, 1] = 0
    return {
        "none": None,
        "ends": np.int32([keys - 2, keys]),
        "ends and starts": np.int32([keys, keys - 1, 0, 0 if queries > 1 else 2]),
        "keys": raw[:, -1].copy(),
        "queries": raw,
    }


@pytest.mark.parametrize("mask", masks(1, 5))
@pytest.mark.parametrize(
    ("tokens", "past", "causal"), [(19, 0, 0), (5, 0, 1), (1, 6, 1), (3, 4, 1)]
)
def test_attention(tokens, past, causal, mask):
    assert_as_onnxruntime(
        "Attention",
        normal(2, tokens, 10),
        normal(10, 72) / 3,
        normal(72),
        masks(tokens, past + tokens)[mask],
        normal(2, 2, 3, past, 8) if past else None,
        outputs=(0, 1) if past else (0,),
        constant=[1, 2],
        num_heads=3,
        unidirectional=causal,
    )


@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_attention_with_a_bias_and_other_sizes(constant):
    inputs = normal(2, 5, 10), normal(10, 60) / 3, normal(60), np.int32([3, 5]), None
    settings = {"qkv_hidden_sizes": [24, 24, 12], "scale": 0.2, "mask_filter_value": -3.0}
    assert_as_onnxruntime(
        "Attention", *inputs, normal(1, 3, 5, 5), num_heads=3, constant=constant, **settings
    )


def test_a_square_mask_gives_the_rows_of_the_last_queries():
    inputs = normal(2, 3, 10), normal(10, 72), normal(72)
    past, square = normal(2, 2, 3, 2, 8), (normal(2, 1, 7, 7) > -1).astype(np.int32)
    settings = {"num_heads": 3, "outputs": (0, 1)}
    want = theirs("Attention", *inputs, square[:, 0, 2:5, :5].copy(), past, **settings)
    assert_all_close(ours("Attention", *inputs, square, past, **settings), want)


@pytest.mark.parametrize("per_column", [False, True])
def test_quantized_attention(per_column):
    x = (normal(2, 5, 16) * 30 + 120).clip(0, 255).astype(np.uint8)
    weights = (normal(16, 72) * 15).clip(-60, 60).astype(np.int8)
    scales = np.abs(normal(72)) / 100 if per_column else np.float32(0.01)
    zeros = np.full(np.shape(scales), 2, np.int8)
    inputs = (
        x,
        weights,
        normal(72),
        np.float32(0.03),
        scales,
        np.int32([3, 5]),
        np.uint8(120),
        zeros,
    )
    assert_as_onnxruntime("QAttention", *inputs, num_heads=3, constant=[1, 2, 4, 7])


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries"])
@pytest.mark.parametrize(("tokens", "past", "causal"), [(19, 0, 0), (1, 6, 1), (3, 4, 1)])
def test_multi_head_attention(tokens, past, causal, mask):
    assert_as_onnxruntime(
        "MultiHeadAttention",
        *(normal(2, tokens, 24) for _ in range(3)),
        normal(72),
        masks(tokens, past + tokens)[mask],
        normal(2, 1, tokens, past + tokens),
        *(normal(2, 3, past, 8) if past else None for _ in range(2)),
        outputs=(0, 1, 2),
        num_heads=3,
        unidirectional=causal,
    )


def test_cross_attention():
    q, bias = normal(2, 4, 24), normal(60)
    joined, apart = (normal(2, 7, 24), normal(2, 7, 12)), (normal(2, 3, 7, 8), normal(2, 3, 7, 8))
    assert_as_onnxruntime("MultiHeadAttention", q, *joined, bias, num_heads=3, outputs=range(4))
    assert_as_onnxruntime("MultiHeadAttention", q, *apart, normal(72), num_heads=3)


def test_packed_operands_are_the_separate_ones():
    packed = normal(2, 5, 3, 3, 8)
    q, k, v = (packed[:, :, :, index].reshape(2, 5, 24) for index in range(3))
    want = theirs("MultiHeadAttention", q, k, v, num_heads=3)
    assert_all_close(ours("MultiHeadAttention", packed, num_heads=3), want)
    assert_all_close(ours("MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=3), want)


def test_a_cache_with_room_is_the_growing_one():
    inputs = [normal(2, 1, 24) for _ in range(3)] + [None] * 3
    caches, settings = [normal(2, 3, 9, 8) for _ in range(2)], {"num_heads": 3, "outputs": range(3)}
    want = theirs("MultiHeadAttention", *inputs, *(c[:, :, :4].copy() for c in caches), **settings)
    y, *present = ours("MultiHeadAttention", *inputs, *caches, np.int32([4]), **settings)
    assert present[0].shape == caches[0].shape
    assert_all_close([y, *(cache[:, :, :5] for cache in present)], want)


def grouped_inputs(tokens, lengths, capacity, packed=False):
    batch = len(lengths)
    operands = [normal(batch, tokens, heads * 16) for heads in (6, 2, 2)]
    if packed:
        operands = [np.concatenate(operands, -1), None, None]
    caches = [normal(batch, 2, capacity, 16) for _ in range(2)]
    return [*operands, *caches, np.int32(lengths) - 1, np.int32(max(lengths))]


STEPS = {
    "prompt": (53, [53, 53], 0),
    "token": (1, [9, 6], 8),
    "token with room": (1, [9, 6], 12),
    "chunk": (4, [11], 7),
}
OPTIONS = {
    "plain": {},
    "window": {"local_window_size": 3},
    "softcap": {"softcap": 1.5, "scale": 0.4},
    "smooth": {"smooth_softmax": 1},
    "rotary": {"do_rotary": 1},
    "interleaved": {"do_rotary": 1, "rotary_interleaved": 1},
    "both ways": {"causal": 0},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step, option):
    inputs = grouped_inputs(*STEPS[step], packed=option in ("window", "rotary"))
    if "do_rotary" in OPTIONS[option]:
        inputs += [normal(60, 8) / 2, normal(60, 8) / 2]
    settings = {"num_heads": 6, "kv_num_heads": 2, "outputs": range(3), **OPTIONS[option]}
    assert_as_onnxruntime("GroupQueryAttention", *inputs, **settings)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("step", ["prompt", "token", "chunk"])
def test_group_query_attention_with_positions_bias_sinks_and_scores(step, stage):
    tokens, lengths, _ = STEPS[step]
    positions = np.tile(np.arange(tokens) + 3, (len(lengths), 1))
    inputs = [*grouped_inputs(*STEPS[step]), normal(60, 8) / 2, normal(60, 8) / 2, positions]
    inputs += [normal(1, 6, tokens, max(lengths)), normal(6)]
    settings = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "qk_output": stage}
    assert_as_onnxruntime("GroupQueryAttention", *inputs, outputs=range(4), **settings)


def test_padded_queries_leave_the_others_as_they_are():
    settings = {"num_heads": 6, "kv_num_heads": 2, "outputs": range(3)}
    prompt = grouped_inputs(5, [5, 3], 0)
    chunk = [*grouped_inputs(5, [9, 5], 12), *[None] * 9, np.int32([5, 3])]
    for inputs in (prompt, chunk):
        got, want = (run("GroupQueryAttention", *inputs, **settings)[0] for run in (ours, theirs))
        assert_all_close([got[0], got[1, :3]], [want[0], want[1, :3]])


def test_heads_are_normalised_first():
    settings = {"num_heads": 6, "kv_num_heads": 2, "outputs": range(3)}
    inputs, scales = grouped_inputs(*STEPS["chunk"]), [normal(16), normal(16)]
    got = ours("GroupQueryAttention", *inputs, *[None] * 7, *scales, **settings)
    for index, scale in enumerate(scales):
        x = inputs[index].reshape(1, 4, -1, 16)
        inputs[index] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale).reshape(
            1, 4, -1
        )
    assert_all_close(got, theirs("GroupQueryAttention", *inputs, **settings))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[2], [[0, 4, 2], [8, 1, 1]]], ids=["offset", "listed"])
@pytest.mark.parametrize(
    ("shape", "angles", "attributes"),
    [
        ((2, 3, 32), 4, {}),
        ((2, 4, 3, 8), 4, {}),
        ((2, 3, 32), 2, {"num_heads": 4, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, angles, attributes, positions, interleaved):
    inputs = normal(*shape), np.int64(positions), normal(9, angles), normal(9, angles)
    assert_as_onnxruntime("RotaryEmbedding", *inputs, interleaved=interleaved, **attributes)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (5, np.int32([20, 3]), "seqlens_k holds 20"),
        (5, np.int32([3]), "1 elements for a batch of 2"),
        (6, np.int32(2**30), "only 8 past and 1 new"),
        (3, np.zeros((2, 3, 8, 16), np.float32), "cannot take heads"),
        (1, np.zeros((2, 1, 33), np.float32), "does not make 2 heads"),
        (9, np.int64([[60], [0]]), "position 60 is out of range"),
        (10, np.zeros((1, 4, 1, 9), np.float32), "broadcast"),
    ],
)
def test_operands_that_do_not_fit_are_refused(index, value, message):
    inputs = [*grouped_inputs(*STEPS["token"]), normal(60, 8), normal(60, 8), None, None]
    inputs[index] = value
    with pytest.raises(ortcore.OrtError, match=message):
        ours("GroupQueryAttention", *inputs, num_heads=6, kv_num_heads=2, do_rotary=1)
