"""The regularised incomplete gamma and beta functions, in float64.

The tail on the side of x comes from a continued fraction (DiDonato and Morris, 1992), and the
other is 1 less that. Near the mean of large parameters, where the fraction is slow, the density
is integrated instead. So the cost has a bound, whatever the parameters.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from pullback._primitives.portable.arithmetic import (
    NEGLIGIBLE,
    Arithmetic,
    Mask,
    Real,
    State,
    Table,
    formula,
)
from pullback._primitives.portable.densities import (
    below_mean,
    beta_logs,
    gamma_logs,
    small_deviance,
)
from pullback._primitives.portable.gamma import log_rising

LARGE_GAMMA, LARGE_BETA = 100, 500  # with parameters above these, and
CENTRAL = 3  # within so many standard deviations of the mean, the density is integrated
UNDERFLOW = -1500  # a power term with a lower logarithm makes a tail of 0
MAX_TERMS = 1000  # a guard; about 100 are the most that are needed
EXP_TAIL = [1 / math.factorial(k) for k in range(2, 17)]  # (exp(s) - 1 - s) / s^2


def _fraction(
    xp: Arithmetic, head: State, terms: Callable[[Real], tuple[Real, Real]], active: Mask
) -> Real:
    """b0 + a1 / (b1 + ...) by Steed's method. `head` is b0, a1, b1, and `terms(m)` am, bm."""

    def step(m: Real, total: Real, change: Real, ratio: Real) -> tuple[State, Mask]:
        top, bottom = terms(m + 1)
        new = 1 / xp.multiply_add(top, ratio, bottom)
        change = -(top * ratio * change) * new
        goes_on = abs(change) > NEGLIGIBLE * abs(total)
        return [xp.where(m < MAX_TERMS, total + change, math.nan), change, new], goes_on

    first, top, bottom = head
    total = xp.iterate(step, [first + top / bottom, top / bottom, 1 / bottom], active)[0]
    return xp.where(active, total, 1)


@cache
def _gauss_legendre() -> Table:
    nodes, weights = np.polynomial.legendre.leggauss(26)
    return ((nodes + 1) / 2).tolist(), (weights / 2).tolist()


def _integrate_tail(
    xp: Arithmetic, density: Callable[[Real], Real], start: Real, unit: Real, stretch: Real
) -> Real:
    """From `start` to where a nearly normal density with its peak at 0 no longer counts.

    `unit` is a standard deviation in the direction of the tail, and `stretch` allows for skew.
    """
    z = start / unit
    span = unit * stretch * (xp.sqrt(z * z + 74) - z)
    area = xp.total(lambda t, weight: weight * density(start + span * t), _gauss_legendre(), z)
    return abs(span) * area


def _complement(
    xp: Arithmetic, p: Real, leading: Real, ratio: Callable[[Real], Real], active: Mask
) -> Real:
    """1 - exp(leading) (1 + p sum(c(n) / (p + n))), where c(n) = c(n - 1) ratio(n) / n.

    With a small p, the tail on the side of x is nearly 1, and 1 less it would have few digits.
    """

    def step(n: Real, total: Real, term: Real) -> tuple[State, Mask]:
        term = term * (ratio(n) / n)
        return [total + term / (p + n), term], abs(term) > NEGLIGIBLE * abs(total)

    total, _ = xp.iterate(step, [xp.full(p, 0), xp.full(p, 1)], active)
    leading = leading - log_rising(xp, xp.full(p, 1), p)
    return -xp.expm1(leading) - xp.exp(leading) * p * total


def _gamma_tail(xp: Arithmetic, a: Real, x: Real, upper: Mask, inside: Mask) -> Real:
    (peak, power), gap, deviation = gamma_logs(xp, a, x), a - x, xp.sqrt(a)
    central = inside & (a > LARGE_GAMMA) & (abs(gap) < CENTRAL * deviation)

    def terms(m: Real) -> tuple[Real, Real]:
        """The lower tail's are the limit of the beta function's, with no denominators left."""
        before, after = a + (2 * m - 1), a + (2 * m + 1)
        top = xp.where(upper, a - m, (a + (m - 1)) * (x * x) * (a + (2 * m - 3)) * after) * m
        lower = (before + x) * after * m + (a + m) * before * (gap + (2 * m + 1))
        return top, xp.where(upper, (2 * m + 1) - gap, lower)

    def density(s: Real) -> Real:  # of log(x / a)
        return xp.exp(-a * (s * s) * xp.polynomial(s, EXP_TAIL))

    def integral() -> Real:
        side, width = xp.where(upper, xp.full(x, 1), -1), 1 / deviation
        stretch = xp.where(upper, 1, 1 + 2 * width)
        area = _integrate_tail(xp, density, xp.log1p(-gap / a), side * width, stretch)
        return xp.exp(peak) * area

    head = (
        xp.where(upper, 1 - gap, a / (a + 1) * (gap + 1)),
        xp.where(upper, a - 1, a * (x * x) * ((a + 3) / (a + 1))),
        terms(1.0)[1],
    )
    fraction = _fraction(xp, head, terms, inside & ~central & (power > UNDERFLOW))
    return xp.patch(central, _over(xp, power, fraction), integral)


