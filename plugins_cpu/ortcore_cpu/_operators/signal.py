"""Fourier transforms. A complex tensor has a last axis of 2, and a real one a last axis of 1."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore_cpu._table import numpy_kernel
from ortcore_cpu._types import FLOATS
from ortcore_providers import Array


def _samples(x: Array) -> Any:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError("the signal's last axis must have size 1 (real) or 2 (complex)")
    return (x if x.shape[-1] == 1 else x.view(np.result_type(x, np.complex64)))[..., 0]


def _forward(samples: Array, length: int | None, axis: int, onesided: int) -> Array:
    if onesided and samples.dtype.kind == "c":
        raise ValueError("a one-sided transform takes a real signal")
    return _parts((np.fft.rfft if onesided else np.fft.fft)(samples, length, axis))


def _parts(spectrum: Array) -> Array:
    return np.stack([spectrum.real, spectrum.imag], -1)


@numpy_kernel("DFT", types=FLOATS, widen=True)
def transform(
    x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int
) -> Array:
    samples, along = _samples(x), -2 if axis is None else int(axis.item())
    if not -x.ndim <= along < x.ndim - 1 or along == -1:
        raise ValueError(f"axis {along} is not one of the signal's axes")
    size, along = None if length is None else int(length.item()), along % x.ndim
    if not inverse:
        return _forward(samples, size, along, onesided)
    if onesided:
        return np.fft.irfft(samples, size, along)[..., None]
    return _parts(np.fft.ifft(samples, size, along))


@numpy_kernel("STFT", types=FLOATS, widen=True)
def short_time_transform(
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    samples = signal if signal.ndim == 2 else _samples(signal)
    size = samples.shape[1] if window is None else len(window)
    size, stride = size if length is None else int(length.item()), int(step.item())
    if samples.ndim != 2 or stride < 1 or not 0 < size <= samples.shape[1]:
        raise ValueError(
            f"it takes a signal of [batch, length, 1 or 2], a positive step and a frame that fits, "
            f"but the step is {stride} and the frame {size}"
        )
    if window is not None and window.shape != (size,):
        raise ValueError(f"the window must have the frame's length, {size}")
    frames = np.lib.stride_tricks.sliding_window_view(samples, size, 1)[:, ::stride]
    return _forward(frames if window is None else frames * window, None, 2, onesided)


@numpy_kernel("MelWeightMatrix")
def mel_weights(*scalars: Array, output_datatype: int) -> Array:
    """Triangles between whole bins, with corners evenly spaced on HTK's mel scale."""
    bands, length, rate, low, high = (each.item() for each in scalars)
    low, high = 2595 * np.log10(1 + np.array([low, high], np.float64) / 700)
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    bins = np.arange(length // 2 + 1)[:, None]
    if not 0 <= corners[0] <= corners[-1] < len(bins):
        raise ValueError("the edges must rise, and lie between 0 and half the sample rate")
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(
        bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    return np.where(bins == centre, 1, slopes.clip(0))
