"""Einsum and the Fourier transforms, against NumPy."""

import numpy as np
import pytest

from tests.support.cpu import sample
from tests.support.lowerings import check_lowered, why_not_lowered


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,j...", [(2, 1, 3, 4), (4, 5)]),
        ("ij,jk->ki", [(2, 1), (3, 4)]),
        ("iji,jj->i", [(3, 2, 3), (2, 2)]),
        ("iii", [(3, 3, 3)]),
        ("ab,cd,bc,->ad", [(2, 3), (4, 5), (3, 4), ()]),
        ("Ba,c", [(2, 3), (4,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    want = np.einsum(equation, *(x.astype(np.float64) for x in operands)).astype(np.float32)
    check_lowered("Einsum", *operands, want=want, ulps=32, equation=equation)


def test_einsum_declines_a_partial_result_that_outgrows_its_operands():
    operands = [sample((2, 2))] * 6
    assert "more axes" in why_not_lowered("Einsum", *operands, equation="ab,ac,ad,bc,bd,cd->")


def parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)


def check_transform(x, length, want, **settings):
    operands = x, np.array(length), np.array(1)
    check_lowered(
        "DFT", *operands, want=want, ulps=1024, constant=[1, 2], shapes=["fixed"], **settings
    )


@pytest.mark.parametrize("length", [1, 7, 400, 2 * 67, 8192])
@pytest.mark.parametrize("inverse", [0, 1])
def test_complex_transform(length, inverse):
    x = sample((2, 300, 3, 2))
    want = (np.fft.ifft if inverse else np.fft.fft)(x @ [1, 1j], length, 1)
    check_transform(x, length, parts(want), inverse=inverse)


@pytest.mark.parametrize("length", [9, 130])
def test_one_sided_transforms(length):
    x = sample((2, 20, 2))
    check_transform(x[..., :1], length, parts(np.fft.rfft(x[..., 0], length, 1)), onesided=1)
    want = np.fft.irfft(x @ [1, 1j], length, 1)[..., None].astype(np.float32)
    check_transform(x, length, want, onesided=1, inverse=1)


def test_short_time_transform():
    x, window = sample((2, 300, 1)), sample((100,), seed=1)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 100, 1)[:, ::30] * window
    want = parts(np.fft.rfft(frames.astype(np.float64)))
    check_lowered("STFT", x, np.array(30), window, want=want, ulps=128, shapes=["fixed"])


def test_a_transform_declines_a_dense_matrix():
    assert "prime factor" in why_not_lowered("DFT", sample((1, 1009, 1)))
