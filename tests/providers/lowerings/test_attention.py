"""ONNX's attention operators, and onnxruntime's."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.contrib import normal, reseed, theirs
from tests.support.lowerings import check_lowered, run_lowered, why_not_lowered

MICROSOFT = {"domain": "com.microsoft"}
pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    reseed()


def check_contrib(op_type, *inputs, outputs=1, **settings):
    want = theirs(op_type, *inputs, outputs=range(outputs), **settings)
    check_lowered(op_type, *inputs, want=want, ulps=64, outputs=outputs, **MICROSOFT, **settings)


@pytest.mark.parametrize("stage", range(4))
def test_attention_with_a_cache_and_a_short_mask(stage):
    operands = normal(2, 3, 16), normal(2, 3, 8), normal(2, 3, 6), normal(3, 4)
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "softcap": 2.0, "is_causal": 1}
    settings |= {"qk_matmul_output_mode": stage, "left_window_size": 2, "outputs": 4}
    settings["softcap"] *= stage != 0  # With a cap, onnx.reference gives stage 1 for stage 0.
    check_lowered("Attention", *operands, normal(2, 2, 2, 4), normal(2, 2, 2, 3), **settings)


def test_attention_ignores_what_padding_holds():
    q, k, v, lengths = normal(2, 2, 3, 4), normal(2, 1, 5, 4), normal(2, 1, 5, 4), np.array([2, 5])
    check_lowered("Attention", q, k, v, None, None, None, lengths, is_causal=1)
    want = run_lowered("Attention", q, k, v, None, None, None, lengths, is_causal=1)
    k[0, :, 2:] = v[0, :, 2:] = np.nan
    check_lowered("Attention", q, k, v, None, None, None, lengths, want=want, is_causal=1)


def test_float16_scores_do_not_overflow():
    q = np.full((1, 1, 2, 4), 300, np.float16)
    check_lowered("Attention", q, q, normal(1, 1, 2, 4).astype(np.float16))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(interleaved):
    x, tables, positions = normal(2, 3, 16), (normal(9, 2), normal(9, 2)), np.array([[8, 0, 3]] * 2)
    settings = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
    check_lowered("RotaryEmbedding", x, *tables, positions, **settings)
    check_contrib("RotaryEmbedding", x, np.array([5]), *tables, **settings)


def grouped(tokens, capacity, lengths):
    caches = [normal(len(lengths), 2, capacity, 16) for _ in range(2)]
    counts = np.int32(lengths) - 1, np.int32(max(lengths))
    return [normal(len(lengths), tokens, 128), None, None, *caches, *counts]


@pytest.mark.parametrize(
    ("tokens", "capacity", "lengths", "settings"),
    [
        (4, 0, [4, 4], {"rotary_interleaved": 1}),
        (1, 4, [5, 3], {"softcap": 1.5, "scale": 0.4}),
        (3, 4, [7], {"local_window_size": 2, "smooth_softmax": 1}),
    ],
)
def test_grouped_attention(tokens, capacity, lengths, settings):
    operands = *grouped(tokens, capacity, lengths), normal(8, 8), normal(8, 8)
    settings = {**settings, "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    check_contrib("GroupQueryAttention", *operands, outputs=3, **settings)


def test_a_shared_cache_is_written_after_each_items_own_tokens():
    operands, settings = grouped(1, 8, [5, 3]), {"num_heads": 4, "kv_num_heads": 2}
    want = [theirs("GroupQueryAttention", *operands, outputs=range(3), **settings)[0]]
    for cache, fresh in zip(operands[3:5], np.split(operands[0][:, 0, 64:], 2, 1), strict=True):
        cache[0, :, 4:] = cache[1, :, 2:] = np.nan
        want.append(cache.copy())
        want[-1][[0, 1], :, [4, 2]] = fresh.reshape(2, 2, 16)
    check_lowered("GroupQueryAttention", *operands, want=want, outputs=3, **MICROSOFT, **settings)


def test_a_cache_that_lacks_past_tokens_is_refused():
    settings = {"num_heads": 4, "kv_num_heads": 2, "shapes": "symbolic", **MICROSOFT}
    with pytest.raises(InvalidArgument):
        run_lowered("GroupQueryAttention", *grouped(1, 2, [5]), **settings)


def test_a_sliding_cache_is_declined():
    settings = {"num_heads": 4, "kv_num_heads": 2, "sliding_window_cache": 1, **MICROSOFT}
    assert "slides" in why_not_lowered("GroupQueryAttention", *grouped(1, 4, [5]), **settings)


@pytest.mark.parametrize("mask", [[5, 3], [[1, 0, 1, 1, 1], [0, 1, 1, 0, 1]]])
def test_multi_head_attention(mask):
    operands = *(normal(2, 3, 8) for _ in range(3)), normal(24), np.int32(mask), normal(1, 2, 3, 5)
    caches = normal(2, 2, 2, 4), normal(2, 2, 2, 4)
    check_contrib(
        "MultiHeadAttention", *operands, *caches, outputs=3, num_heads=2, unidirectional=1
    )


def test_attention_that_projects_its_input():
    operands = normal(2, 3, 8), normal(8, 24) / 4, normal(24), np.int32([5, 4, 0, 1])
    check_contrib("Attention", *operands, normal(2, 2, 2, 2, 4), outputs=2, num_heads=2)


def test_scores_that_are_known_to_be_huge_decline():
    x = np.zeros((1, 2, 8192, 4), np.float32)
    assert "134217728 scores would take far more memory" in why_not_lowered("Attention", x, x, x)
