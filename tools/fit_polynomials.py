"""Fit the polynomials of the elementary functions: `python tools/fit_polynomials.py`.

Each fit minimises the largest weighted error. Its coefficients are rounded one at a time, lowest
first, and the rest are fitted again to make up for that. The results go to coefficients.py, and
the error of each, in units of the type's epsilon, is printed.
"""

from pathlib import Path

import mpmath as mp
import numpy as np
from numpy.polynomial import Polynomial, chebyshev, polynomial

mp.mp.dps = 80
POINTS = 240
OUTPUT = Path(__file__).parents[1] / "src/pullback/_primitives/coefficients.py"
HEADER = '''\
"""Constants and polynomials (lowest power first), written by tools/fit_polynomials.py."""

from pullback._support.dtypes import DType, float32, float64
'''


def minimax(basis, target):
    """Lawson's method: least squares, with ever more weight where the error is large."""
    orthogonal, triangle = np.linalg.qr(basis)
    weight = np.ones(len(target))
    for _ in range(60):
        root = np.sqrt(weight)
        solution = np.linalg.lstsq(orthogonal * root[:, None], target * root)[0]
        weight *= abs(orthogonal @ solution - target) + 1e-300
        weight /= weight.max()
    return np.linalg.solve(triangle, solution)


def fit(function, low, high, count, dtype):
    """`function(t)` gives the value wanted of the polynomial, and the weight of an error in it."""
    nodes = chebyshev.chebpts1(POINTS)
    middle, radius = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
    points = np.array([middle + radius * node for node in nodes])
    values, weights = np.array([function(t) for t in points]).T
    unit = Polynomial(np.array([-middle / radius, 1 / radius]))
    found = np.array([mp.mpf(0)] * count)

    def errors():
        return ((values - polynomial.polyval(points, found)) * weights).astype(float)

    for k in range(count):
        # Corrections to an exact residual need only float64, in a well-conditioned basis.
        basis = (weights * points**k).astype(float)[:, None] * chebyshev.chebvander(
            nodes, count - k - 1
        )
        for _ in range(1 if k else 3):
            change = chebyshev.chebval(unit, minimax(basis, errors()).astype(object)).coef
            found[k : k + len(change)] += change
        found[k] = mp.mpf(float(dtype(float(found[k]))))
    return [dtype(float(c)) for c in found], abs(errors()).max() / np.finfo(dtype).eps


def exp(r):
    """exp(r) = 1 + r P(r)"""
    return mp.expm1(r) / r, abs(r) / mp.exp(r)


def expm1(r):
    """exp(r) = 1 + r + r^2 P(r)"""
    return (mp.expm1(r) - r) / r**2, abs(r**2 / mp.expm1(r))


