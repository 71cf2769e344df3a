"""Densities of the gamma and beta distributions, as their peak and the fall from it.

The plain formulas subtract terms as large as the parameters, and lose as many digits.
"""

from pullback._primitives.portable.arithmetic import Arithmetic, Real, formula
from pullback._primitives.portable.gamma import log_peak
from pullback._primitives.portable.logarithms import log_ratio

ATANH = [2 / k for k in range(3, 35, 2)]


def small_deviance(xp: Arithmetic, a: Real, gap: Real) -> Real:
    """gap - a log(1 + gap / a), for a gap from -a / 2 to a."""
    s = 0.5 * gap / (a + 0.5 * gap)
    return s * (gap - a * (s * s) * xp.polynomial(s * s, ATANH))


def _deviance(xp: Arithmetic, a: Real, x: Real, gap: Real) -> Real:
    """The same for any gap, which is x - a."""
    wide = (gap < -0.5 * a) | (gap > a)
    return xp.patch(wide, small_deviance(xp, a, gap), lambda: gap - a * log_ratio(xp, x, a))


def gamma_logs(xp: Arithmetic, a: Real, x: Real) -> tuple[Real, Real]:
    """The logarithm of x^a exp(-x) / gamma(a) at its peak, and at x."""
    peak = log_peak(xp, a)
    return peak, peak - _deviance(xp, a, x, x - a)


def below_mean(xp: Arithmetic, a: Real, b: Real, x: Real) -> Real:
    """a - (a + b) x, without rounding the sum or the product."""
    total = a + b
    share = total - a
    product, lost = xp.exact_product(total, x)
    return (a - product) - lost - ((a - (total - share)) + (b - share)) * x


def beta_logs(xp: Arithmetic, a: Real, b: Real, x: Real) -> tuple[Real, Real]:
    """The logarithm of x^a (1 - x)^b / beta(a, b) at its peak, and at x."""
    total, gap = a + b, below_mean(xp, a, b, x)
    # As a loop over a, b and their sum, it is a third of the code to compile.
    rows = [(1, 0, 1), (0, 1, 1), (1, 1, -1)]
    peak = xp.total(lambda i, j, sign: sign * log_peak(xp, i * a + j * b), rows, x)
    fall = xp.patch(
        total * x < 1e-300,  # the product may have lost its digits
        _deviance(xp, a, total * x, -gap),
        lambda: -gap - a * (xp.log(x) + log_ratio(xp, total, a)),
    )
    return peak, peak - fall - _deviance(xp, b, total * (1 - x), gap)


@formula
def gamma_log_density(xp: Arithmetic, a: Real, x: Real) -> Real:
    return gamma_logs(xp, a, x)[1] - xp.log(x)


@formula
def beta_log_density(xp: Arithmetic, a: Real, b: Real, x: Real) -> Real:
    return beta_logs(xp, a, b, x)[1] - xp.log(x * (1 - x))
