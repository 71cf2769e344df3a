"""Discrete Fourier transforms: the Array API's `fft` extension, and SciPy's cosine transforms.

`n`, or `s` for several axes, crops the input or pads it with zeros. `norm` says which direction
divides by the length: "backward", "forward", or "ortho" for its root in both. Results keep the
precision of their input, but are at least single.
"""

from pullback._support.hints import names as _hints
from pullback.fft._cosine import dct, dctn, idct, idctn
from pullback.fft._functions import (
    fft,
    fft2,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftfreq,
    rfftn,
)

__all__ = [
    "dct",
    "dctn",
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "idct",
    "idctn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_hints.hint_module(globals())
