"""Logarithms, from x = 2^n (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2); and powers."""

import math

from pullback._codegen.language import Value, fma, greater, lesser, select
from pullback._codegen.math import exponential
from pullback._codegen.math.arithmetic import (
    FORMATS,
    bits_of,
    copysign,
    exact_product,
    exact_sum,
    is_infinite,
    polynomial,
    rint,
)
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import (
    EXPM1,
    LOG,
    LOG10_2,
    LOG_2,
    LONG_LOG,
    SHORT_EXP,
    SHORT_LOG,
)
from pullback._support.dtypes import float32, float64


def _split(x: Value) -> tuple[Value, Value]:
    """n and f, for a positive finite x."""
    form = FORMATS[x.dtype]
    subnormal, one = x < form.tiny, 1 << form.fraction
    start = round((form.bias - 2 + math.sqrt(2)) * 2**16) * one >> 16  # the bits of sqrt(1/2)
    moved = bits_of(select(subnormal, x * one, x)) + (form.bias * one - start)
    code = (moved >> form.fraction | (form.bias + form.fraction) * one).bits(x.dtype)
    n = code - select(subnormal, x.like(one + form.bias + form.fraction), one + form.bias)
    return n, ((moved & one - 1) + start).bits(x.dtype) - 1


def _parts(x: Value) -> tuple[Value, Value]:
    """n and log(1 + f)."""
    n, f = _split(x)
    s = f / (f + 2)
    z = s * s
    return n, fma(s, fma(z, polynomial(z, LOG[x.dtype]), -f), f)  # since 2 s = f - s f


def _with_limits(x: Value, result: Value) -> Value:
    limit = select(x.eq(0), x.like(-math.inf), math.nan)
    return select(x > 0, select(x < math.inf, result, x), limit)


@implements("log")
def log(x: Value) -> Value:
    n, rest = _parts(x)
    return _with_limits(x, fma(n, math.log(2), rest))


@implements("log2")
def log2(x: Value) -> Value:
    n, rest = _parts(x)
    return _with_limits(x, fma(rest, 1 / math.log(2), n))


@implements("log10")
def log10(x: Value) -> Value:
    (n, rest), (high, low) = _parts(x), LOG10_2[x.dtype]
    return _with_limits(x, fma(n, high, fma(rest, math.log10(math.e), n * low)))


@implements("log1p")
def log1p(x: Value) -> Value:
    total = x + 1
    n, rest = _parts(total)
    lost = (x - (total - 1)) / total
    return select(total.eq(1), x, _with_limits(total, fma(n, math.log(2), rest + lost)))


def long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a float64 as a sum of two, good to about 65 bits."""
    n, f = _split(x)
    below = f + 2
    inverse = 1 / below
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    term, term_low = exact_product(cube, 2 / 3)
    term_low = fma(fma(z_low, s, cube_low), 2 / 3, fma(cube, 2.0**-53 / 3, term_low))
    tail = fma(
        cube * z, polynomial(z, LONG_LOG[float64]), fma(s_low, fma(z, z, z) * 2 + 2, term_low)
    )
    high, low = LOG_2[float64]
    total, rest = n * high, n * low
    for part in (s + s, term, tail):  # each is smaller than the total, or that is 0
        before, total = total, total + part
        rest += (before - total) + part
    return _with_limits(x, total), rest


def long_exp(x: Value, low: Value) -> Value:
    """exp(x + low) in float64, so nearly rounded right that a representable result is exact."""
    inside, room = exponential.clamp(x), exponential.headroom(x)
    n, code = exponential.steps(inside, 1 / math.log(2), room)
    log_high, log_low = LOG_2[float64]
    r, r_low = exact_sum(fma(n, -log_high, inside), fma(n, -log_low, select(inside.eq(x), low, 0)))
    head = r + 1
    tail = fma(r * r, polynomial(r, EXPM1[float64]), fma(r_low, head, (1 - head) + r))
    return exponential.scale_by_power((head + tail) * 2.0**-room, code)


def _single_power(x: Value, y: Value) -> Value:
    """In float64, which has bits and range to spare."""
    n, f = _split(x)
    n, f = _with_limits(x, n).to(float64), f.to(float64)
    s = f / (f + 2)
    logarithm = fma(n, math.log(2), s * polynomial(s * s, (2, *SHORT_LOG[float64])))
    exponent = lesser(110, greater(-110, logarithm * y.to(float64)))
    n, code = exponential.steps(exponent, 1 / math.log(2), 0)
    fraction = polynomial(fma(n, -math.log(2), exponent), (1, *SHORT_EXP[float64]))
    return (fraction * exponential.two_to(code)).to(float32)


def _double_power(x: Value, y: Value) -> Value:
    high, low = long_log(x)
    product, lost = exact_product(y, high)
    return long_exp(product, fma(y, low, lost))


def power(x: Value, y: Value) -> Value:
    positive = _single_power if x.dtype is float32 else _double_power
    size = select(abs(x).eq(1), 1, positive(abs(x), y))
    whole, half = rint(y).eq(y), y * 0.5
    result = select(whole & rint(half).ne(half), copysign(size, x), size)
    result = select((x < 0) & ~whole & ~is_infinite(x), math.nan, result)
    return select(y.eq(0), 1, select(y.eq(1), x, result))
