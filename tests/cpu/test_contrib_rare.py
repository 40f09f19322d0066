"""onnxruntime's less common operators, against onnxruntime, or NumPy where it has no kernel."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument, InvalidGraph
from tests.support.contrib import (
    assert_all_close,
    assert_as_onnxruntime,
    normal,
    ours,
    reseed,
    theirs,
)
from tests.support.cpu import sample

WORDS = np.array([["", "a", "ab"], ["abc", "naïve 語", "😀 four"]], object)


@pytest.fixture(autouse=True)
def _seeded():
    reseed()


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64, object])
@pytest.mark.parametrize("settings", [{}, {"seed": 42, "positive": 0}])
def test_hashes(dtype, settings):
    x = WORDS if dtype is object else sample((2, 3), dtype)
    assert_as_onnxruntime("MurmurHash3", x, tolerance=0, **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(dtype, metric):
    assert_as_onnxruntime("CDist", sample((5, 7), dtype), sample((3, 7), dtype, 1), metric=metric)


def test_inverse():
    assert_as_onnxruntime("Inverse", normal(2, 3, 3) + 4 * np.eye(3, dtype=np.float32))


def decoder_inputs(beams):
    """Two items of two beams, with 3 past tokens in caches of 6."""
    caches = [normal(4, 2, 6, 8) for _ in range(2)]
    mask = np.ones((4, 4), np.int32)
    mask[1, 0] = 0
    fresh = [normal(4, 1, 16) for _ in range(3)]
    width = None if beams is None else np.int32([2])
    return [*fresh, mask, normal(1, 2, 1, 4), *caches, np.int32([3]), width, beams, normal(48)]


DECODER = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": (0, 1, 2)}


@pytest.mark.parametrize("beams", [None, (sample((2, 2, 6), np.int32) & 1)])
def test_a_decoder_attends_to_its_own_beams(beams):
    inputs = decoder_inputs(beams)
    assert_as_onnxruntime("DecoderMaskedMultiHeadAttention", *inputs, **DECODER)
    packed = np.concatenate(inputs[:3], -1), None, None, *inputs[3:]
    got = ours("DecoderMaskedMultiHeadAttention", *packed, **DECODER)
    assert_all_close(got, theirs("DecoderMaskedMultiHeadAttention", *inputs, **DECODER))


def test_a_decoder_attends_to_its_encoder():
    inputs = normal(2, 1, 16), normal(2, 2, 5, 8), normal(2, 2, 5, 8)
    settings = {"num_heads": 2, "scale": 0.2, "output_qk": 1, "outputs": (0, 3)}
    assert_as_onnxruntime("DecoderMaskedMultiHeadAttention", *inputs, **settings)


@pytest.mark.parametrize(
    ("beams", "message"),
    [(np.full((2, 2, 6), 2), "beam 2 is not among 2"), (np.zeros((2, 2, 2)), "3 past tokens")],
)
def test_beams_that_do_not_fit_are_refused(beams, message):
    with pytest.raises(InvalidArgument, match=message):
        ours("DecoderMaskedMultiHeadAttention", *decoder_inputs(beams.astype(np.int32)), **DECODER)


@pytest.mark.parametrize(("past", "width"), [(0, 8), (3, 8), (3, 4)])
def test_attention_rotates_queries_and_keys_as_gpt_neox_does(past, width):
    x, w, bias, cache = normal(2, 5, 6), normal(6, 48) / 3, normal(48), normal(2, 2, 2, past, 8)
    q, k, v = (x.astype(float) @ w + bias).reshape(2, 5, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    half = width // 2
    turn = np.exp(1j * np.arange(past, past + 5)[:, None] * 1e4 ** -(np.arange(half) / half))
    for heads in (q, k):
        z = (heads[..., :half] + 1j * heads[..., half:width]) * turn
        heads[..., :width] = np.concatenate([z.real, z.imag], -1)
    present = np.concatenate([cache, [k, v]], 3)
    weights = np.exp(q @ present[0].mT / 8**0.5) * np.tri(5, past + 5, past)
    y = (weights / weights.sum(-1, keepdims=True) @ present[1]).swapaxes(1, 2).reshape(2, 5, 16)

    settings = {"num_heads": 2, "unidirectional": 1, "do_rotary": 1, "outputs": (0, 1)}
    if width != 8:
        settings["rotary_embedding_dim"] = width
    got = ours("Attention", x, w, bias, None, cache if past else None, **settings)
    assert_all_close(got, [np.float32(y), np.float32(present)])


@pytest.mark.parametrize("op_type", ["BeamSearch", "AttnLSTM"])
def test_an_operator_that_is_missing_is_refused_by_name(op_type):
    with pytest.raises(InvalidGraph, match=f"'tested'.*'{op_type}'.*'com.microsoft'. Install"):
        ours(op_type, normal(2))
