"""Finds two utterances with silero-vad."""

import numpy as np
import torch
from report import report
from silero_vad import get_speech_timestamps, load_silero_vad

SETTINGS = [(16000, 16), (8000, 16), (16000, 15)]
VOWELS = np.array([[730, 1090, 2440], [270, 2290, 3010], [570, 840, 2410], [530, 1840, 2480]])


def babble(seconds, rate):
    """A voice whose pitch falls, and whose formants glide from one vowel to the next."""
    time = np.arange(int(seconds * rate)) / rate
    pitch = 135 - 15 * time + 10 * np.sin(9 * time)
    harmonics = np.arange(1, 27)[:, None]
    syllables = np.arange(int(5 * seconds) + 1)
    gain = 1 / harmonics
    for formant in VOWELS[syllables % len(VOWELS)].T:
        ratio = harmonics * pitch / np.interp(5 * time, syllables, formant)
        gain = gain / np.hypot(1 - ratio**2, 0.12 * ratio)
    voice = (gain * np.sin(harmonics * 2 * np.pi * np.cumsum(pitch) / rate)).sum(0)
    voice *= np.abs(np.sin(5 * np.pi * time)) ** 0.5
    return 0.5 * voice / np.abs(voice).max()


def detector(rate, opset):
    pause = np.zeros(rate)
    signal = np.concatenate([pause, babble(1, rate), pause, babble(1, rate), pause])
    signal += np.random.default_rng(0).normal(0, 0.002, len(signal))
    audio = torch.from_numpy(signal.astype(np.float32))
    model = load_silero_vad(onnx=True, opset_version=opset)
    return lambda: {
        "rate": rate,
        "timestamps": get_speech_timestamps(audio, model, sampling_rate=rate),
        "probabilities": model.audio_forward(audio, rate).numpy(),
    }


report(**{f"{rate} Hz, opset {opset}": detector(rate, opset) for rate, opset in SETTINGS})
