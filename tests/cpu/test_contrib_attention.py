"""onnxruntime's attention operators and its rotary embedding."""

import numpy as np
import onnxruntime
import pytest

import ortcore
from tests.support.contrib import (
    assert_all_close,
    assert_as_onnxruntime,
    contrib_model,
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
    if capacity >= max(lengths):  # Unless it is bound, onnxruntime clears a shared cache's tail.
        for cache in caches:
            for item, length in zip(cache, lengths, strict=True):
                item[:, length:] = 0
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


def test_each_row_of_a_wide_rotary_cache_is_one_position():
    """The schema allows head_size / 2 columns. onnxruntime then uses a wrong stride."""
    x, positions, tables = normal(2, 3, 16), np.int64([2]), normal(2, 9, 4)
    settings = {"num_heads": 2, "rotary_embedding_dim": 4}
    want = theirs("RotaryEmbedding", x, positions, *tables[..., :2].copy(), **settings)
    assert_all_close(ours("RotaryEmbedding", x, positions, *tables, **settings), want)


@pytest.mark.parametrize("settings", [{"scale": 2.0}, {"is_packed_batching": 1}], ids=str)
def test_rotary_attributes_that_change_nothing(settings):
    inputs = normal(1, 3, 16), np.int64([[2, 0, 1]]), *normal(2, 9, 4)
    assert_as_onnxruntime("RotaryEmbedding", *inputs, **settings)


def test_the_past_counts_even_if_no_present_is_wanted():
    """Without those outputs, onnxruntime reads past the end of the new keys instead."""
    inputs = *normal(3, 2, 3, 8), None, None, None, *normal(2, 2, 2, 4, 4)
    want = theirs("MultiHeadAttention", *inputs, num_heads=2, outputs=range(3))
    assert_all_close(ours("MultiHeadAttention", *inputs, num_heads=2), want[:1])


@pytest.mark.parametrize("outputs", [range(3), range(4)], ids=["fused", "scores"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "past"),
    [(3, 5, 0), (3, 5, 2), (1, 4, 0), (5, 3, 0), (3, 3, 2), (50, 70, 0)],
)
def test_unidirectional_with_any_number_of_keys(queries, keys, past, masked, outputs):
    mask = masks(queries, past + keys)["keys"] if masked else None
    bias = normal(1, 2, queries, past + keys) if masked else None
    caches = normal(2, 2, 2, past, 4) if past else ()
    inputs = normal(2, queries, 8), *normal(2, 2, keys, 8), None, mask, bias, *caches
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": outputs}
    assert_as_onnxruntime("MultiHeadAttention", *inputs, **settings)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("filter_value", [-1e4, -3.0])
def test_a_fully_masked_row_only_has_its_scores_shifted(filter_value, causal):
    inputs = *normal(3, 2, 5, 8), None, np.int32([0, 3])
    settings = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": filter_value}
    # Near 10,000, float32 values are 0.001 apart.
    assert_as_onnxruntime("MultiHeadAttention", *inputs, tolerance=2e-3, **settings)


@pytest.mark.parametrize(
    ("filter_value", "first_row"), [(-np.inf, [0, 0, 0]), (np.finfo("f").min, [1, 0, 0])]
)
def test_a_fully_masked_row_never_sees_later_tokens(filter_value, first_row):
    """onnxruntime's does, since its causal mask is no lower than these values."""
    inputs = *normal(2, 1, 3, 3), np.eye(3, dtype="f")[None], None, np.int32([[0, 1, 1]])
    settings = {"num_heads": 1, "unidirectional": 1, "mask_filter_value": float(filter_value)}
    (weights,) = ours("MultiHeadAttention", *inputs, **settings)
    np.testing.assert_array_equal(weights[0, :2], [first_row, [0, 1, 0]])


def run_over_the_cache(runtime, proto, feed, caches):
    """Bind each present to the memory of its past, and return the outputs."""
    session = runtime.InferenceSession(proto.SerializeToString())
    values = {name: runtime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for output, index in enumerate(caches, 1):
        binding.bind_ortvalue_output(f"y{output}", values[f"x{index}"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "op_type", ["GroupQueryAttention", "MultiHeadAttention", "DecoderMaskedMultiHeadAttention"]
)
def test_a_shared_cache_keeps_its_unused_tail(op_type):
    fresh, caches, past = normal(3, 2, 1, 16), normal(2, 2, 2, 6, 8), np.int32([2])
    if op_type == "GroupQueryAttention":
        inputs, first = [*fresh, *caches, np.int32([3, 1]), np.int32(4)], 3
        settings = {"kv_num_heads": 2}
    elif op_type == "MultiHeadAttention":
        inputs, first, settings = [*fresh, None, None, None, *caches, past], 6, {}
    else:
        inputs, first = [*fresh, None, None, *caches, past], 5
        settings = {"past_present_share_buffer": 1}
    settings |= {"num_heads": 2, "outputs": range(3)}
    case = *contrib_model(op_type, inputs, **settings), (first, first + 1)
    want = run_over_the_cache(onnxruntime, *case)
    np.testing.assert_array_equal(want[1][:, :, 4:], caches[0, :, :, 4:])
    assert_all_close(run_over_the_cache(ortcore, *case), want)
    assert_all_close(ours(op_type, *inputs, **settings), want)


def test_a_stacked_shared_cache_keeps_its_unused_tail():
    """onnxruntime's CPU kernel has no such form, so the growing cache is the reference."""
    inputs, cache = (normal(2, 1, 5), normal(5, 48), normal(48), None), normal(2, 2, 2, 6, 8)
    settings = {"num_heads": 2, "outputs": (0, 1)}
    y, used = theirs("Attention", *inputs, cache[:, :, :, :2].copy(), **settings)
    want = y, np.concatenate([used, cache[:, :, :, 3:]], 3)
    inputs += cache, None, np.int32([2])
    settings["past_present_share_buffer"] = 1
    assert_all_close(ours("Attention", *inputs, **settings), want)
    case = contrib_model("Attention", inputs, **settings)
    assert_all_close(run_over_the_cache(ortcore, *case, [4]), want)


def test_sharing_means_nothing_without_a_cache():
    inputs = *normal(3, 2, 3, 8), *[None] * 5, np.int32([0])
    assert_as_onnxruntime("MultiHeadAttention", *inputs, num_heads=2, outputs=range(3))
    inputs = normal(2, 3, 4), normal(4, 24), normal(24)
    assert_as_onnxruntime("Attention", *inputs, num_heads=2, past_present_share_buffer=1)


@pytest.mark.parametrize("option", ["plain", "window", "rotary"])
@pytest.mark.parametrize(("tokens", "lengths"), [(1, [7, 5]), (3, [7]), (7, [7, 7])])
def test_a_layer_with_no_keys_of_its_own_reads_the_cache(tokens, lengths, option):
    inputs = grouped_inputs(tokens, lengths, 7)
    inputs[1:3] = [operand[:, :0] for operand in inputs[1:3]]
    if option == "rotary":
        inputs += [normal(60, 8) / 2, normal(60, 8) / 2]
    settings = {"num_heads": 6, "kv_num_heads": 2, "outputs": range(3), **OPTIONS[option]}
    assert_as_onnxruntime("GroupQueryAttention", *inputs, **settings)
