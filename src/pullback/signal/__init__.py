"""Convolution, short-time Fourier transforms and windows, as in `scipy.signal`."""

from pullback._support.hints import names as _hints
from pullback.signal import windows
from pullback.signal._convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve
from pullback.signal._short_time import istft, stft
from pullback.signal._windows import get_window

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "get_window",
    "istft",
    "stft",
    "windows",
]

_hints.hint_module(globals())
