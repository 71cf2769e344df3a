"""Windows of `M` samples: symmetric ones for filters, or with `sym=False` periodic ones."""

from pullback.signal._windows import (
    bartlett,
    blackman,
    blackmanharris,
    boxcar,
    cosine,
    flattop,
    gaussian,
    general_cosine,
    hamming,
    hann,
    kaiser,
    nuttall,
    triang,
    tukey,
)

__all__ = [
    "bartlett",
    "blackman",
    "blackmanharris",
    "boxcar",
    "cosine",
    "flattop",
    "gaussian",
    "general_cosine",
    "hamming",
    "hann",
    "kaiser",
    "nuttall",
    "triang",
    "tukey",
]
