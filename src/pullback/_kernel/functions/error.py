"""The error function, its complement and its inverse."""

import math

from pullback._kernel.functions.arithmetic import copysign, polynomial
from pullback._kernel.functions.coefficients import ERF, ERFC
from pullback._kernel.functions.exponential import (
    LOG_2,
    headroom,
    lowest,
    small_expm1,
    steps,
    two_to,
)
from pullback._kernel.language import Value, fma, lesser, select


def _scaled_erfc(x: Value, factor: float = 1) -> Value:
    """`factor * erfc(x) * exp(x^2)`, from 0 to where erfc underflows."""
    t = factor * 2 / (x + 2)
    half = x * (0.5 / factor)
    return fma(t * (half * t), polynomial(fma(half, t, -0.5), ERFC[x.dtype]), t)


def _tail(x: Value) -> tuple[Value, Value]:
    """Two factors of erfc(|x|). The second is a power of two, or 0."""
    size = lesser(math.sqrt(-lowest(x)), abs(x))
    n, code = steps(size * size, -1 / math.log(2), headroom(x))
    high, low = LOG_2[x.dtype]
    r = fma(n, -low, fma(-size, size, n * -high))  # the square is never rounded
    ratio = _scaled_erfc(size, 2.0 ** -headroom(x))
    return fma(ratio, small_expm1(r), ratio), two_to(code)


def erfc(x: Value) -> Value:
    fraction, power = _tail(x)
    return fma(fraction, copysign(power, x), select(copysign(1, x) < 0, x.like(2), 0))


def _central_erf(x: Value) -> Value:
    return fma(x, polynomial(x * x, ERF[x.dtype]), x)


def erf(x: Value) -> Value:
    fraction, power = _tail(x)
    return copysign(select(abs(x) < 1, _central_erf(x), fma(-fraction, power, 1)), x)
