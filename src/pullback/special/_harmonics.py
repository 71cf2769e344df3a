"""Spherical harmonics, from the recurrences of the normalised Legendre functions."""

import math
from typing import Any

import numpy as np

from pullback._array.arguments import check_kind, require
from pullback._array.creation import full_like
from pullback._array.exchange import asarray, astype
from pullback._array.mathematics import cos, sin
from pullback._array.searching import where
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives.arithmetic import complex_
from pullback._support.dtypes import complex64, complex128, float64
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tracing.loop_functions import fori_loop
from pullback.special._functions import widen

MAX_DEGREE = 1000  # from about 1,900 on, the start of the recurrence underflows
UNROLLED = 64  # known degrees up to this fuse with what is around them
FIRST = 1 / math.sqrt(4 * math.pi)


def _raise_order(k: Any, sine: Tensor, last: Tensor) -> Tensor:
    """The function of degree and order k, from that of k - 1."""
    result: Tensor = -((1 + 0.5 / k) ** 0.5) * sine * last
    return result


def _raise_degree(k: Any, m: Any, cosine: Tensor, last: Tensor, before: Tensor) -> Tensor:
    """The function of degree k and order m, from those of degrees k - 1 and k - 2."""
    weight = ((4 * k * k - 1) / (k * k - m * m)) ** 0.5
    back = abs(((k - 1) * (k - 1) - m * m) / (4 * (k - 1) * (k - 1) - 1)) ** 0.5
    result: Tensor = weight * (cosine * last - back * before)
    return result


def _legendre_unrolled(n: int, m: int, sine: Tensor, cosine: Tensor) -> Tensor:
    last, before = full_like(sine, FIRST * (m <= n)), full_like(sine, 0)
    for k in range(1, n + 1):
        if k <= m:
            last = _raise_order(k, sine, last)
        else:
            last, before = _raise_degree(k, m, cosine, last, before), last
    return last


def _legendre_in_loop(n: Tensor, m: Tensor, top: Any, sine: Tensor, cosine: Tensor) -> Tensor:
    def step(count: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k, (last, before) = astype(count, float64), state
        higher = _raise_degree(k, where(k > m, m, 0), cosine, last, before)
        new = where(k <= m, _raise_order(k, sine, last), higher)
        return where(k <= n, new, last), where(k > m, last, before)

    start = where(m <= n, full_like(sine, FIRST), 0)
    result: Tensor = fori_loop(1, top + 1, step, (start, full_like(start, 0)))[0]
    return result


def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any, /) -> Tensor:
    """The spherical harmonic of degree `n` and order `m`, with the Condon-Shortley phase.

    `theta` is the polar angle and `phi` the azimuth. `n` and `m` are integers, or arrays or tensors
    of them. The result is complex, and 0 where `abs(m) > n`. A degree above 1,000 raises
    `ValueError`.

    >>> round(pb.special.sph_harm_y(1, 0, 0.0, 0.0).real.item(), 4)
    0.4886
    """
    (theta, phi), dtype = widen("sph_harm_y", theta, phi)
    degree, order = (
        astype(wrap(check_kind("sph_harm_y", read(asarray(k)), "iu")), float64) for k in (n, m)
    )
    shape = broadcast_shapes("sph_harm_y", degree.shape, order.shape)
    broadcast_shapes("sph_harm_y", shape, (theta + phi).shape)
    sine, cosine = sin(theta), cos(theta)
    sine = where(sine < -1e-7, -sine, sine)  # as in SciPy, but float32 rounds pi up
    too_high = f"sph_harm_y: the degree must be at most {MAX_DEGREE}"
    if isinstance(n, Tensor):
        top: Any = (
            astype(require(degree <= MAX_DEGREE, degree, too_high).max(), int) if n.size else 0
        )
    elif (top := int(np.max(n, initial=0))) > MAX_DEGREE:
        raise ValueError(f"{too_high}, not {top}")
    if all(isinstance(k, int | np.integer) for k in (n, m)) and n <= UNROLLED:
        size = _legendre_unrolled(int(n), abs(int(m)), sine, cosine)
    else:
        size = _legendre_in_loop(degree, abs(order), top, sine, cosine)
    size = where((order < 0) & (order % 2 == 1), -size, size)
    parts = (read(size * f(order * phi)) for f in (cos, sin))
    return astype(wrap(complex_(*parts)), complex128 if dtype is float64 else complex64)
