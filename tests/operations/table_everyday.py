"""Rows for NumPy's less common functions, and for signal processing.

`COMPOSITES` are made of the primitives of other rows, so test_composites.py checks them.
"""

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal
from table import Row, cube, shared

import pullback as pb

REAL = ["float64"]


def row(name, f, shapes=lambda n: [(n,)], kinds=REAL, **options):
    return shared(name, f, shapes, kinds, **options)


def of_scipy(name, module, f, shapes, **options):
    ours, theirs = (lambda *xs, root=root: f(getattr(root, module), *xs) for root in (pb, scipy))
    return Row(name, ours, theirs, REAL, shapes, **options)


def two(n):
    return [(n,), (n,)]


def with_gaps(xp, x):
    return xp.where(np.array([[True, False, False], [False, False, True]]), np.nan, x)


def skipping_nan(name, *args, **options):
    def f(xp, x):
        return getattr(xp, name)(with_gaps(xp, x), *args, axis=2)

    return row(name, f, lambda n: [(n, 2, 3)], smallest=1, **options)


def arrange(xp, x):
    turned = xp.block([[xp.fliplr(x), xp.flipud(x)]])
    return xp.rot90(xp.dstack(xp.hsplit(xp.insert(xp.delete(turned, 1, 1), 2, 7, 1), 2)))


def fit(xp, x, y):
    return xp.polyfit(x + np.linspace(-1, 1, 5), y, 2)


def spectra(signal, x):
    return signal.stft(x, nperseg=4, noverlap=1, boundary="even")[2]


def interpolate(order, mode, shape):
    def f(ndimage, x, points):
        return ndimage.map_coordinates(x, 2 * points + 1, order=order, mode=mode)

    return of_scipy(f"map_coordinates_{order}", "ndimage", f, lambda n: [shape, (len(shape), n)])


ROWS = [
    shared("cummax", lambda xp, x: xp.maximum.accumulate(x, 1), cube, ["int8", *REAL]),
    row("cummin", lambda xp, x: xp.minimum.accumulate(x), special=True),
]
COMPOSITES = [
    row("sinc", lambda xp, x: xp.sinc(x), special=True),
    row("cbrt", lambda xp, x: xp.cbrt(x), special=True, low=0.2),
    row("heaviside", lambda xp, x, y: xp.heaviside(x, y), two, special=True),
    row(
        "fmod", lambda xp, x, y: xp.fmod(x, y), two, ["int8", *REAL], special=True, low=-4, high=-1
    ),
    row("fmax_fmin", lambda xp, x, y: xp.fmax(x, y) + 2 * xp.fmin(x, y), two),
    row("select", lambda xp, x, y: xp.select([x < -1, x < y], [x * y, -y], 3), two),
    row("gradient", lambda xp, x: xp.gradient(x, [0, 1, 3], axis=2, edge_order=2), cube),
    row("unwrap", lambda xp, x: xp.unwrap(x, period=1.5)),
    row("convolve", lambda xp, x, y: xp.convolve(x, y), lambda n: [(n,), (4,)], smallest=1),
    row("corrcoef", lambda xp, x: xp.corrcoef(x), lambda n: [(2, n + 3)]),
    row("digitize", lambda xp, x: xp.digitize(x, [1, 0.5, -1])),
    row("polyval", lambda xp, p, x: xp.polyval(p, x), lambda n: [(4,), (n,)]),
    row("polyfit", fit, lambda n: [(5,), (5,)], low=-0.1, high=0.1),
    row("arrange", arrange, lambda n: [(n, 2)]),
    skipping_nan("nanstd"),
    skipping_nan("nanquantile", 0.3),
    skipping_nan("nancumprod"),
    skipping_nan("nanargmax"),
    row("accumulate", lambda xp, x: xp.logaddexp.accumulate(x), lambda n: [(n, 2)]),
    row("fft2", lambda xp, x: xp.fft.fft2(x), cube, ["complex128"], smallest=1),
    *(
        of_scipy(
            f"dct_{t}", "fft", lambda m, x, t=t: m.dct(x, t, norm="ortho"), lambda n: [(n + 2,)]
        )
        for t in (1, 2, 3, 4)
    ),
    of_scipy(
        "fftconvolve",
        "signal",
        lambda m, x, y: m.fftconvolve(x, y, "same") / 8,
        lambda n: [(n + 2, 3), (2, 2)],
    ),
    of_scipy("stft", "signal", spectra, lambda n: [(n + 4,)], result=lambda _: np.complex128),
    of_scipy("istft", "signal", lambda m, z: m.istft(z)[1], lambda n: [(3, n + 2)]),
    interpolate(1, "constant", (4, 3)),
    interpolate(3, "mirror", (4,)),
]
