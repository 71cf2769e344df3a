"""The error function, its complement and its inverse."""

import math

from pullback._codegen.language import Value, fma, lesser, patch_lanes, select
from pullback._codegen.math.arithmetic import by_type, copysign, polynomial, sign_bit, sqrt
from pullback._codegen.math.exponential import headroom, lowest, small_expm1, steps, two_to
from pullback._codegen.math.logarithm import log
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import ERF, ERF_TAIL, ERFC, ERFINV, ERFINV_TAIL, LOG_2


def _tail(x: Value) -> tuple[Value, Value]:
    """Two factors of erfc(|x|). The second is a power of two, or 0."""
    size = lesser(math.sqrt(-lowest(x)), abs(x))
    n, code = steps(size * size, -1 / math.log(2), headroom(x))
    high, low = LOG_2[x.dtype]
    r = fma(n, -low, fma(-size, size, n * -high))  # from the square before its rounding
    t = 1 / (size + 2)
    ratio = t * polynomial(fma(size, t, -0.5), [c / 2 ** headroom(x) for c in ERFC[x.dtype]])
    return fma(ratio, small_expm1(r), ratio), two_to(code)


@implements("erfc")
def erfc(x: Value) -> Value:
    fraction, power = _tail(x)
    return fma(fraction, copysign(power, x), select(sign_bit(x), x.like(2), 0))


@implements("erf")
def erf(x: Value) -> Value:
    root = polynomial(lesser(by_type(x, 4, 6), abs(x)) - 2, ERF_TAIL[x.dtype])  # 1 from there on
    central, square = fma(x, polynomial(x * x, ERF[x.dtype]), x), root * root
    return select(abs(x) < 1, central, copysign(fma(-square, square, 1), x))


@implements("erfinv")
def erfinv(x: Value) -> Value:
    w = -log(fma(-x, x, 1))

    def tail() -> Value:
        return select(w.eq(math.inf), w, polynomial(sqrt(w) - 4, ERFINV_TAIL[x.dtype]))

    return x * patch_lanes(w > 5, polynomial(w - 2, ERFINV[x.dtype]), tail)
