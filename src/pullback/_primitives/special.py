"""The NumPy tier's functions, where NumPy has none, or it or SciPy loses digits."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from pullback._primitives.coefficients import GAMMALN
from pullback._support.dtypes import float64


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` gets `scipy.special`, the parameters and the operand, as float64."""

    @wraps(function)
    def compute(*arguments: Any) -> Any:
        import scipy.special

        *params, x = arguments
        return np.asarray(function(scipy.special, *params, x.astype(float64)), x.dtype)

    return compute


erf = _in_float64(lambda scipy, x: scipy.erf(x))
erfinv = _in_float64(lambda scipy, x: np.copysign(scipy.erfinv(x), x))  # SciPy loses a zero's sign
_short_erfc = _in_float64(lambda scipy, x: scipy.erfc(x))
_long_erfc = np.frompyfunc(math.erfc, 1, 1)


def erfc(x: Any) -> Any:
    """SciPy's is hundreds of ULPs off in the tail, which only float64 can see."""
    return np.asarray(_long_erfc(x), float64) if x.dtype == float64 else _short_erfc(x)


@_in_float64
def gammaln(scipy: Any, x: Any) -> Any:
    """SciPy's overflows for subnormals, and cancels near the zeros at 1 and 2."""
    result = np.where(abs(x) < 1e-300, -np.log(abs(x)), scipy.gammaln(x))
    if (t := x[near := (x >= 0.5) & (x <= 2.5)]).size:
        result[near] = (t - 1) * (t - 2) * np.polyval(GAMMALN[float64][::-1], t - 1.5) + 0.0
    return result


@_in_float64
def polygamma(scipy: Any, order: int, x: Any) -> Any:
    if order:
        return scipy.polygamma(order, x)
    t = x - np.rint(x)  # SciPy reflects about the next integer up, and not the nearest
    reflected = scipy.digamma(1 - x) - np.pi / np.tan(np.pi * t)
    return np.where((x < 0) & (t != 0), reflected, scipy.digamma(x))


def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate for small complex `x`, where NumPy's adds the 1 first."""
    if x.dtype.kind != "c":
        return np.log1p(x)
    result, a, b = np.array(np.log1p(x)), x.real, x.imag
    excess = a * (a + 2) + b * b
    result.real = np.where((a > -0.5) & (excess < 3), np.log1p(excess) / 2, result.real)
    return result


def sech_squared(x: Any) -> Any:
    decay = np.exp(-2 * (np.where(x.real < 0, -x, x) if x.dtype.kind == "c" else np.abs(x)))
    return 4 * decay / np.square(1 + decay)


def logistic(x: Any) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)
