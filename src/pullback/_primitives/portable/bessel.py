"""Bessel functions with their derivatives of any order, in float64.

Each series is differentiated term by term. The recurrences would cancel, or divide by x.
"""

import math
from fractions import Fraction
from functools import cache
from itertools import pairwise

from pullback._primitives.portable.arithmetic import NEGLIGIBLE, Arithmetic, Real, either, formula

FAR = 20  # from here on, the asymptotic series are good to the last bit


def _significant(series: list[Fraction], x: float) -> list[float]:
    """Without the last terms, which do not count at x."""
    sizes = [abs(float(c * Fraction(x) ** k)) for k, c in enumerate(series)]
    least = NEGLIGIBLE * max(sizes)
    return [float(c) for c in series[: max(k for k, s in enumerate(sizes) if s > least) + 1]]


@cache
def _asymptotic(kind: int, order: int, rate: int, start: int) -> list[float]:
    """P, where exp(rate x) P(1 / x) / sqrt(2 pi x) is a derivative of exp((rate - 1) x) I(x)."""
    series = [Fraction(1)]
    for k in range(1, 2 * start):
        series.append(series[-1] * Fraction((2 * k - 1) ** 2 - 4 * kind**2, 8 * k))
    for _ in range(order):
        pairs = enumerate(pairwise([Fraction(0), *series]))
        series = [rate * c - (k - Fraction(1, 2)) * before for k, (before, c) in pairs]
    return [c / math.sqrt(2 * math.pi) for c in _significant(series, 1 / start)]


@cache
def _kummer(kind: int, order: int, stop: int) -> list[float]:
    """P, where exp(-2 x) P(x) is a derivative of exp(-x) I(x)."""
    series = [Fraction(0)] * kind + [Fraction(1, 2**kind)]
    for k in range(7 * stop):
        series.append(series[-1] * Fraction(2 * (kind + k) + 1, (2 * kind + 1 + k) * (k + 1)))
    for _ in range(order):
        series = [(k + 1) * after - 2 * c for k, (c, after) in enumerate(pairwise(series))]
    return _significant(series, stop)


@cache
def _maclaurin(order: int) -> list[float]:
    """P, where a derivative of I0 is P(x^2), or x times that."""
    halves = range((order + 1) // 2, order + 3 * FAR)
    series = [Fraction(math.perm(2 * k, order), 4**k * math.factorial(k) ** 2) for k in halves]
    return _significant(series, (FAR + order) ** 2)


def _near_i0(xp: Arithmetic, order: int, x: Real) -> Real:
    even = xp.polynomial(x * x, _maclaurin(order))
    return x * even if order % 2 else even


@formula
def scaled_bessel_i(xp: Arithmetic, kind: int, order: int, x: Real) -> Real:
    """A derivative of `i0e` or `i1e`. At 0 a kink has slope 0, as in `abs`, and no curvature."""
    size, join = abs(x), FAR + 3 * order

    def near() -> Real:
        if not order:  # this series has a third of the terms
            return xp.exp(-size) * _near_i0(xp, kind, size)
        return xp.exp(-2 * size) * xp.polynomial(size, _kummer(kind, order, join))

    def far() -> Real:
        return xp.polynomial(1 / size, _asymptotic(kind, order, 0, join)) / xp.sqrt(size)

    result = either(xp, size < join, near, far, x)
    if (kind + order) % 2:
        result = xp.where(xp.equal(x, 0), x, xp.where(x < 0, -result, result))
    return xp.where(xp.equal(x, 0), math.nan, result) if order > 1 else result


@formula
def bessel_i0(xp: Arithmetic, order: int, x: Real) -> Real:
    size = abs(x)

    def far() -> Real:
        root = xp.exp(0.5 * size)  # the whole exponential overflows before the result does
        series = xp.polynomial(1 / size, _asymptotic(0, order, 1, FAR + order))
        result = root * series / xp.sqrt(size) * root
        return xp.where(x < 0, -result, result) if order % 2 else result

    return either(xp, size < FAR + order, lambda: _near_i0(xp, order, x), far, x)


def _miller(xp: Arithmetic, order: int, x: Real) -> Real:
    """The backward recurrence on f(n) = J(n) n! (2 / x)^n, scaled by J0 + 2 J2 + 2 J4 ... = 1."""
    z, top = 0.25 * x * x, 54 + 2 * order
    f = {top + 1: xp.full(x, 0), top: xp.full(x, 1)}
    for n in range(top, 0, -1):
        f[n - 1] = xp.multiply_add(z * (-1 / (n * (n + 1))), f[n + 1], f[n])
    norm = f[top]
    for n in range(top, 2, -2):
        norm = xp.multiply_add(z * (1 / (n * (n - 1))), norm, f[n - 2])
    total = None  # the derivative is a binomial sum of the J(n) from -order to order
    for n in range(order, -1, -2):
        below = (order - n) // 2
        weight = (-1) ** (below + n) * math.comb(order, below) * (2 if n else 1) / 2**order
        term = f[n] * (weight / math.factorial(n))
        total = term if total is None else total * z + term
    return (0.5 * x * total if order % 2 else total) / xp.multiply_add(z, norm, f[0])


def _hankel(xp: Arithmetic, order: int, x: Real) -> Real:
    """The series of I0 at i x. No phase is added to x, which would round it."""
    size, series = abs(x), _asymptotic(0, order, 1, FAR + order)
    inverse = 1 / size
    signed = [c * math.sqrt(2) * (-1) ** (k // 2) for k, c in enumerate(series)]
    even = xp.polynomial(inverse * inverse, signed[::2])
    odd = xp.polynomial(inverse * inverse, signed[1::2]) * inverse
    cos, sin = xp.cos(size), xp.sin(size)
    for _ in range(order):
        cos, sin = -sin, cos
    result = ((even - odd) * cos + (even + odd) * sin) / xp.sqrt(size)
    return xp.where(x < 0, -result, result) if order % 2 else result


@formula
def bessel_j0(xp: Arithmetic, order: int, x: Real) -> Real:
    near = abs(x) < FAR + order
    return either(xp, near, lambda: _miller(xp, order, x), lambda: _hankel(xp, order, x), x)
