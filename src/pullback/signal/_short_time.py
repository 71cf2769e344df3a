"""The short-time Fourier transform and its inverse."""

from typing import Any

import pullback as pb
from pullback._array.arguments import (
    axes_of,
    axis_of,
    check_choice,
    check_kind,
    check_ndim,
    require,
    size_of,
)
from pullback._extras.operands import widen
from pullback._ir.sizes import Dim, at_most, same
from pullback._primitives.windows import Slide, slide_windows
from pullback._support.dtypes import complex_of, real_of
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, has_value, wrap
from pullback.signal._windows import get_window

DEFAULT_SEGMENT = 256  # samples, as in SciPy
MIN_COVER = 1e-10  # the least sum of squared windows at a sample from which it is recovered


def _is_named(window: Any) -> bool:
    return isinstance(window[0] if isinstance(window, tuple) and window else window, str)


def _make_window(name: str, window: Any, nperseg: Any, dtype: Any) -> Tensor:
    """`nperseg` may be None only for a window that is given by its values."""
    length: Dim = None if nperseg is None else size_of(name, nperseg, "nperseg")
    if not _is_named(window):
        check_kind(name, node_of(window), "biuf")
        window = wrap(check_ndim(name, node_of(window, dtype), 1, 1))
        if length not in (None, window.size):
            raise ValueError(f"{name}: the window has {window.size} samples, but nperseg={length}")
        length = window.size
    if at_most(1, length, likely=True) is False:
        raise ValueError(f"{name}: nperseg must be positive, not {length}")
    return get_window(window, length, dtype=dtype) if _is_named(window) else window