def _over(xp: Arithmetic, power: Real, fraction: Real) -> Real:
    """exp(power) / fraction, where both may be tiny."""
    root = xp.exp(0.5 * power)
    tail = root / fraction * root
    return xp.where(tail > 1, 1, tail)


@formula
def gammainc(xp: Arithmetic, complement: int, a: Real, x: Real) -> Real:
    inside = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    upper = (x - a > 1) & (x > 2)
    tail = _gamma_tail(xp, a, x, upper, inside)
    result = xp.where(upper if complement else ~upper, tail, 1 - tail)
    if complement:
        small = inside & ~upper & (a < 1) & (tail > 0.9)
        result = xp.patch(
            small, result, lambda: _complement(xp, a, a * xp.log(x), lambda n: -x, small)
        )
    limit = xp.where(x < a if complement else x > a, xp.full(x, 1), 0)
    defined = (a >= 0) & (x >= 0) & ~xp.equal(a, x)
    return xp.where(inside, result, xp.where(defined, limit, math.nan))


def is_upper_beta(xp: Arithmetic, a: Real, b: Real, x: Real) -> Mask:
    """Whether x is past (a + 1) / (a + b + 2), so that the tail on its side is the upper."""
    return below_mean(xp, a, b, x) < 2 * x - 1


def _beta_inside(xp: Arithmetic, a: Real, b: Real, x: Real, inside: Mask) -> Real:
    (peak, power), upper = beta_logs(xp, a, b, x), is_upper_beta(xp, a, b, x)
    # The upper tail is the lower one of the mirrored distribution.
    p, q, t = xp.where(upper, b, a), xp.where(upper, a, b), xp.where(upper, 1 - x, x)
    gap = xp.where(upper, -below_mean(xp, a, b, x), below_mean(xp, a, b, x))
    deviation = xp.sqrt(p * (q / (p + q)))
    central = inside & (p > LARGE_BETA) & (q > LARGE_BETA) & (abs(gap) < CENTRAL * deviation)

    def terms(m: Real) -> tuple[Real, Real]:
        inverse = 1 / (p + (2 * m - 1))
        part = m * ((q - m) * t)
        top = (p + (m - 1)) * inverse * ((p + q + (m - 1)) * t * inverse) * part
        return top, m + part * inverse + (p + m) / (p + (2 * m + 1)) * (gap + 1 + m * (2 - t))

    def density(u: Real) -> Real:
        fall = small_deviance(xp, p, u) + small_deviance(xp, q, -u)
        return xp.exp(-fall) / ((p + u) * ((q - u) / (p + q)))

    def integral() -> Real:
        return xp.exp(peak) * _integrate_tail(xp, density, -gap, -deviation, 1 + 3 / deviation)

    def complement() -> Real:
        leading = p * xp.where(upper, xp.log1p(-x), xp.log(x)) + log_rising(xp, q, p)
        return _complement(xp, p, leading, lambda n: (n - q) * t, small)

    active = inside & ~central & (power > UNDERFLOW)
    fraction = _fraction(xp, (p / (p + 1) * (gap + 1), *terms(1.0)), terms, active)
    tail = xp.patch(central, _over(xp, power, fraction), integral)
    small = inside & upper & (p < 1) & (tail > 0.9)
    return xp.patch(small, xp.where(upper, 1 - tail, tail), complement)


@formula
def betainc(xp: Arithmetic, a: Real, b: Real, x: Real) -> Real:
    inside = (a > 0) & (b > 0) & (a < math.inf) & (b < math.inf) & (x > 0) & (x < 1)
    at_0 = xp.equal(a, 0) | xp.equal(b, math.inf)  # where all the mass is
    limit = xp.where(xp.equal(x, 1) | (at_0 & (x > 0)), xp.full(x, 1), 0)
    degenerate = xp.equal(a, b) & at_0
    defined = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~degenerate
    return xp.where(inside, _beta_inside(xp, a, b, x, inside), xp.where(defined, limit, math.nan))
