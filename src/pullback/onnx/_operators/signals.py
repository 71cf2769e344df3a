"""Fourier transforms. ONNX keeps real and imaginary parts along a last axis."""

from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._tensor.tensor import Tensor
from pullback.onnx._registry import Count, Fixed, Flag, Number, Type, lowers


def _to_complex(x: Tensor) -> Tensor:
    """In double precision. Models take the phase of tiny terms, which must not cancel to 0 / 0."""
    x = pb.astype(x, pb.float64)
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis of a signal has 1 or 2 parts, but the shape is {x.shape}")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _to_pairs(z: Tensor, dtype: Any) -> Tensor:
    return pb.astype(pb.stack([pb.real(z), pb.imag(z)], axis=-1), dtype)


@lowers("DFT")
def dft(
    x: Tensor, length: Count | None = None, axis: Number = None, *, inverse: Flag, onesided: Flag
) -> Tensor:
    axis = axis_of("DFT", -2 if axis is None else axis, x.shape)
    signal = _to_complex(x)
    if inverse and onesided:
        return pb.astype(pb.fft.irfft(signal, length, axis)[..., None], x.dtype)
    transform = pb.fft.ifft if inverse else pb.fft.rfft if onesided else pb.fft.fft
    return _to_pairs(transform(signal, length, axis), x.dtype)


@lowers("STFT")
def stft(
    x: Tensor,
    step: Count,
    window: Fixed | None = None,
    length: Count | None = None,
    *,
    onesided: Flag,
) -> Tensor:
    signal = _to_complex(x if x.ndim == 3 else x[..., None])  # PyTorch exports no last axis
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    if onesided and signal.dtype.kind == "c":
        raise ValueError("a complex signal has no one-sided spectrum")
    spectra = pb.signal.stft(
        signal,
        window="boxcar" if window is None else window,
        nperseg=length,
        noverlap=length - step,
        return_onesided=bool(onesided),
        boundary=None,
        padded=False,
        scaling=None,
    )[2]
    return _to_pairs(spectra.mT, x.dtype)


@lowers("MelWeightMatrix")
def mel_weight_matrix(
    bands: Count,
    length: Count,
    rate: Fixed,
    lowest: Fixed,
    highest: Fixed,
    *,
    output_datatype: Type,
) -> Tensor:
    low, high = (pb.log10(1 + pb.astype(hertz, pb.float64) / 700) for hertz in (lowest, highest))
    hertz = 700 * (10 ** (low + pb.arange(bands + 2) * (high - low) / (bands + 2)) - 1)
    edges, bins = (length + 1) * hertz // rate, pb.arange(length // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = pb.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return pb.astype(pb.where(bins == peak, 1, pb.maximum(slopes, 0)), output_datatype)
