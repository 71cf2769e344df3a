"""The tails of the normal distribution, in float64."""

import math

from pullback._primitives.coefficients import ERFCINV_FAR, ERFCX, ERFINV, ERFINV_TAIL
from pullback._primitives.portable.arithmetic import Arithmetic, Real, formula
from pullback._support.dtypes import float64

BACKWARD = 2.5  # from here on, the recurrence for the derivatives of erfcx is run backward


def _positive_erfcx(xp: Arithmetic, x: Real) -> Real:
    t = 1 / (x + 2)
    return t * xp.polynomial(xp.where(x > 1e18, 0.5, xp.multiply_add(x, t, -0.5)), ERFCX[float64])


def _exp_of_square(xp: Arithmetic, x: Real, factor: float) -> Real:
    """exp(factor x^2), from the square before its rounding."""
    size = xp.where(abs(x) > 40, 40, x)
    square, lost = xp.exact_product(size, size)
    return xp.exp(square * factor) * (1 + lost * factor)


@formula
def erfcx(xp: Arithmetic, order: int, x: Real) -> Real:
    """The derivative of that order. These obey f(n + 1) = 2 x f(n) + 2 n f(n - 1)."""
    mirrored = _positive_erfcx(xp, abs(x))
    value = xp.patch(x < 0, mirrored, lambda: 2 * _exp_of_square(xp, x, 1) - mirrored)
    if not order:
        return value
    before, last = value, 2 * x * value - 2 / math.sqrt(math.pi)
    for n in range(1, order):
        before, last = last, 2 * (x * last + n * before)

    def backward() -> Real:
        ratio, result = xp.full(x, 0), value
        for n in range(round((math.sqrt(2 * order) + 8.5) ** 2 / 2), 0, -1):
            ratio = 2 * n / (ratio - 2 * x)
            result = result * ratio if n <= order else result
        return result

    return xp.patch(x > BACKWARD, last, backward)


def _half_erfcx(xp: Arithmetic, x: Real) -> Real:
    """The smaller tail at x, over exp(-x^2 / 2)."""
    return 0.5 * _positive_erfcx(xp, abs(x) * math.sqrt(0.5))


@formula
def ndtr(xp: Arithmetic, x: Real) -> Real:
    tail = _half_erfcx(xp, x) * _exp_of_square(xp, x, -0.5)
    return xp.where(x < 0, tail, 1 - tail)


@formula
def log_ndtr(xp: Arithmetic, x: Real) -> Real:
    scaled = _half_erfcx(xp, x)
    left = xp.log(scaled) - 0.5 * x * x
    return xp.patch(x > 0, left, lambda: xp.log1p(-scaled * _exp_of_square(xp, x, -0.5)))


@formula
def erfcinv(xp: Arithmetic, y: Real) -> Real:
    """erfinv(1 - y), whose polynomials only need w = -log(1 - (1 - y)^2)."""
    w = -xp.log(y * (2 - y))

    def tail() -> Real:
        root = xp.sqrt(w)

        def far() -> Real:
            ratio = xp.polynomial(xp.log(root) - 2.5, ERFCINV_FAR[float64])
            return xp.where(w < math.inf, root * ratio, w)

        return xp.patch(w > 36, xp.polynomial(root - 4, ERFINV_TAIL[float64]), far)

    return (1 - y) * xp.patch(w > 5, xp.polynomial(w - 2, ERFINV[float64]), tail)
