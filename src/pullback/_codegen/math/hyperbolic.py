"""Hyperbolic functions and their inverses."""

import math

from pullback._codegen.language import Value, fma, lesser, select
from pullback._codegen.math.arithmetic import copysign, polynomial, sqrt
from pullback._codegen.math.exponential import decay, expm1, half_exp, steps, two_to
from pullback._codegen.math.logarithm import log1p
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import COTH

LARGE = 2.0**53  # past this, adding 1 changes nothing


@implements("tanh")
def tanh(x: Value) -> Value:
    """With exp(2 x) = 2^n (c + r) / (c - r), where c = r coth(r), one division does it all."""
    size = lesser(20, abs(x))
    n, code = steps(size, 2 / math.log(2), -1)
    r = fma(n, -math.log(2) / 2, size)  # its error fades faster than n grows
    c = polynomial(r * r, (1, *COTH[x.dtype]))
    top = fma(two_to(code) - 0.5, c + r, r)
    return copysign(top / (top + (c - r)), x)


def sech_squared(x: Value) -> Value:
    small = decay(abs(x) * -2)
    return small * 4 / ((small + 1) * (small + 1))


@implements("sinh")
def sinh(x: Value) -> Value:
    size = abs(x)
    growth = expm1(size)
    return copysign(select(size < 20, (growth + growth / (growth + 1)) * 0.5, half_exp(size)), x)


@implements("cosh")
def cosh(x: Value) -> Value:
    half = half_exp(abs(x))
    return half + 0.25 / half


def _log_of_sum(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that is log(2 x) for a large x."""
    large = x > LARGE
    return log1p(select(large, x, excess)) + select(large, x.like(math.log(2)), 0)


@implements("asinh")
def asinh(x: Value) -> Value:
    size = abs(x)
    return copysign(_log_of_sum(size, fma(size, size / (sqrt(fma(x, x, 1)) + 1), size)), x)


@implements("acosh")
def acosh(x: Value) -> Value:
    return select(x < 1, math.nan, _log_of_sum(x, (x - 1) + sqrt(fma(x, x, -1))))


@implements("atanh")
def atanh(x: Value) -> Value:
    size = abs(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)
