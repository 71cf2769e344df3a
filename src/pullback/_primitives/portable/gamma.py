"""The gamma and beta functions, and differences of their logarithms that do not cancel."""

import math
from collections.abc import Sequence

from pullback._primitives.coefficients import RECIPROCAL_GAMMA
from pullback._primitives.portable.arithmetic import (
    Arithmetic,
    Mask,
    Real,
    State,
    bernoulli,
    either,
    formula,
)
from pullback._support.dtypes import float64

FAR = 10  # from here on, the asymptotic series are good to the last bit
EVENS = range(2, 20, 2)  # the Bernoulli numbers that they need
STIRLING = [float(bernoulli(k) / (k * (k - 1))) for k in EVENS]
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
EXACT = 23.5  # below this, float64 holds the factorials exactly


def _stirling_series(xp: Arithmetic, x: Real) -> Real:
    inverse = 1 / x
    return inverse * xp.polynomial(inverse * inverse, STIRLING)


def log_peak(xp: Arithmetic, a: Real) -> Real:
    """log(a^a exp(-a) / gamma(a))"""
    logarithm = xp.log(a)
    far = 0.5 * logarithm - LOG_ROOT_TWO_PI - _stirling_series(xp, a)
    return xp.patch(a < FAR, far, lambda: a * (logarithm - 1) - xp.gammaln(a))


@formula
def gamma(xp: Arithmetic, x: Real) -> Real:
    size = abs(x)
    whole = xp.rint(size)
    t = size - whole

    def reciprocal(t: Real) -> Real:  # of gamma(1 + t)
        return xp.polynomial(t, (1, *RECIPROCAL_GAMMA[float64]))

    def step(k: Real, product: Real) -> tuple[State, Mask]:
        return [product * (t + k)], whole > k + 1

    # gamma(|x|) is the product of two factors, as its reflection may be finite where it is not.
    far = size > EXACT
    (product,) = xp.iterate(step, [xp.full(x, 1)], (whole > 1) & ~far)
    held = xp.where(size > 200, 200, size)
    first = xp.patch(far, product, lambda: xp.power(held, 0.5 * held - 0.25))

    def stirling() -> Real:
        return first * xp.exp(-held) * xp.exp(_stirling_series(xp, held)) * math.sqrt(2 * math.pi)

    second = xp.patch(far, 1 / reciprocal(t), stirling)

    def reflection() -> Real:
        sine = t * reciprocal(t) * reciprocal(-t)  # over pi
        sine = xp.where(xp.equal(xp.rint(0.5 * whole), 0.5 * whole), sine, -sine)
        return xp.where(xp.equal(t, 0), math.nan, 1 / (x * sine * first) / second)

    result = xp.patch(x < -0.5, first * second, reflection)
    return xp.patch(size <= 0.5, result, lambda: 1 / (x * reciprocal(x)))


def _is_pole(xp: Arithmetic, x: Real) -> Mask:
    return (x <= 0) & xp.equal(xp.rint(x), x)


@formula
def betaln(xp: Arithmetic, a: Real, b: Real) -> Real:
    low, high = xp.where(a < b, a, b), xp.where(a < b, b, a)
    # Where poles above and below cancel, the limit is a beta function of positive integers.
    cancels = _is_pole(xp, low) & _is_pole(xp, low + high) & (high > 0) & (low > -math.inf)
    other = xp.where(cancels, 1 - low - high, low)
    p, q = xp.where(other < high, other, high), xp.where(other < high, high, other)
    q = xp.where(xp.equal(b, b), q, b)
    total, first = p + q, xp.gammaln(p)

    def far() -> Real:
        rest = _stirling_series(xp, q) - _stirling_series(xp, total)
        rest -= (q - 0.5) * xp.log1p(p / q)

        def both() -> Real:
            own = LOG_ROOT_TWO_PI + _stirling_series(xp, p) - 0.5 * xp.log(p)
            return own - p * xp.log1p(q / p) + rest

        usual = xp.patch(p >= FAR, first + (p + rest) - p * xp.log(total), both)
        return xp.where(xp.equal(q, math.inf) & (p < q), -p * q, usual)

    def near() -> Real:
        return first + (xp.gammaln(q) - xp.gammaln(total))

    result = either(xp, (q >= FAR) & (total >= FAR), far, near, a)
    return xp.where(_is_pole(xp, p) | _is_pole(xp, q), math.inf, result)


def _power_gaps(x: Real, step: Real, end: Real, weights: Sequence[float]) -> Real:
    """The sum of weights[k - 1] (x^-k - end^-k) from 1 on, where end is x + step."""
    u, v = 1 / x, 1 / end
    gap = part = step * v * u
    total = gap * weights[0] if weights[0] else None
    for weight in weights[1:]:
        part = part * v
        gap = gap * u + part
        if weight:
            total = gap * weight if total is None else total + gap * weight
    return total


def log_rising(xp: Arithmetic, x: Real, step: Real) -> Real:
    """gammaln(x + step) - gammaln(x), for a step from 0 to 1."""
    excess = step / (x + 1)
    for k in range(2, FAR):
        excess = excess + (1 + excess) * (step / (x + k))
    far = x + FAR
    series = _power_gaps(far, step, far + step, [c for weight in STIRLING for c in (weight, 0)])
    stirling = (far - 0.5) * xp.log1p(step / far) + step * (xp.log(far + step) - 1) - series
    return stirling - xp.log1p(excess) - xp.log1p(step / x)


def positive_polygamma_gap(xp: Arithmetic, order: int, x: Real, step: Real, end: Real) -> Real:
    """Terms of the Hurwitz zeta series, and then the Euler-Maclaurin remainder.

    `end` is x + step, which the caller may know more exactly.
    """
    count, own = FAR + 2 * order, [0.0] * order + [float(math.factorial(order))]
    near = xp.total(lambda k: _power_gaps(x + k, step, end + k, own), [range(count)], x)
    weights = [
        float(abs(bernoulli(k)) if k == 1 else bernoulli(k))
        * (math.factorial(k + order - 1) / math.factorial(k))
        for k in range(0 if order else 1, EVENS[-1] + 1)
    ]
    total = near + _power_gaps(x + count, step, end + count, [0.0] * (order - 1) + weights)
    return total * (-1) ** order if order else total + xp.log1p(step / (x + count))


@formula
def polygamma_gap(xp: Arithmetic, order: int, x: Real, step: Real) -> Real:
    """polygamma(order, x + step) - polygamma(order, x)"""
    return xp.patch(
        ~((x > 0) & (x + step > 0) & (step < math.inf)),
        positive_polygamma_gap(xp, order, x, step, x + step),
        lambda: xp.polygamma(order, x + step) - xp.polygamma(order, x),
    )