def coth(z):
    """r coth(r) = 1 + z P(z), where z = r^2"""
    return (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z, z


def log(z):
    """log((1 + s) / (1 - s)) = 2 s + s z P(z), where z = s^2"""
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z, z / 2


def long_log(z):
    """log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + s z^2 P(z), where z = s^2"""
    return (log(z)[0] - mp.mpf(2) / 3) / z, z**2 / 2 * 745  # pow multiplies the error


def short_exp(r):
    """Like EXP, with just enough terms for a float32 power."""
    return exp(r)


def short_log(z):
    """Like LOG, with just enough terms for a float32 power."""
    return log(z)


def erf(z):
    """erf(x) = x + x P(z), where z = x^2"""
    ratio = mp.erf(mp.sqrt(z)) / mp.sqrt(z)
    return ratio - 1, 1 / ratio


def erf_tail(u):
    """erf(x) = 1 - P(x - 2)^4"""
    root = mp.erfc(u + 2) ** 0.25
    return root, 4 * root**3


def erfc(u):
    """erfc(x) exp(x^2) = P(u) / (x + 2), where u = x / (x + 2) - 1/2"""
    x = 2 * (0.5 + u) / (0.5 - u)
    value = mp.erfc(x) * mp.exp(x * x) * (x + 2)
    return value, (10 if x < 1e-3 else 1) / value  # so that erfc(0) is exactly 1


def _erfinv(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x, x / mp.erfinv(x)


def erfinv(u):
    """erfinv(x) = x P(w - 2), where w = -log(1 - x^2)"""
    return _erfinv(u + 2)


def erfinv_tail(u):
    """erfinv(x) = x P(sqrt(w) - 4)"""
    return _erfinv((u + 4) ** 2)


def erfcx(u):
    """Like ERFC, for every positive x."""
    return erfc(u)


def erfcinv_far(u):
    """erfcinv(y) = (1 - y) sqrt(w) P(log(sqrt(w)) - 5/2), where w = -log(y (2 - y))"""
    root = mp.exp(u + 2.5)
    target = mp.log(-mp.expm1(mp.log1p(-mp.exp(-(root**2))) / 2))
    x = mp.findroot(lambda x: mp.log(mp.erfc(x)) - target, root)
    return x / root / mp.sqrt(-mp.expm1(-(root**2))), 1


def reciprocal_gamma(t):
    """1 / gamma(1 + t) = 1 + t P(t)"""
    return (mp.rgamma(1 + t) - 1) / t, abs(t) * mp.gamma(1 + t)


def sin(z):
    """sin(r) = r (1 + z P(z)), where z = r^2"""
    return (mp.sinc(mp.sqrt(z)) - 1) / z, z / mp.sinc(mp.sqrt(z))


def cos(z):
    """cos(r) = 1 + z P(z), where z = r^2"""
    return (mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))


def atan(z):
    """atan(t) = t + t z P(z), where z = t^2"""
    ratio = mp.atan(mp.sqrt(z)) / mp.sqrt(z)
    return (ratio - 1) / z, z / ratio


def gammaln(u):
    """gammaln(x) = (x - 1) (x - 2) P(x - 3/2)"""
    value = mp.loggamma(u + 1.5) / (u * u - 0.25)
    return value, 1 / value


def digamma(u):
    """digamma(x) = (x - DIGAMMA_ROOT) P(x - 3/2)"""
    value = mp.digamma(u + 1.5) / (u + 1.5 - DIGAMMA_ROOT)
    return value, 1 / value


def sinc(z):
    """sin(pi t) / (pi t) = (1 - z) (1 + z P(z)), where z = t^2"""
    value = mp.sincpi(mp.sqrt(z)) / (1 - z)
    return (value - 1) / z, z / value


def cot(z):
    """pi cot(pi t) = 1 / t - t P(z), where z = t^2"""
    return (1 - mp.pi * mp.sqrt(z) * mp.cot(mp.pi * mp.sqrt(z))) / z, mp.sqrt(z)


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.5)
QUARTER_PI = mp.pi / 4 * 1.01
HALF_LOG_2 = mp.log(2) / 2 * 1.001  # the reductions may overshoot a little
LOG_END = (3 - mp.sqrt(8)) ** 2
# The function, then the interval and the number of coefficients for float32 and for float64.
FITS = [
    (exp, (-HALF_LOG_2, HALF_LOG_2, 5), (-HALF_LOG_2, HALF_LOG_2, 11)),
    (expm1, (-HALF_LOG_2, HALF_LOG_2, 5), (-HALF_LOG_2, HALF_LOG_2, 11)),
    (coth, (0, HALF_LOG_2**2 / 4, 2), (0, HALF_LOG_2**2 / 4, 5)),
    (log, (0, LOG_END, 3), (0, LOG_END, 7)),
    (long_log, None, (0, LOG_END, 8)),
    (short_exp, None, (-HALF_LOG_2, HALF_LOG_2, 7)),
    (short_log, None, (0, LOG_END, 4)),
    (erf, (0, 1, 7), (0, 1, 12)),
    (erf_tail, (-1, 2, 9), (-1, 4, 22)),
    (erfc, (-0.5, 0.337, 10), (-0.5, 0.432, 25)),
    (erfinv, (-2, 3, 10), (-2, 3, 22)),
    (erfinv_tail, (-1.77, 0, 9), (-1.77, 2.01, 34)),
    (erfcx, None, (-0.5, 0.5, 28)),
    (erfcinv_far, None, (-0.71, 0.81, 19)),
    (reciprocal_gamma, None, (-0.5, 0.5, 16)),
    (sin, (0, QUARTER_PI**2, 3), (0, QUARTER_PI**2, 6)),
    (cos, (0, QUARTER_PI**2, 3), (0, QUARTER_PI**2, 6)),
    (atan, (0, 1, 8), (0, 1, 20)),
    (gammaln, None, (-1, 1, 38)),
    (digamma, None, (-0.5, 0.5, 23)),
    (sinc, None, (0, 0.25, 7)),
    (cot, None, (0, 0.25, 15)),
]


def pieces(value, *widths):
    """Positive numbers of so many bits each, whose sum is nearly `value`."""
    for width in widths:
        piece = mp.fadd(value, 0, prec=width, rounding="d")
        value -= piece
        yield float(piece)


def rows(numbers, indent):
    texts = [f"{number!s}," for number in numbers]
    return [" " * indent + " ".join(texts[i : i + 3]) for i in range(0, len(texts), 3)]


def by_type(comment, name, single, double):
    yield f"# {comment}\n{name}: dict[DType, tuple[float, ...]] = {{"
    for dtype, numbers in (("float32", single), ("float64", double)):
        if numbers:
            yield from [f"    {dtype}: (", *rows(numbers, 8), "    ),"]
    yield "}  # fmt: skip\n"


def constants():
    for comment, name, value, single, double in (
        ("The first part times an exponent is exact.", "LOG_2", mp.log(2), (16, 53), (42, 53)),
        ("The sum of the parts is log10(2).", "LOG10_2", mp.log10(2), (24, 53), (53, 53)),
        ("The sum of the parts is pi / 2.", "HALF_PI", mp.pi / 2, (24, 24, 53), (53, 53, 53)),
    ):
        yield from by_type(comment, name, [*pieces(value, *single)], [*pieces(value, *double)])
    yield f"DIGAMMA_ROOT = {tuple(pieces(DIGAMMA_ROOT, 53, 53))}\n"
    with mp.workprec(1300):
        digits = [int(mp.ldexp(2 / mp.pi, 32 * i)) % 2**32 for i in range(-1, 38)]
    yield "# 2 / pi in base 2^32, with two digits before the point."
    yield from ["TWO_OVER_PI = (", *rows(digits, 4), ")  # fmt: skip\n"]


def polynomials():
    for function, *cases in FITS:
        found = {np.float32: None, np.float64: None}
        for dtype, case in zip(found, cases, strict=True):
            if case:
                found[dtype], error = fit(function, *case, dtype)
                print(f"{function.__name__:12} {dtype.__name__} {case[2]:3} {error:8.3f}")
        yield from by_type(function.__doc__, function.__name__.upper(), *found.values())


if __name__ == "__main__":
    OUTPUT.write_text("\n".join([HEADER, *constants(), *polynomials()]))
