"""Fit the polynomials of the elementary functions: `python tools/fit_polynomials.py`.

Each fit minimises the largest weighted error. Its coefficients are rounded one at a time, lowest
first, and the rest are fitted again to make up for that. The results go to coefficients.py, and
the error of each, in units of the type's epsilon, is printed.
"""

from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 80
POINTS = 240
OUTPUT = Path(__file__).parents[1] / "src/pullback/_kernel/functions/coefficients.py"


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
    angles = (mp.pi * (i + 0.5) / POINTS for i in range(POINTS))
    points = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    samples = [(t, *function(t)) for t in points]
    basis = np.array([[float(weight * t**k) for k in range(count)] for t, _, weight in samples])
    found = [mp.mpf(0)] * count

    def errors():
        return np.array([float((y - mp.polyval(found[::-1], t)) * w) for t, y, w in samples])

    for k in range(count):
        for _ in range(1 if k else 4):  # float64 is enough for corrections to an exact residual
            for i, change in enumerate(minimax(basis[:, k:], errors()), k):
                found[i] += change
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


def erf(z):
    """erf(x) = x + x P(z), where z = x^2"""
    ratio = mp.erf(mp.sqrt(z)) / mp.sqrt(z)
    return ratio - 1, 1 / ratio


def erfc(u):
    """erfc(x) exp(x^2) = (1 - q) (1 + q P(q - 1/2)), where q = x / (x + 2)"""
    q = u + 0.5
    x = 2 * q / (1 - q)
    ratio = mp.erfc(x) * mp.exp(x * x) / (1 - q)
    return (ratio - 1) / q, q / ratio


HALF_LOG_2 = mp.log(2) / 2 * 1.001  # the reductions may overshoot a little
LOG_END = (3 - mp.sqrt(8)) ** 2
# The function, then the interval and the number of coefficients for float32 and for float64.
FITS = [
    (exp, (-HALF_LOG_2, HALF_LOG_2, 5), (-HALF_LOG_2, HALF_LOG_2, 11)),
    (expm1, (-HALF_LOG_2, HALF_LOG_2, 5), (-HALF_LOG_2, HALF_LOG_2, 11)),
    (coth, (0, HALF_LOG_2**2 / 4, 2), (0, HALF_LOG_2**2 / 4, 5)),
    (log, (0, LOG_END, 3), (0, LOG_END, 7)),
    (long_log, None, (0, LOG_END, 8)),
    (erf, (0, 1, 7), (0, 1, 12)),
    (erfc, (-0.5, 0.336, 9), (-0.5, 0.432, 24)),
]


def main():
    lines = [
        '"""Polynomials, lowest power first. tools/fit_polynomials.py writes this file."""\n',
        "from pullback._graph.dtypes import float32, float64\n",
    ]
    for function, *cases in FITS:
        lines.append(f"# {function.__doc__}\n{function.__name__.upper()} = {{")
        for dtype, case in zip((np.float32, np.float64), cases, strict=True):
            if case:
                found, error = fit(function, *case, dtype)
                print(f"{function.__name__:14} {dtype.__name__} {len(found):3} {error:8.3f}")
                rows = (", ".join(map(str, found[i : i + 3])) for i in range(0, len(found), 3))
                lines += [f"    {dtype.__name__}: (", *(f"        {x}," for x in rows), "    ),"]
        lines.append("}  # fmt: skip\n")
    OUTPUT.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