def _find_step(name: str, length: Dim, noverlap: Any, nfft: Dim) -> Dim:
    step = length - (length // 2 if noverlap is None else size_of(name, noverlap, "noverlap"))
    if at_most(1, step, likely=True) is False:
        raise ValueError(f"{name}: noverlap={noverlap} must be less than nperseg={length}")
    if at_most(length, nfft, likely=True) is False:
        raise ValueError(f"{name}: nfft={nfft} must be at least nperseg={length}")
    return step


def _find_gain(name: str, window: Tensor, fs: Any, scaling: str | None) -> Tensor:
    """What the spectra are divided by."""
    if scaling is None:
        return pb.ones((), window.dtype)
    check_choice(name, "scaling", scaling, "spectrum", "psd")
    if scaling == "psd":
        return pb.sqrt(pb.sum(window * window) * wrap(node_of(fs, window.dtype)))
    return pb.abs(pb.sum(window))


def _check_rate(name: str, fs: Any) -> None:
    rate = wrap(check_ndim(name, node_of(fs), 0, 0))
    if has_value(rate) and not rate > 0:
        raise ValueError(f"{name}: fs must be positive, not {fs}")


def _cut_frames(x: Tensor, count: Dim, length: Dim, step: Dim) -> Tensor:
    """`(..., count, length)`, from a signal that goes on as zeros."""
    return wrap(slide_windows(node_of(x), [x.ndim - 1], [Slide(count, step, 1, 0)], [length]))


def _add_overlapping(frames: Tensor, step: Dim) -> Tensor:
    *stack, count, length = frames.shape
    like = pb.zeros((*stack, (count - 1) * step + length), frames.dtype)
    total: Tensor = pb.linear_transpose(lambda x: _cut_frames(x, count, length, step), like)(
        frames
    )[0]
    return total


def _extend(x: Tensor, width: Dim, boundary: str) -> Tensor:
    modes = {"zeros": "constant", "constant": "edge", "even": "reflect", "odd": "reflect"}
    check_choice("stft", "boundary", boundary, *modes)
    widths = [*[(0, 0)] * (x.ndim - 1), (width, width)]
    extended = pb.pad(x, widths, modes[boundary])
    return 2 * pb.pad(x, widths, "edge") - extended if boundary == "odd" else extended


def _detrend(frames: Tensor, detrend: Any) -> Tensor:
    if callable(detrend):
        return wrap(node_of(detrend(frames), frames.dtype))
    check_choice("stft", "detrend", detrend, "constant", "linear")
    frames = frames - pb.mean(frames, -1, keepdims=True)
    if detrend == "constant":
        return frames
    ramp = 2 * pb.arange(n := frames.shape[-1], dtype=real_of(frames.dtype)) - (n - 1)
    slope = pb.sum(frames * ramp, -1, keepdims=True) / pb.maximum(pb.sum(ramp**2), 1)
    return pb.subtract(frames, slope * ramp)


def stft(
    x: Any,
    /,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
    scaling: str | None = "spectrum",
) -> tuple[Tensor, Tensor, Tensor]:
    """The frequencies, the times and the spectra of overlapping segments of `x`, at the rate `fs`.

    The frequencies take the place of `axis`, and the times come last. `window` is a vector, or a
    name or tuple as in `get_window`. Segments have `nperseg` samples (the vector's, or 256),
    overlap by `noverlap` (half), and are padded to `nfft`. A signal shorter than a segment raises
    ValueError.

    `detrend` is "constant", "linear" or a function of the segments, which lie along the last axis.
    `boundary` extends `x` by half a segment: "zeros", "constant", "even", "odd" or None. `padded`
    adds zeros to fill the last one. `scaling` is "spectrum", "psd", or None for plain transforms.
    A complex signal always gives both sides of its spectrum.

    >>> f, t, spectra = pb.signal.stft(pb.ones(1000), fs=100, nperseg=200)
    >>> spectra.shape, f[-1].item(), t[-1].item()
    ((101, 11), 50.0, 10.0)
    """
    (x,), dtype = widen("stft", x)
    x, real = pb.moveaxis(x, axis := axis_of("stft", axis, x.shape), -1), real_of(x.dtype)
    _check_rate("stft", fs)
    nperseg = DEFAULT_SEGMENT if nperseg is None and _is_named(window) else nperseg
    length = (window := _make_window("stft", window, nperseg, real)).size
    if at_most(length, x.shape[-1], likely=True) is False:
        raise ValueError(
            f"stft: nperseg={length} is more than the {x.shape[-1]} samples of the signal"
        )
    nfft = length if nfft is None else size_of("stft", nfft, "nfft")
    step = _find_step("stft", length, noverlap, nfft)
    x = x if boundary is None else _extend(x, length // 2, boundary)
    spare = x.shape[-1] - length
    if padded and at_most(step, length) is False:  # SciPy adds less than a segment
        spare += -spare % step % length
    elif padded:
        spare += step - 1
    frames = _cut_frames(x, count := spare // step + 1, length, step)
    frames = _detrend(frames, detrend) if detrend else frames
    frames = frames * (window / _find_gain("stft", window, fs, scaling))
    is_onesided = return_onesided and dtype.kind != "c"
    spectra = pb.moveaxis((pb.fft.rfft if is_onesided else pb.fft.fft)(frames, nfft), -1, axis)
    frequencies = (pb.fft.rfftfreq if is_onesided else pb.fft.fftfreq)(nfft, 1 / fs, dtype=real)
    centres = pb.astype(2 * step * pb.arange(count) + length * (boundary is None), real) / 2
    return frequencies, centres / wrap(node_of(fs, real)), pb.astype(spectra, complex_of(dtype))


def istft(
    Zxx: Any,  # noqa: N803
    /,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
    scaling: str | None = "spectrum",
) -> tuple[Tensor, Tensor]:
    """The times, and the signal whose `stft` with the same settings is closest to `Zxx`.

    `boundary` says whether `stft` extended it. The zeros that `padded` added remain. If the windows
    are 0 at some sample, which is then lost, it raises ValueError.

    >>> spectra = pb.signal.stft(pb.arange(8.0), nperseg=4)[2]
    >>> pb.signal.istft(spectra)[1].round(3).tolist()[-3:]
    [5.0, 6.0, 7.0]
    """
    (z,), _ = widen("istft", check_ndim("istft", node_of(Zxx), 2))
    time_axis, freq_axis = axes_of("istft", (time_axis, freq_axis), z.shape)
    z, real = pb.moveaxis(z, (time_axis, freq_axis), (-2, -1)), real_of(z.dtype)
    _check_rate("istft", fs)
    if z.shape[-2] == 0:
        raise ValueError(f"istft: there are no segments in shape {pb.shape(Zxx)}")
    usual = 2 * (z.shape[-1] - 1) if input_onesided else z.shape[-1]
    nperseg = usual if nperseg is None and _is_named(window) else nperseg
    length = (window := _make_window("istft", window, nperseg, real)).size
    if nfft is None:
        nfft = length if input_onesided and same(length, usual + 1) else usual
    step = _find_step("istft", length, noverlap, nfft := size_of("istft", nfft, "nfft"))
    frames = (pb.fft.irfft if input_onesided else pb.fft.ifft)(z, nfft)[..., :length]
    total = _add_overlapping(frames * (window * _find_gain("istft", window, fs, scaling)), step)
    cover = _add_overlapping(pb.broadcast_to(window * window, frames.shape[-2:]), step)
    if boundary:
        kept = slice(length // 2, cover.size - length // 2)
        total, cover = total[..., kept], cover[kept]
    problem = (
        "istft: the windows vanish at some samples, which are then lost (the NOLA condition). "
        "Raise noverlap, keep the boundary, or take a window that does not reach 0."
    )
    x = total / require(pb.all(cover > MIN_COVER), cover, problem)
    times = pb.arange(cover.size, dtype=real) / wrap(node_of(fs, real))
    return times, pb.moveaxis(x, -1, time_axis - (freq_axis < time_axis))
