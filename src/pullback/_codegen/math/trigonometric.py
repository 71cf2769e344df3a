"""Trigonometric functions, from x = n pi / 2 + r, where |r| <= pi / 4; and their inverses."""

import math

from pullback._codegen.language import Value, Variable, any_lane, fma, greater, load, select
from pullback._codegen.math.arithmetic import (
    FORMATS,
    bits_of,
    by_type,
    copysign,
    exact_product,
    exact_sum,
    polynomial,
    rint,
    sign_bit,
    sqrt,
)
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import ATAN, COS, HALF_PI, SIN, TWO_OVER_PI
from pullback._support.dtypes import float64, int64


def _reduce_exactly(x: Value) -> tuple[Value, Value]:
    """r, and n give or take a multiple of 4, for any float64 (Payne and Hanek's method).

    The leading digits of 2 / pi only add whole turns, so they are skipped. The next seven are
    enough even for the float64 that is closest to a multiple of pi / 2.
    """
    kernel = x.kernel
    first = greater((abs(x).bits(int64) >> 52) - (1023 + 54 - 64), 0) >> 5
    digits = kernel.table(TWO_OVER_PI, float64)
    weighted = Variable(x * (1023 + 32 - first * 32 << 52).bits(float64))
    whole, high, low = (Variable(x.like(0).widen(x.lanes)) for _ in range(3))
    for i in kernel.loop(0, 7):
        total, rest = high.get(), low.get()
        for part in exact_product(weighted.get(), load(digits, first + i, float64, fixed=True)):
            total, lost = exact_sum(total, fma(rint(part * 0.25), -4, part))
            rest += lost
        whole.set(whole.get() + rint(total))
        total, rest = exact_sum(total - rint(total), rest)
        high.set(total)
        low.set(rest)
        weighted.set(weighted.get() * 2.0**-32)
    total, (head, tail, _) = high.get(), HALF_PI[float64]
    return fma(total, head, fma(total, tail, low.get() * head)), whole.get()


def _reduce(x: Value) -> tuple[Value, Value]:
    """r, and an integer that ends in the same two bits as n."""
    magic = FORMATS[x.dtype].magic
    code, r = fma(x, 2 / math.pi, magic), x
    for part in HALF_PI[x.dtype]:
        r = fma(code - magic, -part, r)
    large, results = abs(x) > by_type(x, 2**16, 2**40), (Variable(r), Variable(code))
    with x.kernel.when(any_lane(large)):
        exact, n = _reduce_exactly(x.to(float64))
        results[0].set(select(large, exact.to(x.dtype), r))
        results[1].set(select(large, n.to(x.dtype) + magic, code))
    return results[0].get(), bits_of(results[1].get())


def _small_sin_cos(r: Value) -> tuple[Value, Value]:
    return r * polynomial(r * r, (1, *SIN[r.dtype])), polynomial(r * r, (1, *COS[r.dtype]))


def _sin_in_quadrant(r: Value, n: Value) -> Value:
    """sin(r + n pi / 2)"""
    width = 8 * r.dtype.itemsize
    value = select((n & 1).eq(0), *_small_sin_cos(r))
    return (bits_of(value) ^ (n << width - 2 & 1 << width - 1)).bits(r.dtype)


@implements("sin")
def sin(x: Value) -> Value:
    return _sin_in_quadrant(*_reduce(x))


@implements("cos")
def cos(x: Value) -> Value:
    r, n = _reduce(x)
    return _sin_in_quadrant(r, n + 1)


def sin_cos(x: Value) -> tuple[Value, Value]:
    r, n = _reduce(x)
    return _sin_in_quadrant(r, n), _sin_in_quadrant(r, n + 1)


@implements("tan")
def tan(x: Value) -> Value:
    r, n = _reduce(x)
    even, square = (n & 1).eq(0), r * r
    cosine = polynomial(square, (1, *COS[r.dtype]))
    # This rounds once less than `_small_sin_cos`, but loses the sign of a zero.
    sine = copysign(fma(r * square, polynomial(square, SIN[r.dtype]), r), r)
    return select(even, sine, -cosine) / select(even, cosine, sine)


@implements("atan2")
def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    t = select(rise.eq(run), select(run.eq(0), run, 1), slope)  # 0 / 0 and inf / inf have angles
    angle = fma(t * (t * t), polynomial(t * t, ATAN[x.dtype]), t)
    base = select(steep, math.pi / 2, select(sign_bit(x), x.like(math.pi), 0))
    return copysign(base + select(steep ^ sign_bit(x), -angle, angle), y)


@implements("atan")
def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


@implements("asin")
def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


@implements("acos")
def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)
