"""Discrete Fourier transforms: the `fft` extension of the Array API standard.

`n`, or `s` for several axes, crops the input or pads it with zeros. `norm` says which direction
divides by the length: "backward", "forward", or "ortho" for its root in both. Results keep the
precision of their input, but are at least single.
"""

from pullback._support.hints import names as _hints
from pullback.fft._functions import (
    fft,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfftn,
    rfft,
    rfftfreq,
    rfftn,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_hints.hint_module(globals())
