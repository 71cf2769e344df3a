"""The mathematics: any transform as complex ones of smooth lengths, with weighted sums between.

Only forward transforms are planned. An inverse one conjugates what it loads and what it stores.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback._primitives.fourier import make_chirp, roots
from pullback._support.dtypes import Array

RADICES = 8, 4, 2, 3, 5  # that have code of their own
MAX_RADIX = 43  # for a greater prime, Bluestein's two transforms are quicker than a plain sum


class Sweep(NamedTuple):
    """`y[target + j] = a[j] @ x[source + j] + b[j] @ x[mirror - j]`, for real 2 x 2 matrices.

    A sum may lack its last term or both. Places count real numbers, and `steps` of them lie
    between the elements of `x`, and of `y`. With a `gap` of 0, `x` has no imaginary parts.
    """

    count: int  # type: ignore[assignment]
    target: int
    source: int = 0
    weights: Any = ()  # the four entries of `a`, and then of `b`
    mirror: int = 0
    steps: tuple[int, int] = 2, 2
    gap: int = 1


FftStage: TypeAlias = int | list[Sweep]  # a complex transform of this length, or weighted sums


def list_factors(n: int) -> Iterator[int]:
    for factor in (*RADICES, *range(7, MAX_RADIX + 1, 2)):
        while n % factor == 0:
            yield factor
            n //= factor
    yield from [n] * (n > 1)


def is_smooth(n: int) -> bool:
    return max(list_factors(n), default=1) <= MAX_RADIX


def _round_to_smooth(n: int) -> int:
    odds = (3**a * 5**b for a in range(3) for b in range(3))
    return int(min(odd << (-(-n // odd) - 1).bit_length() for odd in odds))


def split_length(n: int) -> int:
    """Its greatest divisor that is at most its square root."""
    return next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)


def _times(w: Array, conjugates: bool = False) -> list[Any]:
    """The matrix that multiplies a number, or its conjugate, by `w`."""
    return [w.real, w.imag, w.imag, -w.real] if conjugates else [w.real, -w.imag, w.imag, w.real]


def by_convolution(n: int) -> list[FftStage]:
    """Bluestein's algorithm."""
    chirp, spectrum = make_chirp(n, m := _round_to_smooth(2 * n - 1))
    return [
        [Sweep(n, 0, 0, _times(chirp)), Sweep(m - n, 2 * n)],
        m,
        [Sweep(m, 0, 0, _times(spectrum.conj(), conjugates=True))],
        m,
        [Sweep(n, 0, 0, _times(chirp, conjugates=True))],
    ]


def _untangle(n: int) -> Sweep:
    """Between the spectrum of `n` real numbers and that of their pairs, but for its two ends."""
    w = 1j * roots(np.arange(1, n // 2), n)
    return Sweep(n // 2 - 1, 2, 2, _times(1 - w) + _times(1 + w, conjugates=True), n - 2)


def from_real(n: int) -> list[FftStage]:
    """Twice the spectrum, if `n` is even: pairs of numbers then pass for complex ones."""
    if n % 2 == 0:
        return [n // 2, [Sweep(1, 0, 0, [2, 2, 0, 0]), _untangle(n), Sweep(1, n, 0, [2, -2, 0, 0])]]
    widen = Sweep(n, 0, 0, [1, 0, 0, 0], steps=(1, 2), gap=0)
    return [[widen], n, [Sweep(1, 0, 0, [1, 0, 0, 0]), Sweep(n // 2, 2, 2, [1, 0, 0, 1])]]


def to_real(n: int) -> list[FftStage]:
    """The imaginary parts that no real signal has are never read."""
    if n % 2 == 0:
        return [[Sweep(1, 0, 0, [1, 0, -1, 0, 1, 0, 1, 0], n, gap=0), _untangle(n)], n // 2]
    halves = (
        Sweep(1, 0, 0, [1, 0, 0, 0], gap=0),
        Sweep(n // 2, 2, 2, [2, 0, 0, 2]),
        Sweep(n // 2, n + 1),
    )
    return [list(halves), n, [Sweep(n, 0, 0, [1, 0, 0, 0], steps=(2, 1))]]
