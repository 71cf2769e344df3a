"""From a waveform to the log-mel features that Whisper hears."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor

RATE = 16_000  # samples a second
FRAME, HOP = 400, 160  # samples
PAUSE = RATE // 5  # long audio is cut in the quietest stretch of this many samples


def mono(waveform: Any, rate: int) -> Any:
    """One channel of floats at `RATE`, from `(samples,)` or `(samples, channels)`."""
    x = np.asarray(waveform)
    if x.ndim not in (1, 2) or (x.ndim == 2 and not 1 <= x.shape[1] <= 8):
        raise ValueError(f"a waveform is (samples,) or (samples, channels), not {x.shape}")
    if x.dtype in (np.uint8, np.int16, np.int32):  # as WAV files store them
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        x = (x.astype(np.float32) - (low + high + 1) // 2) / ((high - low + 1) / 2)
    if x.dtype.kind != "f":
        raise TypeError(f"a waveform holds floats, uint8, int16 or int32, not {x.dtype}")
    if not np.isfinite(x).all():
        raise ValueError("the waveform has samples that are not finite")
    if rate != int(rate) or not 1_000 <= rate <= 768_000:
        raise ValueError(f"sampling_rate={rate} is not a whole number from 1,000 to 768,000")
    x = (x.mean(axis=1) if x.ndim == 2 else x).astype(np.float32)
    if rate == RATE or not x.size:
        return x
    from scipy.signal import resample_poly  # which is slow to import

    return resample_poly(x, RATE, int(rate))


def pieces(x: Any, longest: int) -> Iterator[Any]:
    """Each ends at the quietest moment of its last third, which is likely between two words."""
    while len(x) > longest:
        start, pause = 2 * longest // 3, min(PAUSE, longest // 4)
        energy = np.cumsum(np.square(x[start:longest], dtype=np.float64))
        cut = start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield x[:cut]
        x = x[cut:]
    if len(x):
        yield x


def mel_filters(bands: int) -> Any:
    """Triangles of equal area on Slaney's scale: linear up to 15, at 1 kHz, then logarithmic."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, c, (0, 2 / (c[2] - c[0]), 0)) for c in corners], np.float32)


def log_mel(x: Tensor, bands: int) -> Tensor:
    """`(bands, frames)`, with a frame for each `HOP` samples."""
    options: dict[str, Any] = {"boundary": "even", "padded": False, "scaling": None}
    spectrum = pb.signal.stft(x, RATE, "hann", FRAME, FRAME - HOP, **options)[2][:, :-1]
    power = pb.real(spectrum) ** 2 + pb.imag(spectrum) ** 2
    level = pb.log10(pb.maximum(pb.asarray(mel_filters(bands), device=x.device) @ power, 1e-10))
    return pb.maximum(level, pb.max(level) - 8) / 4 + 1
